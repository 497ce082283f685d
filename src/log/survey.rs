//! What one listing shows to be wrong with a partition, with no segment read.

use std::sync::Arc;

use super::{LogView, RemoteLog};
use crate::storage::{Bucket, Inventory, RemoteLogSegmentMetadata, TopicIdPartition};
use crate::{Error, ErrorKind, Result};

/// A partition at one listing.
pub(super) struct Survey {
    pub(super) inventory: Inventory,
    pub(super) view: Option<LogView>,
    /// What is wrong with the log, whatever its segments hold.
    pub(super) problems: Vec<Error>,
}

impl Survey {
    pub(super) async fn of(bucket: &Bucket, partition: &TopicIdPartition) -> Result<Self> {
        let inventory = bucket.inventory(partition).await?;
        let log = RemoteLog::of_inventory(Arc::new(bucket.clone()), partition, &inventory);
        let mut problems = inventory.unreadable.clone();
        problems.extend(inventory.record_problem.clone());
        let view = match log.view().await {
            Ok(view) => Some(view),
            Err(error) if is_problem(&error) => {
                problems.extend(inventory.record_problem.is_none().then_some(error));
                None
            }
            Err(error) => return Err(error),
        };
        if let Some(view) = &view {
            let holes = log.timeline.holes(view).await?.into_iter();
            problems.extend(holes.filter(|error| error.kind() == ErrorKind::Missing));
        }
        Ok(Self {
            inventory,
            view,
            problems,
        })
    }

    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        let texts = |survey: &Self| Vec::from_iter(survey.problems.iter().map(Error::to_string));
        texts(self) == texts(other)
    }

    /// Its segments, less those below the start, which are as good as deleted.
    pub(super) fn segments(&self) -> impl Iterator<Item = &RemoteLogSegmentMetadata> {
        let start = self.inventory.bounds.start;
        let segments = self.inventory.segments.iter();
        segments.filter(move |segment| segment.end_offset() >= start)
    }
}

/// Whether an error is about the data, and not about the store.
pub(super) fn is_problem(error: &Error) -> bool {
    error.is_bad_data() || matches!(error.kind(), ErrorKind::Missing | ErrorKind::NotFound)
}
