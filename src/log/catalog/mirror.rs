//! Keeps a partition's [`State`] the same as its bucket.
//!
//! A listing is compared with the state page by page, the manifests that are new are read, and the
//! difference is applied in one step. So readers see the catalog before or after, and never between.
//!
//! With a summary, opening lists only the first page and the keys after the summary's last. What lies
//! between is listed when an answer first depends on it.

use std::ops::Range;
use std::time::Duration;

use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::state::{Key, State};
use crate::Result;
use crate::storage::{
    BULK_READS, Bounds, Bucket, Described, Keys, Name, SegmentState, SummaryPart, TopicIdPartition,
};

/// Keys in a page of S3's. Another store's size is learned from its first full page.
const PAGE: usize = 1000;

/// Pages that are listed at once. Each holds about 300 KB of XML.
const PAGES_AT_ONCE: usize = 16;

/// Parts of a summary that are read at once. A partition of 100,000 segments has about 20.
const PARTS_AT_ONCE: usize = 32;

/// Of the manifests that one listing brings, this many are also cached for reads. So a small
/// partition's are read once, and a large one's do not flush the cache.
const CACHED: usize = 256;

/// A whole listing is due after this long for each of its pages, which makes it a fifth of what a
/// follower's refreshes cost.
const RELIST_PER_PAGE: Duration = Duration::from_secs(10);
const RELIST_AT_LEAST: Duration = Duration::from_secs(60);

const ALL: Range<i64> = 0..i64::MAX;

/// How much of the bucket a refresh lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::log) enum Depth {
    /// The newest page, and everything if that shows a change elsewhere.
    Newest,
    /// The oldest page too.
    Ends,
    Whole,
}

/// What has been compared with a listing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Checked {
    Nothing,
    /// All that decides a read below this offset.
    Below(i64),
    All,
}

pub(super) struct Progress {
    pub(super) checked: Checked,
    /// When the last listing began.
    pub(super) polled: Instant,
    /// When the last whole one did.
    relisted: Instant,
    page_size: usize,
}

pub(super) struct Mirror {
    pub(super) partition: TopicIdPartition,
    /// `None` if the host fills the catalog.
    pub(super) bucket: Option<Bucket>,
    pub(super) state: Mutex<State>,
    pub(super) progress: Mutex<Progress>,
    /// Notified after each change of the state.
    pub(super) changes: Notify,
    opening: tokio::sync::Mutex<()>,
}

/// How a listing differs from the state.
#[derive(Default)]
struct Difference {
    starts: Vec<Range<i64>>,
    described: Vec<(Key, Described, Option<u64>)>,
    gone: Vec<Key>,
    incomplete: Vec<Key>,
    records: Vec<Bounds>,
    summaries: Vec<SummaryPart>,
}

/// What a listing showed of the keys that it did not cover.
#[derive(Default)]
struct Signs {
    /// Something has changed among them.
    relist: bool,
    /// A writer was at work during it: a listed manifest was gone, or a record is ahead of the segments.
    overtaken: bool,
}

/// A listing that is under way, from a version of the state.
struct Underway<'a>(&'a Mirror, Option<u64>);

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        if let Some(version) = self.1 {
            drop(self.0.state.lock().end_listing(version));
        }
    }
}

impl Mirror {
    pub(super) fn new(partition: TopicIdPartition, bucket: Option<Bucket>) -> Self {
        let progress = Progress {
            checked: bucket.as_ref().map_or(Checked::All, |_| Checked::Nothing),
            polled: Instant::now(),
            relisted: Instant::now(),
            page_size: PAGE,
        };
        Self {
            partition,
            bucket,
            state: Mutex::default(),
            progress: Mutex::new(progress),
            changes: Notify::new(),
            opening: tokio::sync::Mutex::default(),
        }
    }

    pub(super) fn checked(&self) -> Checked {
        self.progress.lock().checked
    }

    /// Changes the state, and wakes whoever waits for that.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let version = state.version();
        let outcome = change(&mut state);
        if state.version() != version {
            drop(state);
            self.changes.notify_waiters();
        }
        outcome
    }

    pub(super) async fn refresh(&self, depth: Depth) -> Result<()> {
        let Some(bucket) = &self.bucket else {
            return Ok(());
        };
        self.progress.lock().polled = Instant::now();
        let opened = {
            let _opening = self.opening.lock().await;
            match self.checked() {
                Checked::Nothing => Some(self.open(bucket).await?),
                _ => None,
            }
        };
        let start = self.state.lock().bounds().start;
        let mut signs = match opened {
            Some(signs) if depth != Depth::Whole || self.checked() == Checked::All => signs,
            _ => self.list(bucket, self.ranges(bucket, depth)).await?,
        };
        let raised = self.state.lock().bounds().start;
        let below = self.state.lock().finished(&(0..raised)).next().is_some();
        if signs.relist {
            signs = self.list(bucket, self.ranges(bucket, Depth::Whole)).await?;
        } else if raised > start && below && depth != Depth::Whole {
            self.list(bucket, std::iter::once(0..raised).collect())
                .await?;
        }
        if signs.overtaken {
            self.list(bucket, self.ranges(bucket, Depth::Newest))
                .await?;
        }
        Ok(())
    }

    /// The start offsets to list, in ranges that are each expected to fit a page.
    fn ranges(&self, bucket: &Bucket, depth: Depth) -> Vec<Range<i64>> {
        let (state, progress) = (self.state.lock(), self.progress.lock());
        // A segment has three keys. The rest of the page is for what is new, and for the records.
        let per_page = (progress.page_size / 4).max(1);
        let pages = u32::try_from(state.len() / per_page).unwrap_or(u32::MAX);
        let due = progress.relisted.elapsed() >= RELIST_AT_LEAST.max(RELIST_PER_PAGE * pages);
        let starts = || state.finished(&ALL).map(|segment| segment.start_offset());
        // A dead branch can reach far beyond the live one, which goes on from its own last segment.
        let head = state.index().head();
        let head = head.and_then(|(epoch, end)| state.index().find(epoch, end - 1));
        let newest = starts().nth_back(per_page).unwrap_or(0);
        let newest = head.map_or(newest, |head| newest.min(head.start_offset()));
        let oldest = starts().nth(per_page).unwrap_or(0);
        let mut borders = match depth {
            Depth::Newest if !due => vec![newest],
            Depth::Ends if !due && oldest < newest && bucket.lists_ranges() => {
                return vec![0..oldest, newest..i64::MAX];
            }
            _ if !bucket.lists_ranges() => vec![0],
            _ => [0]
                .into_iter()
                .chain(starts().step_by(per_page * 5 / 4).skip(1))
                .collect(),
        };
        borders.dedup();
        borders.push(i64::MAX);
        borders.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    async fn list(&self, bucket: &Bucket, ranges: Vec<Range<i64>>) -> Result<Signs> {
        let whole = ranges.first().is_some_and(|first| first.start == 0)
            && ranges.last().is_some_and(|last| last.end == i64::MAX)
            && ranges.windows(2).all(|pair| pair[0].end == pair[1].start);
        let (began, underway) = (Instant::now(), self.begin());
        // The range with the records goes last. A start is raised before anything is deleted, so
        // whatever deletion the others show, it then shows the reason.
        let (last, others): (Vec<_>, Vec<_>) = ranges.into_iter().partition(|r| r.end == i64::MAX);
        let pages = |ranges: Vec<Range<i64>>| {
            let listings = ranges.into_iter().map(|r| bucket.keys(&self.partition, r));
            let listings: Vec<_> = listings.map(|listing| listing.pages().boxed()).collect();
            stream::iter(listings).flatten_unordered(PAGES_AT_ONCE)
        };
        let pages = pages(others).chain(pages(last)).boxed();
        let difference = self.compare(bucket, pages, whole).await?;
        let mut signs = self.apply(underway, difference);
        if whole {
            let mut progress = self.progress.lock();
            (progress.checked, progress.relisted, signs.relist) = (Checked::All, began, false);
        }
        Ok(signs)
    }

    async fn open(&self, bucket: &Bucket) -> Result<Signs> {
        let (began, underway) = (Instant::now(), self.begin());
        let mut listing = bucket.keys(&self.partition, ALL);
        let first = listing.next().await?;
        let (listed, parts) = (first.starts.end, first.summaries.clone());
        let summarised = parts.iter().map(|part| part.last).max().unwrap_or(0);
        let (rest, skips) = match summarised > listed {
            true => (bucket.keys(&self.partition, summarised..i64::MAX), true),
            false => (listing, false),
        };
        let mut rest = rest.pages().fuse().boxed();
        let (unusable, second) = futures::join!(self.read_summary(bucket, &parts), rest.next());
        let pages = stream::iter([Ok(first)].into_iter().chain(second));
        let pages = pages.chain(rest).boxed();
        let difference = self.compare(bucket, pages, true).await?;
        let mut signs = self.apply(underway, difference);

        let mut state = self.state.lock();
        for part in &unusable {
            state.summaries.insert(*part, part.segments);
        }
        // A read in a segment goes on to its end, so all that starts before that must be known.
        let before = 0..listed;
        let straddling = state.finished(&before).find(|s| s.end_offset() >= listed);
        let decided = straddling.map_or(listed, |segment| segment.start_offset());
        let mut progress = self.progress.lock();
        progress.relisted = began;
        progress.checked = match skips {
            true => Checked::Below(decided),
            false => Checked::All,
        };
        signs.relist = skips && !unusable.is_empty();
        Ok(signs)
    }

    /// Enters what the summary says, for the listing to confirm. Returns the parts that failed.
    async fn read_summary(&self, bucket: &Bucket, parts: &[SummaryPart]) -> Vec<SummaryPart> {
        let read = |part| async move { (part, bucket.summary(&self.partition, part).await) };
        let mut reads = stream::iter(parts.to_vec())
            .map(read)
            .buffer_unordered(PARTS_AT_ONCE);
        let mut unusable = Vec::new();
        while let Some((part, segments)) = reads.next().await {
            match segments {
                Ok(segments) => self.change(|state| {
                    segments.into_iter().for_each(|segment| state.seed(segment));
                }),
                Err(error) => {
                    tracing::debug!(partition = %self.partition, %error, "a summary is unusable");
                    unusable.push(part);
                }
            }
        }
        unusable
    }

    fn begin(&self) -> Underway<'_> {
        Underway(self, Some(self.state.lock().begin_listing()))
    }

    /// Reads the manifests that `pages` have and the state lacks, while the listing goes on. With
    /// `retry`, those that were unreadable are read again.
    async fn compare(
        &self,
        bucket: &Bucket,
        mut pages: BoxStream<'_, Result<Keys>>,
        retry: bool,
    ) -> Result<Difference> {
        let (unknown, queue) = mpsc::unbounded();
        let list = async move {
            let mut difference = Difference::default();
            while let Some(page) = pages.try_next().await? {
                for segment in self.compare_page(page, retry, &mut difference) {
                    // The receiver lives as long as this does.
                    let _ = unknown.unbounded_send(segment);
                }
            }
            Ok(difference)
        };
        let describe = |(number, (key, size)): (usize, (Key, Option<u64>))| async move {
            let name = Name {
                partition: self.partition.clone(),
                start_offset: key.0,
                id: key.id(),
            };
            let described = bucket.describe_in_bulk(&name, number < CACHED).await?;
            Ok::<_, crate::Error>((key, described, size))
        };
        let described = queue.enumerate().map(describe).buffer_unordered(BULK_READS);
        let (mut difference, described) = futures::try_join!(list, described.try_collect())?;
        difference.described = described;
        Ok(difference)
    }

    /// Returns the segments whose manifests must be read, with the sizes that are listed.
    fn compare_page(
        &self,
        page: Keys,
        retry: bool,
        difference: &mut Difference,
    ) -> Vec<(Key, Option<u64>)> {
        if let Some(size) = page.page_size {
            let mut progress = self.progress.lock();
            // A store may cut a page short, but seldom by much.
            progress.page_size = size.max(progress.page_size / 16);
        }
        let state = self.state.lock();
        let listed = page.segments.iter();
        let mut listed: Vec<_> = listed
            .map(|s| (Key::new(s.start_offset, s.id), s.size))
            .collect();
        listed.sort_unstable();
        let known = state.finished(&page.starts).map(Key::of);
        let unreadable = state.unreadable().range(Key::within(&page.starts));
        let known = known.chain(unreadable.map(|(key, _)| *key));
        let is_listed = |key: &Key| listed.binary_search_by_key(key, |entry| entry.0).is_ok();
        difference.gone.extend(known.filter(|key| !is_listed(key)));
        listed.retain(|(key, size)| match state.get(*key) {
            // A manifest proves that a copy has finished, whatever became of the one who began it.
            Some(segment) if segment.state() != SegmentState::CopyStarted => {
                if size.is_none() {
                    difference.incomplete.push(*key);
                }
                // Only its manifest can say whether it is stored with this other size.
                size.is_some_and(|size| size != segment.stored_size())
            }
            _ => retry || !state.unreadable().contains_key(key),
        });
        difference.starts.push(page.starts);
        difference.records.extend(page.records);
        difference.summaries.extend(page.summaries);
        listed
    }

    fn apply(&self, mut underway: Underway<'_>, mut difference: Difference) -> Signs {
        let version = underway.1.take().unwrap_or_default();
        difference.described.sort_unstable_by_key(|entry| entry.0);
        self.change(|state| {
            let changed = state.end_listing(version);
            let (recorded, mut signs) = (state.bounds().head(), Signs::default());
            for starts in &difference.starts {
                state
                    .incomplete
                    .extract_if(Key::within(starts), |_| true)
                    .count();
            }
            if difference.starts.iter().any(|r| r.end == i64::MAX) {
                state.set_records(difference.records, version);
            }
            if difference.starts.iter().any(|r| r.start == 0) {
                let lacking = |part| (part, state.summaries.get(&part).copied().unwrap_or(0));
                state.summaries = difference.summaries.into_iter().map(lacking).collect();
            }
            for (key, described, size) in difference.described {
                match described {
                    _ if changed(key) => {}
                    Described::Segment(segment) => {
                        let is_new = state
                            .get(key)
                            .is_none_or(|old| old.state() == SegmentState::CopyStarted);
                        signs.relist |=
                            is_new && state.index().head().is_some_and(|(_, end)| end != key.0);
                        if size != Some(segment.stored_size()) {
                            difference.incomplete.push(key);
                        }
                        if is_new
                            || state
                                .get(key)
                                .is_some_and(|old| old.state() == SegmentState::CopyFinished)
                        {
                            state.put(segment);
                        }
                    }
                    Described::Unreadable(error) => state.put_unreadable(key, error),
                    Described::Gone => signs.overtaken = true,
                }
            }
            for key in difference.gone.into_iter().filter(|key| !changed(*key)) {
                signs.relist |= key.0 >= state.bounds().start;
                state.remove(key);
            }
            let incomplete = difference.incomplete.into_iter();
            state
                .incomplete
                .extend(incomplete.filter(|key| !changed(*key)));
            let head = state.bounds().head();
            let ahead = head > recorded && Some(head) > state.index().head();
            signs.relist |= ahead;
            signs.overtaken |= ahead && state.len() > 0;
            signs
        })
    }
}
