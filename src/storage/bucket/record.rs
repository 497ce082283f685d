//! The partition record: the log-wide state that no manifest holds.
//!
//! A record's offsets never change. A writer adds a record, and readers take the greatest of each value, so
//! nothing moves back even on a store without conditional writes. The offsets are in the key, which
//! sorts after every segment's, so the listing that looks for new segments brings them too. Only the
//! epoch history needs a request.

use serde::{Deserialize, Serialize};

use super::{Bucket, layout, sealed};
use crate::format::EpochHistory;
use crate::storage::TopicIdPartition;
use crate::{Error, Result, limits};

const START: &str = "partition_";

/// Where a log begins and how far it is known to reach.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Bounds {
    /// The log start, or -1 if it is that of the first segment. Nothing below it is served.
    pub(crate) start: i64,
    /// The offset below which records were deleted on purpose, and not by retention.
    pub(crate) deleted_below: i64,
    /// The latest epoch of the record's history, or -1.
    pub(crate) epoch: i32,
    /// The offset after the last that is tiered under that history.
    pub(crate) next_offset: i64,
}

impl Default for Bounds {
    /// The bounds of a partition with no record.
    fn default() -> Self {
        Self {
            start: -1,
            deleted_below: 0,
            epoch: -1,
            next_offset: 0,
        }
    }
}

impl Bounds {
    /// Of two branches of a log, the live one has the greater head.
    pub(crate) fn head(self) -> (i32, i64) {
        (self.epoch, self.next_offset)
    }

    /// Whether `other` adds nothing to these.
    pub(crate) fn covers(self, other: Self) -> bool {
        self.head() >= other.head()
            && self.start >= other.start
            && self.deleted_below >= other.deleted_below
    }

    pub(crate) fn key(self, partition: &TopicIdPartition) -> String {
        self.key_in(&layout::folder(partition))
    }

    /// The key's checksum covers the folder too, so a record that is copied elsewhere is ignored.
    fn key_in(self, folder: &str) -> String {
        let start = self.start;
        let deleted = self.deleted_below;
        let next = self.next_offset;
        let stem = format!("{folder}/{START}{start}_{deleted}_{}_{next}", self.epoch);
        format!("{stem}_{}.record", sealed::checksum(stem.as_bytes()))
    }

    pub(super) fn parse(key: &str) -> Option<Self> {
        let (folder, file) = key.rsplit_once('/')?;
        let mut fields = file.strip_prefix(START)?.split('_');
        let bounds = Self {
            start: fields.next()?.parse().ok()?,
            deleted_below: fields.next()?.parse().ok()?,
            epoch: fields.next()?.parse().ok()?,
            next_offset: fields.next()?.parse().ok()?,
        };
        (bounds.key_in(folder) == key).then_some(bounds)
    }

    /// Stores a record with these bounds.
    pub(crate) async fn put(
        self,
        bucket: &Bucket,
        partition: &TopicIdPartition,
        history: &EpochHistory,
    ) -> Result<()> {
        let record = RecordBody {
            bounds: self,
            leader_epochs: history.clone(),
        };
        let path = bucket.client().path(&self.key(partition))?;
        bucket.client().put(&path, sealed::seal(&record)?).await
    }

    /// The epoch history in the record that has these bounds.
    pub(crate) async fn history(
        self,
        bucket: &Bucket,
        partition: &TopicIdPartition,
    ) -> Result<EpochHistory> {
        let path = bucket.client().path(&self.key(partition))?;
        let record = sealed::read(bucket.client(), &path, limits::STATE_RECORD_BYTES).await;
        let history = record.and_then(|record: RecordBody| {
            let latest = record.leader_epochs.latest_epoch().unwrap_or(-1);
            if record.bounds != self || latest != self.epoch {
                return Err(Error::corrupt("it contradicts its key"));
            }
            Ok(record.leader_epochs)
        });
        history.map_err(|error| error.context(format_args!("the partition record {path}")))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RecordBody {
    bounds: Bounds,
    leader_epochs: EpochHistory,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_was_changed_or_moved_is_no_record() {
        let bounds = Bounds {
            start: 100,
            next_offset: 500,
            ..Bounds::default()
        };
        let key = bounds.key_in("t/0");
        assert_eq!(Bounds::parse(&key), Some(bounds));
        assert_eq!(Bounds::parse(&key.replace("_100_", "_400_")), None);
        assert_eq!(Bounds::parse(&key.replace("t/0", "t/1")), None);
    }
}
