//! Compares a folder's epoch history with the bucket's. It has no I/O.
//!
//! An epoch has one leader, so two logs that share an epoch share all before it. They may still
//! disagree on where an epoch starts, or lack one, since a follower learns epochs from the batches
//! that compaction has left. That is not a fork, and the bucket's version is kept.

use std::ops::Range;

use super::inventory::Inventory;
use crate::format::EpochHistory;
use crate::log::LogView;
use crate::storage::Bounds;
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone)]
pub(super) struct Branch {
    /// The folder's history, with what the bucket knows of the time before it.
    pub(super) history: EpochHistory,
    /// If the bucket has a newer leader's log: the offset at which the folder diverges from it.
    pub(super) dead_from: Option<i64>,
}

impl Branch {
    pub(super) fn of(folder: &Inventory, bucket: &LogView) -> Result<Self> {
        let (ours, theirs) = (folder.history.entries(), bucket.history.entries());
        let shared = |entry: &&(i32, i64)| theirs.binary_search_by_key(&entry.0, |e| e.0).is_ok();
        let older =
            !ours.is_empty() && folder.history.latest_epoch() < bucket.history.latest_epoch();
        let Some(&(common, _)) = ours.iter().rfind(shared) else {
            // A newer folder that would make the whole tiered log dead is a different log, not a
            // fork.
            let replaces_all = bucket.start < bucket.high_watermark
                && ours.first().is_some_and(|first| first.1 <= bucket.start);
            let reaches_in = folder.outlines().any(|file| file.end > bucket.start);
            if (older && reaches_in) || (!older && replaces_all) {
                return Err(unrelated(folder, bucket));
            }
            return Ok(Self {
                history: bucket.history.extended(&folder.history),
                dead_from: older.then_some(bucket.start),
            });
        };
        let (before, their_own) = theirs.split_at(theirs.partition_point(|e| e.0 <= common));
        let our_own = &ours[ours.partition_point(|e| e.0 <= common)..];
        let (next, parts) = our_own.first().copied().unwrap_or((i32::MAX, i64::MAX));
        // An epoch that only the bucket has is no fork if compaction has taken all of it here.
        let mut kept = before.to_vec();
        for &(epoch, start) in their_own {
            let unknown = |error: Error| error.context("cannot tell where the log has forked");
            let possible = !older && epoch < next && start >= folder.start;
            if !possible || folder.has_batches(start..parts).map_err(unknown)? {
                break;
            }
            kept.push((epoch, start));
        }
        let kept = kept.iter().filter(|entry| entry.1 <= parts);
        let history = EpochHistory::new(kept.chain(our_own).copied())?;
        Ok(Self {
            history: folder.history.extended(&history),
            dead_from: their_own.first().filter(|_| older).map(|e| e.1.min(parts)),
        })
    }

    /// Takes the folder's start offsets for the shared epochs. It is used when untiered batches
    /// contradict the bucket's.
    pub(super) fn by_folder(self, folder: &Inventory, bucket: &LogView) -> Self {
        let history = bucket.history.extended(&folder.history);
        Self { history, ..self }
    }
}

fn unrelated(folder: &Inventory, bucket: &LogView) -> Error {
    let latest = |history: &EpochHistory| history.latest_epoch().unwrap_or(-1);
    let (ours, theirs) = (latest(&folder.history), latest(&bucket.history));
    conflict(format_args!(
        "the folder's leader epochs end at {ours} and the bucket's at {theirs}, and they share none"
    ))
}

/// The error for a folder that holds another log than the bucket.
pub(super) fn conflict(difference: impl std::fmt::Display) -> Error {
    let message = format!(
        "{difference}, so this is not the log that was tiered: the topic was made again, or the disk \
         went back in time; nothing was changed; tier it under another prefix, or delete the old log \
         from the bucket"
    );
    Error::new(ErrorKind::Conflict, message)
}

/// Builds the partition record for a log that is tiered under `history`.
pub(super) struct Recording<'a> {
    pub(super) bucket: &'a LogView,
    pub(super) history: &'a EpochHistory,
}

impl Recording<'_> {
    /// The tiered offsets that `history` puts on a dead branch.
    pub(super) fn dead(&self) -> Range<i64> {
        let (bucket, end) = (self.bucket, self.bucket.high_watermark);
        let fork = bucket.history.first_difference(self.history, 0..end);
        fork.map_or(end, |fork| fork.max(bucket.start))..end
    }

    /// The epoch that the record needs for readers to switch to `history`. It is `None` unless the
    /// bucket's history has dead offsets or ends in a dead epoch.
    pub(super) fn overruling_epoch(&self) -> Option<i32> {
        let latest = self.bucket.history.latest_epoch()?;
        let mut epochs = self.history.entries().iter().map(|entry| entry.0);
        let forked = !self.dead().is_empty() || !epochs.clone().any(|epoch| epoch == latest);
        epochs.find(|epoch| *epoch > latest).filter(|_| forked)
    }

    /// The bounds and the history to store, for a log that reaches at least as far as `bounds`.
    pub(super) fn record(&self, mut bounds: Bounds) -> (Bounds, EpochHistory) {
        bounds.next_offset = bounds.next_offset.max(self.dead().start).max(bounds.start);
        let least = self
            .overruling_epoch()
            .or(self.bucket.history.latest_epoch());
        // An empty log has only the epoch that its next record will have.
        let empty = bounds.next_offset == bounds.start;
        let reach = bounds.next_offset.saturating_add(i64::from(empty));
        let history = self.history.through(reach, least.unwrap_or(-1));
        bounds.epoch = history.latest_epoch().unwrap_or(-1);
        (bounds, history)
    }
}
