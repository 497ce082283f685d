//! Reads all that a bucket holds of a partition, and says what is wrong with it.

use std::collections::HashSet;
use std::sync::Arc;

use super::bookmarks::Bookmark;
use super::opaque;
use super::scanner::Scanner;
use super::splitter::Split;
use super::survey::{Survey, is_problem};
use crate::format::{EpochHistory, ProducerState, parse_transaction_index};
use crate::storage::{
    Bucket, IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, Successors, TopicIdPartition,
};
use crate::{Error, Result};

/// A hole counts once two listings in a row show it, or the last of this many does.
const LISTINGS: usize = 4;

/// Segments that the prefetcher is told of at a time. It searches them for each that it reads.
const AHEAD: usize = 256;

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
    /// As [`Inventory::orphans`](crate::storage::Inventory::orphans). They do no harm to reads.
    pub orphans: Vec<(String, u64)>,
    /// Segments that someone else deleted or replaced before they could be read.
    pub deleted_meanwhile: usize,
    /// The log's offsets, unless its history is damaged.
    pub offsets: Option<std::ops::Range<i64>>,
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
