//! A transaction index with no checksum is believed only once the segment's batches have confirmed it.

use std::sync::{Arc, OnceLock};

use moka::sync::Cache;

use super::RemoteLog;
use super::producers::stored_producers;
use crate::Result;
use crate::format::{AbortAudit, AbortedTransaction};
use crate::log::{Scanner, Snapshot};
use crate::storage::{RemoteLogSegmentMetadata as Segment, RemoteStorageManager, SegmentKey};

/// Aborts that a log remembers, at 32 bytes each.
const REMEMBERED: u64 = 1 << 18;

/// The confirmed indexes of one log. Most logs never need it.
#[derive(Default)]
pub(super) struct Audited(OnceLock<Cache<SegmentKey, Arc<[AbortedTransaction]>>>);

/// An audit of `segment`, which knows the transactions that were open at its start if the log does.
pub(crate) async fn begin_audit(
    storage: &dyn RemoteStorageManager,
    snapshot: &Snapshot,
    segment: &Segment,
) -> Result<AbortAudit> {
    let base = segment.start_offset();
    let mut before = None;
    if snapshot.live(segment).contains(&base) && !snapshot.breaks().contains(&base) {
        before = stored_producers(storage, snapshot, base).await?;
    }
    Ok(AbortAudit::new(base, before))
}

/// Returns the aborts that `segment` has `indexed`, or fails as corrupt. The first time, it reads the whole segment.
pub(crate) async fn confirm_aborts(
    log: &RemoteLog,
    snapshot: &Snapshot,
    segment: &Segment,
    indexed: Vec<AbortedTransaction>,
) -> Result<Vec<AbortedTransaction>> {
    let weigh = |_: &SegmentKey, aborts: &Arc<[_]>| aborts.len() as u32 + 1;
    let new = || {
        Cache::builder()
            .max_capacity(REMEMBERED)
            .weigher(weigh)
            .build()
    };
    let storage = log.storage();
    let known = log.timeline.audited.0.get_or_init(new);
    if let Some(aborts) = known.get(&segment.key()) {
        return Ok(aborts.to_vec());
    }
    let mut audit = begin_audit(storage, snapshot, segment).await?;
    let mut scanner = Scanner::of_kafka(storage, segment).await?;
    while let Some(batch) = scanner.next_batch().await? {
        audit.append(&batch)?;
    }
    let aborts = audit.finish(indexed).map_err(|e| e.context(segment))?;
    known.insert(segment.key(), aborts.as_slice().into());
    Ok(aborts)
}
