//! A cluster's backup and its restore, under stand-ins for the brokers. The plugin's drill has real ones.

mod cases;
mod cluster;
mod costs;
mod heirs;
mod losses;
mod replica;
mod seeds;

use std::collections::BTreeMap;

use segue::Result;
use segue::backup::{Backup, BackupStatus};
use segue::format::Batch;
use segue::restore::{Restore, RestoredPartition};
use tempfile::TempDir;

use self::cluster::{Cluster, new_node};
use self::replica::{Lineage, key};
use crate::log::fixtures::stored_batches;

/// A node that was restored beside the cluster.
struct Restored {
    node: TempDir,
    partitions: Vec<RestoredPartition>,
    warnings: Vec<String>,
    /// That of the cut.
    time: i64,
}

impl Cluster {
    async fn backup(&self) -> Backup {
        let [backup] = Backup::all(self.segue().bucket())
            .await
            .unwrap()
            .try_into()
            .unwrap();
        backup
    }

    async fn status(&self) -> BackupStatus {
        self.backup().await.status().await.unwrap().unwrap()
    }

    async fn restore(&self, with: impl Fn(Restore) -> Restore) -> Result<Restored> {
        let node = new_node();
        let restore = Restore::new(&self.segue())
            .log_dir(node.path())
            .read_only(true);
        let plan = Box::pin(with(restore).plan()).await?;
        let partitions = plan.partitions.clone();
        let warnings = plan.warnings.clone();
        let time = plan.backup.as_ref().unwrap().time;
        Box::pin(plan.apply()).await?;
        Ok(Restored {
            node,
            partitions,
            warnings,
            time,
        })
    }

    /// Asserts that each partition is a log that one of its leaders had at the time that the report gives.
    fn assert_whole(&self, restored: &Restored) {
        for partition in &restored.partitions {
            let id = &partition.partition;
            let offsets = &partition.offsets;
            let Some(as_of) = partition.as_of else {
                continue;
            };
            let batches = stored_batches(&restored.node.path().join(id.to_string()));
            let then = self.reports[id].range(..=as_of).next_back().unwrap().1;
            let mut later = self.reports[id]
                .range(as_of - 1..)
                .map(|(_, log)| log)
                .chain([then]);
            // A deletion holds even if the next leader has not heard of it.
            let deleted_below = self.reports[id]
                .range(..=restored.time)
                .map(|(_, log)| log.offsets.start)
                .max();
            let is_it = |log: &Lineage| {
                let has_all = offsets.end >= then.fork(log) && Some(offsets.start) <= deleted_below;
                has_all && offsets.end <= log.offsets.end && is_log(&batches, partition, log)
            };
            assert!(
                offsets.start >= then.offsets.start
                    || later.clone().any(|log| log.offsets.start <= offsets.start),
                "{id} has deleted records"
            );
            assert!(
                later.any(is_it),
                "{partition:?} is not {then:?}: {:?}",
                places(&batches)
            );
        }
    }
}

/// The offset and the epoch of each record, as its value has them.
fn places(batches: &[Batch]) -> Vec<(i64, i32)> {
    let records = batches.iter().flat_map(|batch| batch.records().unwrap());
    let place = |record: segue::format::Record| {
        let (offset, epoch) = str::from_utf8(record.value.as_ref().unwrap())
            .unwrap()
            .split_once('@')
            .unwrap();
        assert_eq!(offset, record.offset.to_string());
        (record.offset, epoch.parse().unwrap())
    };
    records.map(place).collect()
}

/// Whether the local `batches` are all that `log` has at the restored offsets, or the newest of each key.
fn is_log(batches: &[Batch], restored: &RestoredPartition, log: &Lineage) -> bool {
    let mut found = places(batches);
    let mut offsets = restored.offsets.clone();
    if restored.segments > 0 {
        offsets.start = found
            .first()
            .map_or(offsets.end, |first| first.0.max(offsets.start));
    }
    found.retain(|(offset, _)| *offset >= offsets.start);
    let all = Vec::from_iter(offsets.map(|offset| (offset, log.epoch_at(offset))));
    let newest =
        |places: &[(i64, i32)]| BTreeMap::from_iter(places.iter().map(|&(o, e)| (key(o, e), o)));
    match restored.partition.topic() {
        "users" => {
            found.iter().all(|place| all.binary_search(place).is_ok())
                && newest(&found) == newest(&all)
        }
        _ => found == all,
    }
}
