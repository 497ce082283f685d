//! Outages, deleted topics, secrets, damage, and the commands.

use std::fs;

use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};
use segue::ErrorKind::{InvalidInput, Missing, NotFound};
use segue::storage::StoreOptions;

use super::cluster::{COMPACTED, Cluster, PLAIN, TIERED, text};
use crate::cli::restore::format_dir;
use crate::cli::shell::Shell;
use crate::log::fixtures::stored_batches;
use crate::support::metrics::Metrics;
use crate::support::store::{Fault, TestStore};
use crate::support::{assert_fails, secs};

/// One broker with the topic `events`, and a window of a minute.
pub async fn with_events(options: StoreOptions) -> Cluster {
    let mut cluster = Cluster::start(TestStore::default(), options, 1, secs(60)).await;
    cluster.create("events", 1, PLAIN);
    cluster.write(10).await;
    cluster
}

impl Cluster {
    /// Five records a second, in each partition.
    pub async fn write(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.partitions
                .iter_mut()
                .for_each(|partition| partition.write(5));
            self.tick().await;
        }
    }

    pub async fn keys(&self, part: &str) -> Vec<object_store::path::Path> {
        let all: Vec<_> = self.store.objects().list(None).try_collect().await.unwrap();
        all.into_iter()
            .map(|object| object.location)
            .filter(|key| key.as_ref().contains(part))
            .collect()
    }

    /// With a copy of the bucket as `store`, and a formatted `node`.
    pub async fn shell(&self) -> Shell {
        let shell = Shell::new();
        for key in self.keys("").await {
            let file = shell.path(&format!("store/{key}"));
            let object = self.store.objects().get(&key).await;
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, object.unwrap().bytes().await.unwrap()).unwrap();
        }
        format_dir(&shell.path("node"), 1, Some(("bootstrap.checkpoint", 29)));
        shell
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_it_says_how_far_behind_it_is_and_then_catches_up() {
    let mut metrics = Metrics::capture();
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.store.set_rule(|_| Fault::Error);
    cluster.write(100).await;
    let behind = metrics.gauge("segue_backup_lag_seconds");
    cluster.store.heal();
    cluster.write(10).await;
    // The recorder adds up what it is asked for.
    let after = metrics.gauge("segue_backup_lag_seconds") - behind;
    assert!(
        (99.0..102.0).contains(&behind) && after <= 2.0,
        "{behind} and {after}"
    );
    let restored = cluster.restore(|restore| restore).await.unwrap();
    assert_eq!(restored.partitions[0].offsets, 0..600);
    cluster.assert_whole(&restored);
}

#[tokio::test(start_paused = true)]
async fn what_retention_deletes_in_an_outage_is_recorded_as_missed() {
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.kill(0);
    cluster.write(10).await;
    cluster.partitions[0].log().roll();
    cluster.partitions[0].log().raise_start(100);
    cluster.restart(0).await;
    cluster.write(5).await;
    assert_eq!(
        cluster.status().await.missed,
        [(cluster.partitions[0].id.clone(), 50..100)]
    );
    assert_eq!(
        cluster.restore(|restore| restore).await.unwrap().partitions[0].offsets,
        100..125
    );
    cluster
        .shell()
        .await
        .run("status store")
        .ok()
        .prints("events-0: offsets 50 to 99 were deleted before");
}

#[tokio::test(start_paused = true)]
async fn a_backup_that_is_turned_on_late_takes_the_closed_files_too() {
    let mut cluster =
        Cluster::start(TestStore::default(), StoreOptions::default(), 1, secs(60)).await;
    cluster.create("events", 1, PLAIN);
    for _ in 0..5 {
        cluster.partitions[0].write(20);
        cluster.partitions[0].log().roll();
    }
    cluster.write(5).await;
    let restored = cluster.restore(|restore| restore).await.unwrap();
    assert_eq!(
        (
            restored.partitions[0].offsets.clone(),
            restored.partitions[0].segments
        ),
        (0..125, 0)
    );
    cluster.assert_whole(&restored);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_can_be_restored_for_the_window_and_then_leaves_nothing() {
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.partitions[0].log().roll();
    cluster.write(20).await;
    let before = cluster.now() - 1;
    cluster.delete("events");
    cluster.idle(50).await;

    assert_fails(
        cluster
            .restore(|restore| restore.topic("events"))
            .await
            .map(drop),
        NotFound,
        "had no topic events",
    );
    let restored = cluster
        .restore(|restore| restore.until(before))
        .await
        .unwrap();
    assert_eq!(restored.partitions[0].offsets, 0..150);
    cluster.assert_whole(&restored);

    cluster.idle(120).await;
    assert_fails(
        cluster
            .restore(|restore| restore.until(before))
            .await
            .map(drop),
        InvalidInput,
        "the backup reaches from",
    );
    assert_eq!(cluster.keys(".log").await, []);
    assert_eq!(
        cluster
            .backup()
            .await
            .verify(&cluster.segue())
            .await
            .unwrap()
            .bytes,
        0
    );
}

#[cfg(all(feature = "zstd", feature = "encryption"))]
#[tokio::test(start_paused = true)]
async fn secrets_are_saved_only_if_the_bucket_is_encrypted_and_never_in_clear_text() {
    for (options, is_encrypted) in [
        (StoreOptions::default(), false),
        (crate::transforms::encrypted(), true),
    ] {
        let mut cluster = with_events(options).await;
        cluster.record(11, &[&text("alice"), &[1], &text("her-salt")]);
        cluster.record(
            4,
            &[
                &[4],
                &text(""),
                &text("ssl.key.password"),
                &text("its-secret"),
            ],
        );
        cluster.record(
            4,
            &[&[4], &text(""), &text("log.retention.ms"), &text("123456")],
        );
        cluster.write(2).await;

        let has = |bytes: &[u8], word: &str| {
            bytes
                .windows(word.len())
                .any(|part| part == word.as_bytes())
        };
        let restored = cluster.restore(|restore| restore).await.unwrap();
        let bootstrap = fs::read(restored.node.path().join("bootstrap.checkpoint")).unwrap();
        assert_eq!(
            ["her-salt", "its-secret", "123456"].map(|word| has(&bootstrap, word)),
            [is_encrypted, is_encrypted, true]
        );
        let warnings = restored.warnings.concat();
        assert_eq!(
            ["the user alice", "ssl.key.password"].map(|name| warnings.contains(name)),
            [!is_encrypted; 2]
        );
        let stored = crate::cli::shell::contents(&cluster.shell().await.path("store"))
            .into_values()
            .collect::<Vec<_>>()
            .concat();
        assert_eq!(
            ["its-secret", "123456", "12@0"].map(|word| has(&stored, word)),
            [false, !is_encrypted, !is_encrypted]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_or_lost_pack_is_found_and_never_restored_in_silence() {
    for damage in [Some(0), Some(200), None] {
        let mut cluster = with_events(StoreOptions::default()).await;
        cluster.kill(0);
        let objects = cluster.store.objects();
        let key = cluster.keys(".pack").await.remove(2);
        let mut bytes = objects
            .get(&key)
            .await
            .unwrap()
            .bytes()
            .await
            .unwrap()
            .to_vec();
        objects.delete(&key).await.unwrap();
        if let Some(position) = damage {
            bytes[position] ^= 1;
            objects.put(&key, bytes.into()).await.unwrap();
        }
        cluster
            .shell()
            .await
            .run("verify store")
            .exits(1)
            .says("backup/");
        let before = cluster.keys("").await;
        let refused = cluster.restore(|restore| restore.read_only(false).take_over(true));
        assert_fails(refused.await.map(drop), Missing, "records are lost");
        assert_eq!(cluster.keys("").await, before);
        let restored = cluster
            .restore(|restore| restore.accept_holes(true))
            .await
            .unwrap();
        assert!(restored.partitions[0].offsets.end >= 10);
    }
}

#[tokio::test(start_paused = true)]
async fn the_commands_show_the_window_check_the_backup_and_print_all_settings() {
    let cluster = with_events(StoreOptions::default()).await;
    let shell = cluster.shell().await;
    let window = cluster.status().await.window;
    let backup = shell.run("status store --json").ok().json()["backups"][0].take();
    assert_eq!(
        [
            &backup["from"],
            &backup["to"],
            &backup["brokers"][0]["complete_to"]
        ],
        [window.start(), window.end(), window.end()]
    );
    shell.run("verify store").ok().prints(": ok; read 10 packs");

    let status = shell.run("status store").ok().prints("0.0 s");
    let from = status
        .text()
        .split_once(" from ")
        .unwrap()
        .1
        .split_once(' ')
        .unwrap()
        .0;
    shell
        .run(&format!(
            "restore store --log-dir node --until {from} --dry-run"
        ))
        .ok()
        .prints("events-0");
    shell
        .run("restore store --log-dir node --until 2020-01-01")
        .exits(1)
        .says(from);
    shell
        .run("restore store --log-dir node --no-backup")
        .exits(1)
        .says("no topics");
    let restore = shell.run("restore store --log-dir node --take-over").ok();
    restore
        .prints("The cut was at")
        .prints("  rsm.config.backup=true\n  rsm.config.backup.window=1m\n");
    assert!(!shell.path("node/segue-finish.sh").exists());
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_cannot_be_read_shows_as_behind() {
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.partitions[0].write(5);
    let file = cluster.partitions[0].log().file(0);
    let mut bytes = fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
    cluster.write(40).await;
    let broker = cluster.status().await.brokers.remove(0);
    assert!(broker.last_cut - broker.complete_to > 30_000, "{broker:?}");
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_made_again_does_not_get_the_old_ones_start() {
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.partitions[0].log().raise_start(40);
    cluster.report();
    cluster.delete("events");
    cluster.create("events", 1, PLAIN);
    tokio::time::sleep(secs(1)).await;
    cluster.write(15).await;
    assert_eq!(
        cluster.restore(|restore| restore).await.unwrap().partitions[0].offsets,
        0..75
    );
}

#[tokio::test(start_paused = true)]
async fn some_topics_alone_cannot_take_the_backup_over() {
    let cluster = with_events(StoreOptions::default()).await;
    let restored = cluster
        .restore(|restore| restore.topic("events").read_only(false))
        .await;
    assert_fails(restored.map(drop), InvalidInput, "add --read-only");
}

#[tokio::test(start_paused = true)]
async fn damage_to_an_old_journal_does_not_stop_the_window() {
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.restart(0).await;
    cluster.write(1).await;
    for key in [
        cluster.keys(".pack").await.remove(0),
        cluster.keys(".metadata").await.remove(0),
    ] {
        cluster
            .store
            .objects()
            .put(&key, "junk".into())
            .await
            .unwrap();
    }
    cluster.partitions[0].log().roll();
    cluster.write(20).await;
    assert_eq!(cluster.keys(".log").await.len(), 1);
    cluster.partitions[0].log().raise_start(55);
    cluster.write(150).await;
    assert_eq!(cluster.keys(".log").await, []);
}

#[tokio::test(start_paused = true)]
async fn a_cut_follows_the_last_record_by_seconds_even_if_a_setting_changes_between() {
    let mut cluster = with_events(StoreOptions::default()).await;
    let written = cluster.now() - 1000;
    cluster.record(
        4,
        &[&[2], &text("events"), &text("retention.ms"), &text("1")],
    );
    cluster.idle(4).await;
    assert_eq!(*cluster.status().await.window.end(), written + 3000);
}

#[tokio::test(start_paused = true)]
async fn an_unclean_leaders_keys_are_restored_although_its_predecessor_cleaned_them_away() {
    let mut cluster =
        Cluster::start(TestStore::default(), StoreOptions::default(), 2, secs(60)).await;
    cluster.create("users", 1, COMPACTED);
    cluster.write(10).await;
    cluster.partitions[0].log().roll();
    cluster.partitions[0].replicate(1, || false);
    cluster.write(30).await;
    cluster.partitions[0].log().roll();
    cluster.partitions[0].log().clean(i64::MAX);
    cluster.idle(20).await;

    cluster.kill(0);
    cluster.partitions[0].elect(1);

    for seconds in [1, 3, 5, 30] {
        cluster.write(seconds).await;
        cluster.assert_whole(&cluster.restore(|restore| restore).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn a_tiered_topic_whose_copying_is_turned_off_is_backed_up_all_the_same() {
    let mut cluster =
        Cluster::start(TestStore::default(), StoreOptions::default(), 1, secs(60)).await;
    cluster.create("orders", 1, TIERED);
    cluster.write(10).await;
    cluster.partitions[0].log().roll();
    cluster.tier(0).await;
    cluster.record(
        4,
        &[
            &[2],
            &text("orders"),
            &text("remote.log.copy.disable"),
            &text("true"),
        ],
    );
    cluster.write(10).await;
    cluster.partitions[0].log().roll();
    cluster.write(180).await;

    assert_eq!(cluster.keys(".log").await.len(), 2);
    let restored = cluster.restore(|restore| restore).await.unwrap();
    assert_eq!(restored.partitions[0].offsets, 0..1000);
    cluster.assert_whole(&restored);
}

#[tokio::test(start_paused = true)]
async fn a_cut_that_the_store_held_up_does_not_date_later_deletions_back() {
    let mut cluster =
        Cluster::start(TestStore::default(), StoreOptions::default(), 2, secs(60)).await;
    cluster.create("events", 1, PLAIN);
    cluster.write(5).await;
    cluster.store.inject(Fault::Error, usize::MAX, |request| {
        request.key.contains("/0_") && request.key.ends_with(".metadata")
    });
    cluster.record(
        4,
        &[&[2], &text("events"), &text("retention.ms"), &text("1")],
    );
    let held_up = cluster.now();
    cluster.tick().await;
    cluster.partitions[0].replicate(1, || false);
    cluster.partitions[0].elect(1);
    cluster.partitions[0].log().raise_start(20);
    cluster.write(3).await;
    cluster.partitions[0].replicate(0, || false);
    cluster.store.heal();
    cluster.idle(3).await;

    let restored = cluster
        .restore(|restore| restore.until(held_up))
        .await
        .unwrap();
    assert_eq!(restored.partitions[0].offsets, 0..25);
}

#[tokio::test(start_paused = true)]
async fn damage_to_a_pack_costs_only_the_partitions_that_it_touches() {
    let options = StoreOptions::default();
    let mut cluster = Cluster::start(TestStore::default(), options, 1, secs(60)).await;
    cluster.create("events", 2, PLAIN);
    cluster.idle(3).await;
    // Each batch is larger than a checksummed chunk.
    for partition in &mut cluster.partitions {
        partition.write(80_000);
    }
    cluster.idle(3).await;
    cluster.kill(0);
    let objects = cluster.store.objects();
    let all: Vec<_> = objects.list(None).try_collect().await.unwrap();
    let key = &all.iter().max_by_key(|pack| pack.size).unwrap().location;
    let mut bytes = Vec::from(objects.get(key).await.unwrap().bytes().await.unwrap());
    bytes[200] ^= 1;
    objects.put(key, bytes.into()).await.unwrap();

    let restored = cluster.restore(|restore| restore.accept_holes(true));
    let node = restored.await.unwrap().node;

    let records = |folder| super::places(&stored_batches(&node.path().join(folder))).len();
    assert_eq!(records("events-0") + records("events-1"), 80_000);
}
