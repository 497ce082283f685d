//! Deletes what interrupted uploads and deletes left behind.

use std::time::Duration;

use super::survey::Survey;
use crate::storage::{Bucket, Orphan, TopicIdPartition};
use crate::{Error, Result};

/// Keys in one request to delete: S3's limit.
const DELETES_AT_ONCE: usize = 1000;

pub(crate) async fn delete_orphans(
    bucket: &Bucket,
    partition: &TopicIdPartition,
    age: Duration,
) -> Result<Vec<(String, u64)>> {
    let survey = Survey::of(bucket, partition).await?;
    if survey.view.is_none() {
        return Ok(Vec::new());
    }
    let holes = Vec::from_iter(survey.problems.iter().filter_map(Error::offsets));
    let starts = || survey.inventory.segments.iter().map(|s| s.start_offset());
    let is_harmless = |orphan: &Orphan| {
        // It may reach as far as the next segment.
        let next = starts().find(|start| *start > orphan.start_offset);
        let reach = orphan.start_offset..next.unwrap_or(i64::MAX);
        orphan.modified.elapsed().is_ok_and(|found| found >= age)
            && !holes
                .iter()
                .any(|hole| hole.start < reach.end && reach.start < hole.end)
    };
    let orphans = survey
        .inventory
        .own_orphans
        .iter()
        .filter(|o| is_harmless(o));
    let orphans = Vec::from_iter(orphans.map(|orphan| (orphan.key.clone(), orphan.size)));
    for some in orphans.chunks(DELETES_AT_ONCE) {
        bucket
            .delete_keys(some.iter().map(|(key, _)| key.clone()))
            .await?;
    }
    Ok(orphans)
}
