//! The part of a tracker that a sink may use. Tracking and seeking stay with the replicator.

use std::sync::Arc;

use super::{AckTracker, BatchKey};

/// Acknowledges what a sink was sent, from any thread and by the rules of an [`AckTracker`]. It is
/// cheap to clone, and is valid for every batch of its run.
#[derive(Debug, Clone)]
pub struct Acknowledger(Arc<AckTracker>);

impl Acknowledger {
    pub(crate) fn new(tracker: Arc<AckTracker>) -> Self {
        Self(tracker)
    }

    /// Acknowledges a whole batch, and says whether this completed it.
    pub fn ack_batch(&self, key: &BatchKey) -> bool {
        self.0.ack_batch(key)
    }

    /// Acknowledges the record at `offset`, and says whether this completed its batch.
    pub fn ack_record(&self, key: &BatchKey, offset: i64) -> bool {
        self.0.ack_record(key, offset)
    }

    /// Acknowledges records of any batches as if one by one, and counts the batches completed.
    pub fn ack_records<'a>(&self, records: impl IntoIterator<Item = (&'a BatchKey, i64)>) -> usize {
        self.0.ack_records(records)
    }

    /// Acknowledges `offset`, which is in the batch `key`, and everything before it. Counts the
    /// batches completed.
    pub fn ack_through(&self, key: &BatchKey, offset: i64) -> usize {
        self.0.ack_through(key, offset)
    }
}
