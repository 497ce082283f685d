//! A broker's partition folder as a log, read while the broker writes it.
//!
//! Nothing in a folder changes atomically with anything else. So each read works from one snapshot
//! of the folder and checks what it finds against it. If a file has vanished or a batch contradicts
//! the history, the read is retried on a new snapshot.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::PartitionFolder;
use super::directory::CheckpointRow;
use super::files::FileListing;
use crate::format::{Batch, EpochHistory, Format, Position};
use crate::log::bookmarks::{Bookmark, Bookmarks};
use crate::log::source::check_epoch;
use crate::log::tiering::Outline;
use crate::log::{LogSource, LogView, Page, SegmentFile};
use crate::storage::TopicIdPartition;
use crate::task::{TaskLock, blocking};
use crate::{Error, ErrorKind, Result};

/// A snapshot lists the folder and reads three files, so it is reused for this long.
const MAX_AGE: Duration = Duration::from_millis(20);

/// An error that persists over this many snapshots is not a race with the broker.
const ATTEMPTS: usize = 3;

/// A Kafka partition folder as a [`LogSource`]. It only reads, and a broker may be writing.
///
/// Its high watermark is the one in the broker's `replication-offset-checkpoint`, which is a few
/// seconds old. A folder that was copied out of its broker's log directory is read to its last whole batch.
pub struct LocalLog {
    files: Arc<Files>,
    latest: TaskLock<Option<(Instant, Arc<FolderSnapshot>)>>,
}

struct Files {
    folder: PartitionFolder,
    /// By base offset. Each is at the last batch that a read returned, and is only a hint, since a
    /// file can be replaced under its name.
    bookmarks: Bookmarks<i64>,
}

/// The folder at one moment.
struct FolderSnapshot {
    listing: FileListing,
    /// The offset after the last whole batch.
    end: i64,
    view: LogView,
}

impl FolderSnapshot {
    /// Whether it has already read the epochs that lie before the start of `checkpoint`.
    fn has_earlier_epochs(&self, listing: &FileListing, checkpoint: &EpochHistory) -> bool {
        let first = listing.bases.first().copied();
        let start = checkpoint.start();
        first < start && first == self.listing.bases.first().copied() && start <= Some(self.end)
    }
}

impl LocalLog {
    /// Opens the partition folder at `path`.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let files = Files {
            folder: PartitionFolder::open(path).await?,
            bookmarks: Bookmarks::default(),
        };
        Ok(Self {
            files: Arc::new(files),
            latest: TaskLock::default(),
        })
    }

    /// Runs `work` on a recent snapshot, and again on a new one if it fails.
    async fn with_snapshot<T, F>(&self, work: impl Fn(Arc<FolderSnapshot>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = 0;
        loop {
            let outcome = async { work(self.snapshot(attempts > 0).await?).await }.await;
            attempts += 1;
            if outcome.is_ok() || attempts == ATTEMPTS {
                return outcome;
            }
            if attempts > 1 {
                tokio::time::sleep(MAX_AGE).await;
            }
        }
    }

    async fn snapshot(&self, refresh: bool) -> Result<Arc<FolderSnapshot>> {
        let recent = move |latest: &Option<(Instant, Arc<FolderSnapshot>)>| {
            let (at, snapshot) = latest.as_ref()?;
            (!refresh && at.elapsed() < MAX_AGE).then(|| snapshot.clone())
        };
        if let Some(snapshot) = self.latest.peek(recent) {
            return Ok(snapshot);
        }
        let files = self.files.clone();
        let take = self.latest.with(move |mut latest| async move {
            if let Some(snapshot) = recent(&latest) {
                return Ok(snapshot);
            }
            let previous = latest.as_ref().map(|(_, snapshot)| snapshot.clone());
            let snapshot = Arc::new(blocking(move || files.snapshot(previous.as_deref())).await?);
            *latest = Some((Instant::now(), snapshot.clone()));
            Ok(snapshot)
        });
        take.await
    }
}

impl Files {
    fn snapshot(&self, previous: Option<&FolderSnapshot>) -> Result<FolderSnapshot> {
        let folder = &self.folder;
        let checkpointed = folder.high_watermark()?;
        let listing = FileListing::read(folder.path())?;
        listing.check_start(folder.path())?;
        let end = self.end(&listing, previous.map(|snapshot| snapshot.end))?;
        // After the batches, because Kafka notes a new epoch before it appends to it.
        let history = match (folder.checkpoint()?, previous) {
            (Some(checkpoint), Some(snapshot))
                if snapshot.has_earlier_epochs(&listing, &checkpoint) =>
            {
                snapshot.view.history.extended(&checkpoint)
            }
            (Some(checkpoint), _) => folder.extend_history(&listing, &checkpoint)?,
            (None, Some(snapshot)) if snapshot.end == end => snapshot.view.history.clone(),
            (None, _) => folder.scan_history(&listing, i64::MAX)?,
        };
        folder.check_same_topic()?;
        let first = listing.bases.first().copied().unwrap_or(0);
        let moved_to = folder.checkpointed_start()?.min(end);
        let start = first.max(moved_to);
        let deleted_below = match previous.map(|snapshot| &snapshot.view) {
            Some(view) if view.start == start => view.deleted_below,
            _ if folder.was_deleted_on_request(&listing, moved_to)? => moved_to,
            _ => 0,
        };
        let high_watermark = match checkpointed {
            CheckpointRow::Offset(offset) => offset.clamp(start, end),
            CheckpointRow::Pending => start,
            CheckpointRow::NoFile | CheckpointRow::Absent => end,
        };
        let view = LogView::new(start..high_watermark, history).local_only();
        let view = view.with_deleted_below(deleted_below);
        Ok(FolderSnapshot { listing, end, view })
    }

    /// Finds the end of the active segment, reading on from where it was last seen.
    fn end(&self, listing: &FileListing, seen: Option<i64>) -> Result<i64> {
        let Some(active) = listing.bases.len().checked_sub(1) else {
            return Ok(0);
        };
        let mut file = self.seek(listing, active, seen.unwrap_or(i64::MAX))?;
        loop {
            let position = file.position();
            match file.next_active_batch()? {
                Some(batch) if file.position() == file.size() => {
                    self.mark(listing.bases[active], &batch, position);
                }
                Some(_) => {}
                None => return Ok(file.next_offset()),
            }
        }
    }

    fn read(&self, snapshot: &FolderSnapshot, offset: i64, max_bytes: usize) -> Result<Page> {
        let listing = &snapshot.listing;
        let view = &snapshot.view;
        view.check(Position::at(offset))
            .map_err(|error| error.context(self.folder.partition()))?;
        let mut page = Page::new(Vec::new(), offset);
        while page.batches.is_empty() && page.next_offset < view.high_watermark {
            let from = page.next_offset;
            match self.fill(&mut page, snapshot, listing.index_of(from), max_bytes) {
                // If there are batches to return, the next read reports the damage.
                Err(error) if page.batches.is_empty() => return Err(error),
                _ if page.next_offset == from => break,
                _ => {}
            }
        }
        Ok(page)
    }

    /// Adds to `page` from one segment.
    fn fill(
        &self,
        page: &mut Page,
        snapshot: &FolderSnapshot,
        index: usize,
        max_bytes: usize,
    ) -> Result<()> {
        let offsets = snapshot.listing.offsets(index);
        let view = &snapshot.view;
        let limit = view.high_watermark;
        let mut file = self.seek(&snapshot.listing, index, page.next_offset)?;
        let mut bytes = 0;
        let mut last = None;
        while page.next_offset < limit {
            let position = file.position();
            let Some(batch) = file.next_batch()? else {
                if offsets.end == i64::MAX {
                    let message = format!("{} is being truncated", self.folder.path().display());
                    return Err(Error::new(ErrorKind::NotReady, message));
                }
                let listing = &snapshot.listing;
                let gap = file.next_offset()..offsets.end;
                listing.check_gap(self.folder.path(), gap.clone())?;
                self.folder.check_cleaned(listing, gap, |offsets| {
                    let path = self.folder.log(offsets.start);
                    Outline::of_whole(Format::default(), &path, None, offsets)
                        .is_ok_and(|file| file.has_gaps)
                })?;
                // A truncation deletes the later segments before it cuts this one.
                let next = self.folder.log(offsets.end);
                std::fs::metadata(&next).map_err(|error| Error::io("read", &next, error))?;
                page.next_offset = offsets.end.min(limit);
                break;
            };
            if batch.last_offset() < page.next_offset {
                continue;
            }
            bytes += batch.size();
            if batch.next_offset() > limit || (bytes > max_bytes && !page.batches.is_empty()) {
                page.next_offset = page.next_offset.max(batch.base_offset().min(limit));
                break;
            }
            let checked = check_epoch(&batch, &view.history);
            checked.map_err(|error| error.context(self.folder.path().display()))?;
            (page.next_offset, last) = (batch.next_offset(), Some(position));
            page.batches.push(batch);
        }
        if let Some((batch, position)) = page.batches.last().zip(last) {
            self.mark(offsets.start, batch, position);
        }
        Ok(())
    }

    fn mark(&self, base: i64, batch: &Batch, position: u64) {
        let offset = batch.next_offset();
        self.bookmarks.add(base, Bookmark { offset, position });
    }

    fn seek(&self, listing: &FileListing, index: usize, offset: i64) -> Result<SegmentFile> {
        let bookmark = self.bookmarks.floor(&listing.bases[index], offset);
        self.folder.seek(listing.offsets(index), offset, bookmark)
    }
}

#[async_trait]
impl LogSource for LocalLog {
    fn partition(&self) -> &TopicIdPartition {
        self.files.folder.partition()
    }

    async fn view(&self) -> Result<LogView> {
        self.with_snapshot(|snapshot| async move { Ok(snapshot.view.clone()) })
            .await
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        self.with_snapshot(|snapshot| {
            let files = self.files.clone();
            blocking(move || {
                let page = files.read(&snapshot, offset, max_bytes)?;
                files.folder.check_same_topic().map(|()| page)
            })
        })
        .await
    }
}

impl fmt::Debug for LocalLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LocalLog({})", self.files.folder.path().display())
    }
}
