//! Packs: batches of many partitions in one object.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::cut::{Cut, named};
use super::journal::JournalObject;
use crate::Result;
use crate::format::Batch;
use crate::storage::{Bucket, Bundle, TopicIdPartition};

/// All the batches that a partition has at some offsets of one epoch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PackExtent {
    #[serde(with = "named")]
    pub(crate) partition: TopicIdPartition,
    pub(crate) epoch: i32,
    pub(crate) offsets: Range<i64>,
    /// Where they are in the pack's body.
    pub(crate) bytes: Range<u64>,
    /// When the last of them was backed up.
    pub(crate) time: i64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    /// A merged pack has none.
    pub(crate) cut: Option<Cut>,
    pub(crate) extents: Vec<PackExtent>,
}

/// A pack that is being filled.
#[derive(Debug, Default)]
pub(crate) struct Draft {
    pub(crate) head: Head,
    pub(crate) body: Vec<u8>,
}

impl Draft {
    /// Adds `batches`, which are all that `partition` has at `offsets` of `epoch`.
    pub(crate) fn add(
        &mut self,
        partition: &TopicIdPartition,
        epoch: i32,
        offsets: Range<i64>,
        batches: &[u8],
        time: i64,
    ) {
        let start = self.body.len() as u64;
        self.body.extend_from_slice(batches);
        let bytes = start..self.body.len() as u64;
        let extents = &mut self.head.extents;
        let goes_on = |last: &&mut PackExtent| {
            (&last.partition, last.epoch, last.offsets.end) == (partition, epoch, offsets.start)
        };
        match extents.last_mut().filter(goes_on) {
            Some(last) => {
                last.offsets.end = offsets.end;
                last.bytes.end = bytes.end;
                last.time = last.time.max(time);
            }
            None => extents.push(PackExtent {
                partition: partition.clone(),
                epoch,
                offsets,
                bytes,
                time,
            }),
        }
    }
}

/// A stored pack, whose head has been read.
#[derive(Clone)]
pub(crate) struct Pack {
    pub(crate) head: Head,
    pub(crate) bundle: Bundle,
}

impl Pack {
    pub(crate) async fn open(bucket: &Bucket, object: &JournalObject) -> Result<Self> {
        let (head, bundle) = Bundle::open(bucket, &object.listed).await?;
        Ok(Self { head, bundle })
    }

    /// The bytes of some of its `extents`, with one request.
    pub(crate) async fn read(&self, extents: &[PackExtent]) -> Result<Vec<Bytes>> {
        let start = extents.iter().map(|e| e.bytes.start).min().unwrap_or(0);
        let end = extents
            .iter()
            .fold(start, |end, e| end.max(e.bytes.end).max(e.bytes.start));
        let all = self.bundle.read(start..end).await?;
        let own = |PackExtent { bytes, .. }: &PackExtent| {
            all.slice((bytes.start - start) as usize..(bytes.end.max(bytes.start) - start) as usize)
        };
        Ok(extents.iter().map(own).collect())
    }
}

/// The batches in the `bytes` of an extent that have any of `offsets`.
pub(crate) fn batches(bytes: Bytes, offsets: &Range<i64>) -> Result<Vec<Batch>> {
    let mut batches = Batch::parse_all(bytes)?;
    batches
        .retain(|batch| batch.next_offset() > offsets.start && batch.base_offset() < offsets.end);
    Ok(batches)
}
