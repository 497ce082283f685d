//! Reads all that a bucket holds of a partition, and says what is wrong with it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::bookmarks::Bookmark;
use super::opaque;
use super::scanner::Scanner;
use super::splitter::Split;
use super::{LogView, RemoteLog};
use crate::format::{EpochHistory, ProducerState, parse_transaction_index};
use crate::storage::{
    Bucket, IndexType, Inventory, Orphan, RemoteLogSegmentMetadata, RemoteStorageManager,
    Successors, TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// A hole counts once two listings in a row show it, or the last of this many does.
const LISTINGS: usize = 4;

/// Segments that the prefetcher is told of at a time. It searches them for each that it reads.
const AHEAD: usize = 256;

/// Keys in one request to delete: S3's limit.
const DELETES_AT_ONCE: usize = 1000;

/// What reading a whole partition found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Segments that were read, those of dead branches too.
    pub segments: usize,
    /// Good batches in them.
    pub batches: u64,
    /// Records in those batches, transaction markers included.
    pub records: u64,
    /// Bytes in those batches.
    pub bytes: u64,
    /// Damaged manifests and indexes, holes, lost objects, and the first damaged batch of each segment.
    pub problems: Vec<Error>,
    /// As [`Inventory::orphans`]. They do no harm to reads.
    pub orphans: Vec<(String, u64)>,
    /// Segments that someone else deleted or replaced before they could be read.
    pub deleted_meanwhile: usize,
    /// The log's offsets, unless its history is damaged.
    pub offsets: Option<std::ops::Range<i64>>,
}

/// A partition at one listing.
struct Survey {
    inventory: Inventory,
    view: Option<LogView>,
    /// What is wrong with the log, whatever its segments hold.
    problems: Vec<Error>,
}

impl Survey {
    async fn of(bucket: &Bucket, partition: &TopicIdPartition) -> Result<Self> {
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

    fn agrees_with(&self, other: &Self) -> bool {
        let texts = |survey: &Self| Vec::from_iter(survey.problems.iter().map(Error::to_string));
        texts(self) == texts(other)
    }

    /// Its segments, less those below the start, which are as good as deleted.
    fn segments(&self) -> impl Iterator<Item = &RemoteLogSegmentMetadata> {
        let start = self.inventory.bounds.start;
        let segments = self.inventory.segments.iter();
        segments.filter(move |segment| segment.end_offset() >= start)
    }
}

/// Whether an error is about the data, and not about the store.
pub(super) fn is_problem(error: &Error) -> bool {
    error.is_bad_data() || matches!(error.kind(), ErrorKind::Missing | ErrorKind::NotFound)
}

/// Fails only if the store does. `progress` is given the bytes dealt with and the bytes in all.
pub(crate) async fn verify(
    bucket: &Bucket,
    storage: Arc<dyn RemoteStorageManager>,
    partition: &TopicIdPartition,
    mut progress: impl FnMut(u64, u64) + Send,
) -> Result<Verification> {
    let mut survey = Survey::of(bucket, partition).await?;
    let segments: Arc<Vec<_>> = Arc::new(survey.segments().cloned().collect());
    let (mut found, mut failed) = (Verification::default(), Vec::new());
    let (mut done, total) = (0, segments.iter().map(RemoteLogSegmentMetadata::size).sum());
    for (index, segment) in segments.iter().enumerate() {
        let ahead = Vec::from_iter(segments[index..].iter().take(AHEAD).cloned());
        let progress = |bytes| progress(done + bytes, total);
        match found
            .check(&*storage, segment, Arc::new(ahead), progress)
            .await
        {
            Err(error) if is_problem(&error) => failed.push((segment, error)),
            outcome => outcome?,
        }
        done += segment.size();
    }

    // A listing is no snapshot, and reading takes long. What is really wrong is still wrong now.
    for _ in 1..LISTINGS {
        if failed.is_empty() && survey.problems.is_empty() {
            break;
        }
        let before = std::mem::replace(&mut survey, Survey::of(bucket, partition).await?);
        if survey.agrees_with(&before) {
            break;
        }
    }
    let kept: HashSet<_> = survey.segments().map(|segment| segment.key()).collect();
    found.deleted_meanwhile = failed
        .extract_if(.., |(s, _)| !kept.contains(&s.key()))
        .count();
    found.segments = segments.len() - found.deleted_meanwhile;
    found.offsets = survey.view.map(|view| view.start..view.high_watermark);
    found.problems = survey.problems;
    found
        .problems
        .extend(failed.into_iter().map(|(_, error)| error));
    found.orphans = survey.inventory.orphans;
    Ok(found)
}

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

impl Verification {
    /// Reads a segment and its indexes, and counts what is good of it.
    pub(super) async fn check(
        &mut self,
        storage: &dyn RemoteStorageManager,
        segment: &RemoteLogSegmentMetadata,
        successors: Arc<dyn Successors>,
        progress: impl FnMut(u64),
    ) -> Result<()> {
        let data = self.read(storage, segment, successors, progress);
        let (indexes, data) = futures::join!(check_indexes(storage, segment), data);
        data.and(indexes)
    }

    async fn read(
        &mut self,
        storage: &dyn RemoteStorageManager,
        segment: &RemoteLogSegmentMetadata,
        successors: Arc<dyn Successors>,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        let bytes = storage
            .fetch_with_successors(segment, None, successors, 0, None)
            .await;
        let bytes = bytes.map_err(|error| error.context(segment))?;
        if segment.is_opaque() {
            opaque::check(segment, bytes, progress).await?;
            self.bytes += segment.size();
            return Ok(());
        }
        let start = Bookmark {
            offset: segment.start_offset(),
            position: 0,
        };
        let mut scanner = Scanner::new(segment.clone(), start, bytes);
        while let Split::Batch(batch) = scanner.next(u64::MAX).await? {
            self.records += batch
                .records()
                .map_err(|error| error.context(segment))?
                .len() as u64;
            self.batches += 1;
            self.bytes += batch.size() as u64;
            progress(scanner.bookmark().position);
        }
        Ok(())
    }
}

/// Checks the indexes that a result can depend on. The others are only hints.
async fn check_indexes(
    storage: &dyn RemoteStorageManager,
    segment: &RemoteLogSegmentMetadata,
) -> Result<()> {
    let check = |index, parse: fn(&[u8]) -> Result<()>| async move {
        if index == IndexType::Transaction && segment.is_transaction_index_empty() {
            return Ok(());
        }
        let bytes = storage.fetch_index(segment, index).await?;
        let parsed = if bytes.is_empty() {
            Ok(())
        } else {
            parse(&bytes)
        };
        parsed.map_err(|error| error.context(format_args!("{segment}: {index}")))
    };
    futures::try_join!(
        check(IndexType::LeaderEpoch, |bytes| EpochHistory::parse(bytes)
            .map(drop)),
        check(IndexType::ProducerSnapshot, |bytes| ProducerState::parse(
            bytes
        )
        .map(drop)),
        check(IndexType::Transaction, |bytes| parse_transaction_index(
            bytes
        )
        .map(drop)),
    )
    .map(drop)
}
