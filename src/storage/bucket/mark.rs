//! Marks: facts about a partition that fit in the key of an empty object.
//!
//! Like the partition records they sort after every segment, so a refresh lists them at no cost.

use bytes::Bytes;

use super::{Bucket, layout, sealed};
use crate::Result;
use crate::storage::TopicIdPartition;

const START: &str = "partition-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mark {
    /// The log was first tiered from this offset. Unlike a recorded start, it does not keep a replica
    /// from adding older segments.
    First(i64),
    /// The writer of the segment that starts here did not know which transactions were open.
    Break(i64),
    /// The loss of these offsets was accepted. `epoch` is that of the last.
    Accepted { epoch: i32, start: i64, end: i64 },
    /// The log began before its topic had an id, and goes on under the id derived from its name.
    Derived,
}

impl Mark {
    pub(crate) fn key(self, partition: &TopicIdPartition) -> String {
        self.key_in(&layout::folder(partition))
    }

    fn key_in(self, folder: &str) -> String {
        let fact = match self {
            Self::First(offset) => format!("first_{offset}"),
            Self::Break(offset) => format!("break_{offset}"),
            Self::Accepted { epoch, start, end } => format!("accepted_{epoch}_{start}_{end}"),
            Self::Derived => "derived".to_owned(),
        };
        let stem = format!("{folder}/{START}{fact}");
        format!("{stem}_{}.mark", sealed::checksum(stem.as_bytes()))
    }

    pub(super) fn parse(key: &str) -> Option<Self> {
        let (folder, file) = key.rsplit_once('/')?;
        let fields = Vec::from_iter(file.strip_prefix(START)?.split('_'));
        let mark = match fields[..] {
            ["first", offset, _] => Self::First(offset.parse().ok()?),
            ["break", offset, _] => Self::Break(offset.parse().ok()?),
            ["accepted", epoch, start, end, _] => Self::Accepted {
                epoch: epoch.parse().ok()?,
                start: start.parse().ok()?,
                end: end.parse().ok()?,
            },
            ["derived", _] => Self::Derived,
            _ => return None,
        };
        (mark.key_in(folder) == key).then_some(mark)
    }

    pub(crate) async fn put(self, bucket: &Bucket, partition: &TopicIdPartition) -> Result<()> {
        let path = bucket.client().path(&self.key(partition))?;
        bucket.client().put(&path, Bytes::new()).await
    }
}
