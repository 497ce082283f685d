use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use segue::RemoteStorageManager;
use segue::format::{Batch, BatchBuilder, Uuid};
use segue::log::{Retention, Tiering};
use segue::storage::LogSegmentData;
use tokio::time::{sleep, timeout};

use super::site::{Site, assert_says};
use crate::log::fixtures::Entry::{Abort, Commit, Data, Plain};
use crate::log::fixtures::{Folder, ONE_EPOCH, batches, joined, offsets, stored_batches, written};
use crate::log::harness::{FORKED, describe, stack, streamed};
use crate::support::segments::{
    INDEXES, LOG, MANIFEST, get_object, key, keys, partition, put_object,
};
use crate::support::store::{Fault, Operation};
use crate::support::{ms, secs};

pub async fn a_lost_object_is_put_back_and_later_segments_follow(site: Site) {
    for suffix in [LOG, INDEXES, MANIFEST] {
        let mut site = site.again();
        site.tier(&Folder::orders(&[0, 20, 40, 40], ONE_EPOCH))
            .await
            .unwrap();
        site.lose(20, suffix).await;

        site.restart();
        site.tier(&Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH))
            .await
            .unwrap();

        assert_eq!(site.read().await.unwrap(), batches(0..60, ONE_EPOCH));
        site.assert_sound().await;
    }
}

pub async fn a_segment_that_cannot_be_repaired_does_not_stop_the_others(mut site: Site) {
    let disk = Folder::orders(&[0, 20, 40, 60, 80, 80], ONE_EPOCH);
    site.tier(&disk).await.unwrap();
    for base in [0, 20, 60] {
        site.lose(base, LOG).await;
    }
    disk.remove_segment(0);
    disk.rewrite(20, &[7; 100]);

    site.restart();
    site.tier(&disk).await.unwrap_err();

    let found = site.segue().verify(&partition(), |_, _| {}).await.unwrap();
    assert_eq!((found.holes, found.records), (vec![0..20, 20..40], 40));
}

fn keyed(offset: i64, key: &str, value: Option<&str>) -> Batch {
    let batch =
        BatchBuilder::new(offset, 0).record(0, Some(key.as_bytes()), value.map(str::as_bytes));
    batch.build().unwrap()
}

/// A disk whose first segment is closed, and what closes and cleans the second.
fn before_the_cleaner() -> (Folder, impl Fn(&Folder)) {
    let disk = Folder::orders(&[], ONE_EPOCH);
    disk.append(
        0,
        &[keyed(0, "kept", Some("v")), keyed(1, "deleted", Some("v"))],
    );
    disk.append(
        2,
        &[keyed(2, "deleted", None), keyed(3, "other", Some("v"))],
    );
    (disk, |disk: &Folder| {
        disk.append(4, &[]);
        disk.rewrite(0, &joined(&[keyed(0, "kept", Some("v"))]));
        disk.rewrite(2, &joined(&[keyed(3, "other", Some("v"))]));
        disk.set_cleaned_below(4);
    })
}

pub async fn a_key_whose_tombstone_was_cleaned_before_it_was_tiered_is_gone(site: Site) {
    for restarts in [false, true] {
        let mut site = site.again();
        let (disk, clean) = before_the_cleaner();
        site.is_compacted = true;
        site.tier(&disk).await.unwrap();
        assert_eq!(site.committed().await.unwrap(), [0, 1]);

        clean(&disk);
        if restarts {
            site.restart();
        }
        site.tier(&disk).await.unwrap();

        assert_eq!(site.committed().await.unwrap(), [0, 3]);
    }
}

pub async fn a_key_that_was_cleaned_for_a_dead_branchs_sake_comes_back(site: Site) {
    for restarts in [false, true] {
        let mut site = site.again();
        let (disk, clean) = before_the_cleaner();
        site.is_compacted = true;
        clean(&disk);
        site.tier(&disk).await.unwrap();

        // A replica that never had the tombstone is elected.
        let (next, _) = before_the_cleaner();
        next.set_epochs(&[(0, 0), (1, 2)]);
        next.rewrite(2, &joined(&batches(2..4, &[(1, 2)])));
        next.append(4, &[]);
        site.restart();
        if restarts {
            site.tier(&next).await.unwrap();
            site.restart();
        }
        site.tier(&next).await.unwrap();

        assert_eq!(site.committed().await.unwrap(), [0, 1, 2]);
        site.assert_sound().await;
    }
}

/// The old leader's cleaner has removed offsets 0 to 3: a key for the sake of a dead record, a key and its tombstone, and
/// an aborted record. Its successor has them all, and its last closed file begins at `last`.
async fn cleaned_before_a_fork(site: &mut Site, last: i64) -> Folder {
    let aborted = BatchBuilder::new(3, 0).record(0, Some(b"aborted"), Some(b"v"));
    let shared = [
        keyed(0, "kept", Some("v")),
        keyed(1, "deleted", Some("v")),
        keyed(2, "deleted", None),
        aborted.transactional(7).build().unwrap(),
        BatchBuilder::abort(4, 0, 7, 0).unwrap(),
    ];
    let old = Folder::orders(&[], ONE_EPOCH);
    old.append(0, &[]);
    old.append(2, &[]);
    old.append(4, &shared[4..]);
    old.append(5, &[keyed(5, "kept", Some("dead"))]);
    old.append(6, &[]);
    old.set_cleaned_below(6);
    site.is_compacted = true;
    site.tier(&old).await.unwrap();
    site.restart();

    let epochs = &[(0, 0), (1, 5)];
    let next = Folder::orders(&[], epochs);
    let all = [&shared[..], &batches(5..6, epochs)].concat();
    let mut borders = vec![0, 2, 4, 5];
    borders.retain(|base| *base <= last);
    borders.push(6);
    for file in borders.windows(2) {
        next.append(file[0], &all[file[0] as usize..file[1] as usize]);
    }
    next
}

pub async fn putting_cleaned_records_back_revives_none_at_any_step(site: Site) {
    for (last, manifests) in [2, 4, 5]
        .into_iter()
        .flat_map(|last| [0, 1, 2].map(|n| (last, n)))
    {
        let mut site = site.again();
        let next = cleaned_before_a_fork(&mut site, last).await;
        next.append(6, &[]);
        let stored = AtomicUsize::new(0);
        site.store
            .inject(Fault::NeverAnswer, usize::MAX, move |request| {
                let is_manifest =
                    request.operation == Operation::Put && request.key.ends_with(MANIFEST);
                is_manifest && stored.fetch_add(1, SeqCst) >= manifests
            });
        let _ = timeout(secs(3), site.tier(&next)).await;
        site.restart();
        site.store.heal();

        let read = site.committed().await.unwrap();
        assert!(
            !read.contains(&3) && (read.contains(&2) || !read.contains(&1)),
            "{last} {read:?}"
        );
        site.tier(&next).await.unwrap();
        assert_eq!(
            site.committed().await.unwrap(),
            [0, 1, 2, 5],
            "{last} {manifests}"
        );
    }
}

pub async fn no_cleaned_record_is_put_back_while_its_tombstone_is_in_the_active_segment(
    mut site: Site,
) {
    let next = cleaned_before_a_fork(&mut site, 2).await;
    site.tier(&next).await.unwrap();
    assert_eq!(site.committed().await.unwrap(), [0; 0]);

    next.append(6, &[]);
    site.tier(&next).await.unwrap();
    assert_eq!(site.committed().await.unwrap(), [0, 1, 2, 5]);
}

pub async fn a_listing_that_a_cleaned_upload_overtakes_brings_no_key_back(mut site: Site) {
    let (disk, clean) = before_the_cleaner();
    site.is_compacted = true;
    site.tier(&disk).await.unwrap();
    // The first page ends after the uncleaned segment's keys, and the next comes after the upload.
    put_object(
        &site.objects(),
        &key(&describe(1..2, ONE_EPOCH, 1), LOG),
        vec![0],
    )
    .await;
    let store = site.store.clone().with_pages(4);
    let reader = stack(&store).log_through(Arc::new(store.bucket()), partition());
    let pages = AtomicUsize::new(0);
    store.set_rule(move |request| match request.operation {
        Operation::List if pages.fetch_add(1, SeqCst) == 1 => Fault::Delay(secs(1)),
        Operation::Delete => Fault::Delay(secs(3)),
        _ => Fault::None,
    });

    let upload = async {
        sleep(ms(10)).await;
        clean(&disk);
        site.tier(&disk).await.unwrap();
    };
    let (read, ()) = tokio::join!(streamed(&reader, 0), upload);

    assert_eq!(offsets(&read), [0, 3]);
}

pub async fn deleted_records_are_not_served(mut site: Site) {
    let disk = Folder::orders(&[0, 100, 200, 250], ONE_EPOCH);
    site.tier(&disk).await.unwrap();

    disk.delete_records(150);
    site.tier(&disk).await.unwrap();

    assert_eq!(site.extent().await, 150..200);
}

pub async fn a_transaction_is_followed_across_a_change_of_replica(site: Site) {
    for has_snapshots in [false, true] {
        let log = || {
            let first = [Plain, Data(1), Data(2)];
            let second = [Data(1), Plain];
            written(
                &[
                    &first,
                    &second,
                    &[Abort(1), Commit(2)],
                    &[Data(1), Commit(1)],
                ],
                ONE_EPOCH,
            )
        };
        let mut site = site.again();
        let a = log();
        let b = log();
        for base in [5, 7, 9] {
            a.remove_segment(base);
        }
        site.tier(&a).await.unwrap();

        // It began to follow within the transactions, so it knows nothing of their start.
        b.remove_segment(0);
        for base in [3, 5, 7, 9].into_iter().filter(|_| has_snapshots) {
            fs::write(b.file(base, "snapshot"), b"\0\x01\x48\x67\x4b\xc7\0\0\0\0").unwrap();
        }
        site.restart();
        site.tier(&b).await.unwrap();

        assert_eq!(site.committed().await.unwrap(), [0, 2, 4, 7]);
    }
}

pub async fn a_transaction_whose_marker_is_lost_is_not_committed(site: Site) {
    for was_tiered in [false, true] {
        let mut site = site.again();
        let disk = written(
            &[&[Plain, Data(1)], &[Abort(1)], &[Data(1), Commit(1), Plain]],
            ONE_EPOCH,
        );
        if was_tiered {
            site.tier(&disk).await.unwrap();
            site.lose(2, LOG).await;
            site.lose(2, INDEXES).await;
            site.lose(2, MANIFEST).await;
        } else {
            disk.remove_segment(2);
            site.tier(&disk).await.unwrap_err();
        }
        assert_says(site.committed().await, "offsets 2 to 2");

        site.accept_holes().await;

        assert_eq!(site.committed().await.unwrap(), [0, 3, 5]);
        // A replica gets a marker in its place, or the commit at 4 would count for offset 1.
        let filler = &site.read().await.unwrap()[2];
        assert!(filler.base_offset() == 2 && filler.is_abort_marker().unwrap());
    }
}

pub async fn offsets_that_were_never_tiered_fail_it_until_they_are_accepted(mut site: Site) {
    site.tier(&Folder::orders(&[0, 20, 20], ONE_EPOCH))
        .await
        .unwrap();
    let disk = Folder::orders(&[40, 60, 80, 80], ONE_EPOCH);

    for _ in 0..2 {
        assert_says(site.tier(&disk).await, "offsets 20 to 39");
    }
    assert_eq!(site.extent().await, 0..80);
    assert_says(site.read().await, "offsets 20 to 39");

    let before = keys(&site.objects()).await;
    site.accept_holes().await;
    site.tier(&disk).await.unwrap();

    let after = keys(&site.objects()).await;
    let rest = [batches(0..20, ONE_EPOCH), batches(40..80, ONE_EPOCH)];
    assert!(before.iter().all(|key| after.contains(key)));
    assert_eq!(site.read().await.unwrap(), rest.concat());
    site.assert_sound().await;
}

pub async fn a_missing_file_is_a_hole_until_it_is_repaired(site: Site) {
    for is_accepted in [false, true] {
        let mut site = site.again();
        let disk = Folder::orders(&[0, 20, 40, 60, 80, 80], ONE_EPOCH);
        disk.remove_segment(40);
        assert_says(site.tier(&disk).await, "offsets 40 to 59");
        assert_says(site.read().await, "offsets 40 to 59");
        if is_accepted {
            site.accept_holes().await;
        }

        disk.append(40, &batches(40..60, ONE_EPOCH));
        site.restart();
        site.tier(&disk).await.unwrap();

        assert_eq!(site.read().await.unwrap(), batches(0..80, ONE_EPOCH));
        // What was put back is missed if it is lost again.
        site.lose(40, MANIFEST).await;
        assert_says(site.read().await, "offsets 40 to 59");
    }
}

pub async fn a_public_key_is_enough_after_compaction_a_fork_and_growth(mut site: Site) {
    let (disk, clean) = before_the_cleaner();
    (site.is_encrypted, site.is_compacted) = (true, true);
    site.tier(&disk).await.unwrap();
    clean(&disk);
    site.restart();
    site.tier(&disk).await.unwrap();
    assert_eq!(site.committed().await.unwrap(), [0, 3]);

    let mut site = site.again();
    site.is_encrypted = true;
    for (borders, epochs) in [
        (&[0, 100, 200, 200][..], ONE_EPOCH),
        (&[0, 100, 180, 180], FORKED),
        (&[0, 100, 220, 220], FORKED),
        (&[0, 70, 240, 260, 260], FORKED),
    ] {
        site.restart();
        site.tier(&Folder::orders(borders, epochs)).await.unwrap();
        assert_eq!(
            site.read().await.unwrap(),
            batches(0..borders[borders.len() - 1], epochs)
        );
    }
}

pub async fn a_fork_at_offset_0_is_like_any_other(mut site: Site) {
    let old = Folder::orders(&[0, 20, 40, 40], ONE_EPOCH);
    let new = Folder::orders(&[0, 10, 10], &[(1, 0)]);
    for disk in [&old, &new] {
        disk.set_topic_id(Uuid::from_u128(7));
        site.restart();
        site.tier(disk).await.unwrap();
    }
    assert_eq!(site.read().await.unwrap(), batches(0..10, &[(1, 0)]));

    // Whether the deposed leader is told or only warned, it changes nothing.
    site.restart();
    site.tier(&old)
        .await
        .err()
        .iter()
        .for_each(|error| assert!(error.contains("deposed"), "{error}"));
    assert_eq!(site.read().await.unwrap(), batches(0..10, &[(1, 0)]));
}

pub async fn a_partition_that_a_broker_tiered_is_refused(mut site: Site) {
    let disk = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let log = site.segue().log_by_id(partition()).await;
    Tiering::new(&log.unwrap())
        .broker_id(1)
        .upload(&disk.open().await)
        .await
        .unwrap();
    let before = keys(&site.objects()).await;
    disk.append(40, &[]);

    assert_says(site.tier(&disk).await, "tiered by broker 1");
    assert_says(
        site.retain(&disk, Retention::BelowOffset(20)).await,
        "tiered by broker 1",
    );

    assert_eq!(keys(&site.objects()).await, before);
    let stray = format!(
        "orders-{}/0/{:020}-{}.log",
        partition().topic_id(),
        20,
        Uuid::random()
    );
    put_object(&site.objects(), &stray, "").await;
    assert_says(
        site.segue().delete_orphans(&partition(), secs(0)).await,
        "tiered by broker 1",
    );
}

pub async fn a_slow_sweep_cannot_hit_a_new_upload(mut site: Site) {
    let disk = Folder::orders(&[0, 20, 20], ONE_EPOCH);
    site.store
        .inject(Fault::NeverAnswer, usize::MAX, |request| {
            request.key.ends_with(MANIFEST)
        });
    timeout(secs(1), site.tier(&disk)).await.unwrap_err();
    site.restart();
    site.store.age_objects();
    site.store.inject(Fault::Delay(secs(5)), 1, |request| {
        request.operation == Operation::Delete
    });

    let sweeper = site.segue();
    let orders = partition();
    let (swept, tiered) = tokio::join!(sweeper.delete_orphans(&orders, secs(24 * 3600)), async {
        sleep(secs(1)).await;
        site.tier(&disk).await
    });

    assert_eq!((swept.unwrap().len(), tiered), (2, Ok(())));
    assert_eq!(site.read().await.unwrap(), batches(0..20, ONE_EPOCH));
    site.assert_sound().await;
}

pub async fn a_manifest_that_lands_after_its_twin_has_swept_its_data_is_no_problem(site: Site) {
    for swept in [LOG, INDEXES] {
        let mut site = site.again();
        let disk = Folder::orders(&[0, 20, 20], ONE_EPOCH);
        site.tier(&disk).await.unwrap();
        let objects = site.objects();
        let loser = site.log().await.segments().await.unwrap();
        let mut late = Vec::new();
        for suffix in [LOG, INDEXES, MANIFEST].into_iter().filter(|s| *s != swept) {
            let key = key(&loser[0], suffix);
            late.push((get_object(&objects, &key).await, key));
        }
        site.lose(0, LOG).await;
        site.restart();
        site.tier(&disk).await.unwrap();

        for (bytes, key) in late {
            put_object(&objects, &key, bytes).await;
        }

        assert_eq!(site.read().await.unwrap(), batches(0..20, ONE_EPOCH));
        site.assert_sound().await;
    }
}

pub async fn a_hole_is_filled_even_if_an_epoch_began_in_it(mut site: Site) {
    let epochs = &[(0, 0), (1, 25), (2, 32)];
    site.tier(&Folder::orders(&[0, 20, 20], ONE_EPOCH))
        .await
        .unwrap();
    site.restart();
    site.tier(&Folder::orders(&[40, 60, 60], &[(2, 40)]))
        .await
        .unwrap_err();
    let reader = site.log().await;

    site.restart();
    site.tier(&Folder::orders(&[0, 20, 40, 60, 60], epochs))
        .await
        .unwrap();

    assert_eq!(site.read().await.unwrap(), batches(0..60, epochs));
    assert_eq!(streamed(&reader, 0).await, batches(0..60, epochs));
}

pub async fn lost_indexes_block_no_read_and_can_be_accepted(mut site: Site) {
    let disk = written(&[&[Data(1)], &[Abort(1), Plain], &[Plain]], ONE_EPOCH);
    site.tier(&disk).await.unwrap();
    site.lose(1, INDEXES).await;
    disk.remove_segment(0);
    disk.remove_segment(1);
    assert_eq!(site.committed().await.unwrap(), [2, 3]);

    site.restart();
    assert_says(site.tier(&disk).await, ".indexes is gone");
    site.accept_holes().await;

    site.tier(&disk).await.unwrap();
    assert_eq!(site.committed().await.unwrap(), [2, 3]);
}

/// Stores a segment with no notes and no transaction index, as 0.2.0 did where it knew of no open transaction.
async fn put_without_notes(site: &Site, offsets: Range<i64>, batches: &[Batch]) {
    let bytes = joined(batches);
    let segment = describe(offsets, ONE_EPOCH, bytes.len() as u64);
    let data = LogSegmentData::from_bytes(bytes);
    site.segue()
        .copy_log_segment_data(&segment, &data)
        .await
        .unwrap();
}

pub async fn filling_an_earlier_releases_hole_brings_no_record_back(mut site: Site) {
    let disk = written(&[&[Plain], &[Data(1)], &[Abort(1), Plain]], ONE_EPOCH);
    let all = stored_batches(disk.path());
    put_without_notes(&site, 0..1, &all[..1]).await;
    put_without_notes(&site, 2..4, &all[2..]).await;
    site.tier(&disk).await.unwrap();
    assert_eq!(site.committed().await.unwrap(), [0, 3]);

    let mut site = site.again();
    let (disk, _) = before_the_cleaner();
    put_without_notes(&site, 0..2, &[keyed(0, "kept", Some("v"))]).await;
    put_without_notes(&site, 2..4, &[keyed(3, "other", Some("v"))]).await;
    site.lose(0, LOG).await;
    assert_says(site.tier(&disk).await, "markers were compacted away");
}
