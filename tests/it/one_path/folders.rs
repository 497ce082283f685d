use std::fs;

use segue::format::{Position, Uuid};
use segue::log::{LocalLog, LogSource, Retention};

use super::site::{Site, assert_says};
use crate::log::fixtures::{Folder, ONE_EPOCH, batches};
use crate::log::harness::history;
use crate::support::segments::partition;

pub async fn a_second_cluster_is_refused(mut site: Site) {
    let disk_of = |cluster: &str, borders: &[i64]| {
        let disk = Folder::orders(borders, ONE_EPOCH);
        disk.set_high_watermark(borders[1]);
        fs::write(
            disk.path().with_file_name("meta.properties"),
            format!("cluster.id={cluster}\n"),
        )
        .unwrap();
        disk
    };
    // As an earlier release left it, with no owner.
    site.tier(&Folder::orders(&[0, 20, 20], ONE_EPOCH))
        .await
        .unwrap();
    site.tier(&disk_of("east", &[0, 20, 20])).await.unwrap();

    assert_says(
        site.tier(&disk_of("west", &[20, 40, 40])).await,
        "belongs to the cluster east",
    );

    assert_eq!(site.extent().await, 0..20);
    site.tier(&disk_of("east", &[20, 40, 40])).await.unwrap();
}

pub async fn a_topic_that_gains_an_id_stays_one_log(mut site: Site) {
    site.tier(&Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH))
        .await
        .unwrap();

    for borders in [&[40, 60, 80, 100, 100][..], &[100, 120, 120]] {
        let disk = Folder::orders(borders, ONE_EPOCH);
        disk.set_topic_id(Uuid::from_u128(7));
        site.restart();
        site.tier(&disk).await.unwrap();

        let end = borders[borders.len() - 1];
        let segue = site.segue();
        assert_eq!(site.read().await.unwrap(), batches(0..end, ONE_EPOCH));
        let by_id = segue
            .log_by_id(disk.open().await.partition().clone())
            .await
            .unwrap();
        assert_eq!(by_id.view().await.unwrap().high_watermark, end);
        let verified = segue.verify(disk.open().await.partition(), |_, _| {}).await;
        assert_eq!(verified.unwrap().offsets, Some(0..end));
        assert_eq!(segue.bucket().partitions(None).await.unwrap().len(), 1);
    }

    let with_id = partition().name().clone().with_id(Uuid::from_u128(7));
    let at = Position::at(20);
    let state = site.state().await;
    drop(
        state
            .create_cursor(&with_id, "standby", at, &history(ONE_EPOCH))
            .await
            .unwrap(),
    );
    let expired = site
        .log()
        .await
        .expired_segments(Retention::BelowOffset(100))
        .await;
    assert_eq!(expired.unwrap().len(), 1);
}

pub async fn a_linked_folder_has_the_checkpoints_beside_the_link(mut site: Site) {
    let real = Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH);
    let link = Folder::new("orders-0");
    fs::remove_dir(link.path()).unwrap();
    std::os::unix::fs::symlink(real.path(), link.path()).unwrap();
    link.set_high_watermark(40);
    link.delete_records(22);

    site.tier(&link).await.unwrap();

    assert_eq!(site.extent().await, 22..40);
}

pub async fn a_gap_is_compaction_only_where_the_cleaner_has_been(site: Site) {
    for (cleaned_below, is_lost) in [(20, true), (40, true), (60, false)] {
        let mut site = site.again();
        let disk = Folder::orders(&[0, 20, 40, 60, 80, 80], ONE_EPOCH);
        disk.remove_segment(40);
        disk.set_cleaned_below(cleaned_below);

        assert_eq!(site.tier(&disk).await.is_err(), is_lost);

        assert_eq!(site.read().await.is_err(), is_lost);
        let local = LocalLog::open(disk.path()).await.unwrap().read(40, 1).await;
        assert_eq!(
            local.err().and_then(|error| error.offsets()),
            is_lost.then_some(40..60)
        );
    }
}
