//! Reads all that a bucket holds of a partition, and says what is wrong with it.

use std::sync::Arc;

use super::bookmarks::Bookmark;
use super::remote::timeline::live_stretches;
use super::scanner::Scanner;
use super::source::hole;
use super::splitter::Split;
use super::{Extent, MemoryCatalog, RemoteLog, SegmentCatalog};
use crate::format::{EpochHistory, ProducerState, parse_transaction_index};
use crate::storage::{
    IndexType, Inventory, RemoteLogSegmentMetadata, RemoteStorageManager, Successors,
    TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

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
}

/// Fails only if the store does. `progress` is given the bytes dealt with and the bytes in all.
pub(crate) async fn verify(
    storage: Arc<dyn RemoteStorageManager>,
    partition: &TopicIdPartition,
    inventory: Inventory,
    mut progress: impl FnMut(u64, u64) + Send,
) -> Result<Verification> {
    let segments = Arc::new(inventory.segments);
    let mut found = Verification {
        segments: segments.len(),
        problems: inventory.unreadable,
        orphans: inventory.orphans,
        ..Verification::default()
    };
    let catalog = Arc::new(MemoryCatalog::new());
    for segment in segments.iter() {
        catalog.add(segment.clone()).await?;
    }
    let view = RemoteLog::new(storage.clone(), catalog, partition.clone())
        .view()
        .await;
    if let Some(view) = found.note(view)? {
        let live = live_stretches(&Extent::of(segments.iter()), &view.history);
        let holes = live
            .windows(2)
            .map(|pair| hole(pair[0].end..pair[1].start).context(partition));
        found.problems.extend(holes);
    }
    let (mut done, total) = (0, segments.iter().map(RemoteLogSegmentMetadata::size).sum());
    for segment in segments.iter() {
        let (indexes, data) = futures::join!(
            check_indexes(&*storage, segment),
            found.read(&*storage, segment, segments.clone(), |bytes| progress(
                done + bytes,
                total
            )),
        );
        if found.note(data)?.is_some() {
            found.note(indexes)?;
        }
        done += segment.size();
    }
    Ok(found)
}

impl Verification {
    /// Keeps an error that is about the data, and passes on one that is about the store.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        use ErrorKind::{Corrupt, LimitExceeded, Missing, NotFound, Unsupported};
        match outcome {
            Err(error)
                if matches!(
                    error.kind(),
                    Corrupt | Missing | NotFound | Unsupported | LimitExceeded
                ) =>
            {
                self.problems.push(error);
                Ok(None)
            }
            other => other.map(Some),
        }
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
        let start = Bookmark {
            offset: segment.start_offset(),
            position: 0,
        };
        let mut scanner = Scanner::new(
            segment.clone(),
            start,
            bytes.map_err(|e| e.context(segment))?,
        );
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
