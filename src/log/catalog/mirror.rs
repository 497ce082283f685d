//! Keeps a partition's [`Contents`] the same as its bucket, and decides how much to list for that.
//!
//! One listing runs at a time, and its difference is applied in one step. What this process did
//! meanwhile is then applied again, since the listing may have missed it.
//!
//! With a summary, opening lists only the first page and the keys after the summary's last. What lies
//! between is listed when an answer first depends on it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::listing::{Difference, RelistHints, recorded_start};
use crate::Result;
use crate::log::snapshot::Contents;
use crate::storage::{
    Bucket, KeyListing, Mark, RemoteLogSegmentMetadata as Segment, SummaryPart, TopicIdPartition,
};

/// Keys in a page of S3's. Another store's size is learned from its full pages.
const PAGE: usize = 1000;

/// Pages that are listed at once. Each holds about 300 KB of XML.
const PAGES_AT_ONCE: usize = 16;

/// Parts of a summary that are read at once. A partition of 100,000 segments has about 20.
const PARTS_AT_ONCE: usize = 32;

/// A whole listing is due after this long for each of its pages, which makes it a fifth of what a
/// follower's refreshes cost.
const RELIST_PER_PAGE: Duration = Duration::from_secs(10);
const RELIST_AT_LEAST: Duration = Duration::from_secs(60);

const ALL: Range<i64> = 0..i64::MAX;

/// How much of the bucket a refresh lists: always the newest page, and everything if that shows a change
/// elsewhere.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Depth {
    from: i64,
    oldest_page: bool,
}

impl Depth {
    pub(crate) const NEWEST: Self = Self::from(i64::MAX);
    pub(crate) const WHOLE: Self = Self::from(0);
    pub(crate) const ENDS: Self = Self {
        oldest_page: true,
        ..Self::NEWEST
    };

    /// From the segment that has this offset on.
    pub(crate) const fn from(offset: i64) -> Self {
        Self {
            from: offset,
            oldest_page: false,
        }
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self {
            from: self.from.min(other.from),
            oldest_page: self.oldest_page || other.oldest_page,
        }
    }
}

/// What has been compared with a listing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Checked {
    Nothing,
    /// All that decides a read below this offset.
    Below(i64),
    All,
}

type Edit = Box<dyn Fn(&mut Contents) + Send>;

pub(super) struct MirrorState {
    pub(super) contents: Arc<Contents>,
    pub(super) checked: Checked,
    /// This process's edits since the listing that is under way began.
    edits: Option<Vec<Edit>>,
    /// When the last whole listing began.
    relisted: Instant,
    page_size: usize,
}

pub(super) struct Mirror {
    pub(super) bucket: Bucket,
    pub(super) state: Mutex<MirrorState>,
    /// When the last refresh began.
    pub(super) polled: Mutex<Instant>,
    pub(super) changes: Notify,
}

impl Mirror {
    pub(super) fn new(bucket: Bucket, partition: TopicIdPartition) -> Self {
        let state = MirrorState {
            contents: Arc::new(Contents::new(partition)),
            checked: Checked::Nothing,
            edits: None,
            relisted: Instant::now(),
            page_size: PAGE,
        };
        Self {
            bucket,
            state: Mutex::new(state),
            polled: Mutex::new(Instant::now()),
            changes: Notify::new(),
        }
    }

    pub(super) fn contents(&self) -> Arc<Contents> {
        self.state.lock().contents.clone()
    }

    pub(super) fn checked(&self) -> Checked {
        self.state.lock().checked
    }

    /// Applies what this process has done in the bucket. It must be harmless to apply twice.
    pub(super) fn edit(&self, edit: impl Fn(&mut Contents) + Send + 'static) {
        self.change(|contents, edits| {
            edit(contents);
            if let Some(edits) = edits {
                edits.push(Box::new(edit));
            }
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Contents, &mut Option<Vec<Edit>>) -> T) -> T {
        let outcome = {
            let state = &mut *self.state.lock();
            let version = state.contents.version;
            let contents = Arc::make_mut(&mut state.contents);
            let outcome = change(contents, &mut state.edits);
            contents.version = version + 1;
            outcome
        };
        self.changes.notify_waiters();
        outcome
    }

    /// The caller makes sure that no other is running.
    pub(super) async fn refresh(&self, depth: Depth) -> Result<()> {
        *self.polled.lock() = Instant::now();
        let start = recorded_start(&self.contents());
        let mut hints = match self.checked() {
            Checked::Nothing => self.open(depth).await?,
            _ => self.list(self.ranges(depth)).await?,
        };
        let (raised, has_expired) = {
            let contents = self.contents();
            let raised = recorded_start(&contents);
            (raised, contents.starting(start..raised).next().is_some())
        };
        if hints.relist {
            hints = self.list(self.ranges(Depth::WHOLE)).await?;
        } else if has_expired && depth.from > 0 {
            self.list(Vec::from_iter(Some(0..raised))).await?;
        }
        if hints.overtaken {
            self.list(self.ranges(Depth::NEWEST)).await?;
        }
        if self.moves_to_derived_id() {
            self.open(depth).await?;
        }
        Ok(())
    }

    /// Lists everything and reads every manifest, whatever a summary says.
    pub(super) async fn read_all(&self) -> Result<()> {
        let mut hints = self.list(vec![ALL]).await?;
        if self.moves_to_derived_id() {
            hints = self.list(vec![ALL]).await?;
        }
        if hints.overtaken {
            self.list(self.ranges(Depth::WHOLE)).await?;
        }
        Ok(())
    }

    /// If the log goes on under the id that is derived from its name, it starts afresh there.
    fn moves_to_derived_id(&self) -> bool {
        let has_moved = self.contents().marks.contains(&Mark::Derived);
        if has_moved {
            let derived = self.contents().partition.with_derived_id();
            self.state.lock().checked = Checked::Nothing;
            self.change(|contents, _| *contents = Contents::new(derived));
        }
        has_moved
    }

    /// The start offsets to list, in ranges that are each expected to fit a page.
    fn ranges(&self, depth: Depth) -> Vec<Range<i64>> {
        let state = self.state.lock();
        // A segment has three keys. The rest of the page is for what is new, and for the records.
        let contents = &state.contents;
        let per_page = (state.page_size / 4).max(1);
        let pages = u32::try_from(contents.len() / per_page).unwrap_or(u32::MAX);
        let is_due = state.relisted.elapsed() >= RELIST_AT_LEAST.max(RELIST_PER_PAGE * pages);
        let starts = |range| contents.starting(range).map(|s| s.start_offset());
        // A dead branch can reach far beyond the live one, which goes on from its own last segment.
        let head = contents.head().map_or(0, |(_, head)| head.start_offset());
        let newest = starts(ALL).nth_back(per_page).unwrap_or(0).min(head);
        let asked = starts(0..depth.from.saturating_add(1)).next_back();
        let oldest = starts(ALL).nth(per_page).unwrap_or(0);
        let from = match newest.min(asked.unwrap_or(0)) {
            from if is_due || depth.from == 0 || (depth.oldest_page && oldest >= from) => 0,
            from => from,
        };
        if !self.bucket.client().lists_ranges() {
            return Vec::from_iter(Some(if depth.oldest_page { 0 } else { from }..i64::MAX));
        }
        let mut borders = vec![from];
        if from < newest {
            borders.extend(starts(from..i64::MAX).step_by(per_page * 5 / 4).skip(1));
        }
        borders.dedup();
        borders.push(i64::MAX);
        let mut ranges = Vec::from_iter((depth.oldest_page && from > 0).then_some(0..oldest));
        ranges.extend(borders.windows(2).map(|pair| pair[0]..pair[1]));
        ranges
    }

    async fn list(&self, ranges: Vec<Range<i64>>) -> Result<RelistHints> {
        let is_whole = ranges.iter().map(|r| r.end - r.start).sum::<i64>() == i64::MAX;
        let began = Instant::now();
        let known = self.begin();
        // The range with the records goes last. A start is raised before anything is deleted, so
        // whatever deletion the others show, it then shows the reason.
        let (last, others): (Vec<_>, Vec<_>) = ranges.into_iter().partition(|r| r.end == i64::MAX);
        let pages = |ranges: Vec<Range<i64>>| {
            let pages = |range| {
                KeyListing::new(&self.bucket, &known.partition, range)
                    .pages()
                    .boxed()
            };
            let listings = Vec::from_iter(ranges.into_iter().map(pages));
            stream::iter(listings).flatten_unordered(PAGES_AT_ONCE)
        };
        let pages = pages(others).chain(pages(last)).boxed();
        let difference = Difference::find(&self.bucket, &known, pages, is_whole).await?;
        drop(known);
        let mut hints = self.apply(difference, None).await?;
        if is_whole {
            let mut state = self.state.lock();
            (state.checked, state.relisted, hints.relist) = (Checked::All, began, false);
        }
        Ok(hints)
    }

    async fn open(&self, depth: Depth) -> Result<RelistHints> {
        let began = Instant::now();
        let partition = self.begin().partition.clone();
        let mut listing = KeyListing::new(&self.bucket, &partition, ALL);
        let first = listing.next().await?;
        let listed = first.starts.end;
        let parts = first.summaries.clone();
        let summarised = parts.iter().map(|part| part.last).max().unwrap_or(0);
        let skips = summarised > listed;
        if skips {
            listing = KeyListing::new(&self.bucket, &partition, summarised..i64::MAX);
        }
        let mut rest = listing.pages().fuse().boxed();
        let (seeded, second) = futures::join!(self.read_summary(partition, parts), rest.next());
        let pages = stream::iter([Ok(first)].into_iter().chain(second));
        let pages = pages.chain(rest).boxed();
        let difference = Difference::find(&self.bucket, &seeded, pages, true).await?;
        let is_partial = !seeded.summaries.is_empty();
        let mut hints = self.apply(difference, Some(seeded)).await?;

        let mut state = self.state.lock();
        // A read in a segment goes on to its end, so all that starts before that must be known.
        let straddles = |segment: &&Segment| segment.end_offset() >= listed;
        let straddling = state.contents.starting(0..listed).find(straddles);
        let decided = straddling.map_or(listed, Segment::start_offset);
        state.relisted = began;
        state.checked = if skips {
            Checked::Below(decided)
        } else {
            Checked::All
        };
        hints.relist = skips && (is_partial || depth.from < summarised);
        Ok(hints)
    }

    /// What the summary says, for a listing to confirm. A part that is unusable lacks all its segments.
    async fn read_summary(&self, partition: TopicIdPartition, parts: Vec<SummaryPart>) -> Contents {
        let mut contents = Contents::new(partition.clone());
        let partition = &partition;
        let read =
            |part: SummaryPart| async move { (part, part.read(&self.bucket, partition).await) };
        let mut reads = stream::iter(parts)
            .map(read)
            .buffer_unordered(PARTS_AT_ONCE);
        while let Some((part, segments)) = reads.next().await {
            match segments {
                Ok(segments) => segments.into_iter().for_each(|s| contents.insert(s)),
                Err(error) => {
                    tracing::debug!(%partition, %error, "a summary is unusable");
                    contents.summaries.insert(part, part.segments);
                }
            }
        }
        contents
    }

    fn begin(&self) -> Arc<Contents> {
        let mut state = self.state.lock();
        state.edits = Some(Vec::new());
        state.contents.clone()
    }

    /// A listing takes time, so it can miss one compacted copy and show another that was stored later. Together with an old
    /// copy, that would bring deleted or aborted records back. So it is listed again until that shows no new one.
    ///
    /// A whole listing is safe from copies that put records back, which are stored newest first. All others are stored oldest
    /// first, so after that only what precedes a new copy need be listed, and a busy writer cannot keep it going.
    async fn apply(
        &self,
        mut difference: Difference,
        mut seeded: Option<Contents>,
    ) -> Result<RelistHints> {
        let mut hints = RelistHints::default();
        let sizes = Vec::from_iter(difference.pages.iter().filter_map(|page| page.page_size));
        // A store may cut one page short, but seldom two.
        if let [_, _, ..] = sizes[..] {
            self.state.lock().page_size = sizes.into_iter().fold(0, usize::max);
        }
        let mut again = difference.last_compacted.map(|_| ALL);
        while let Some(starts) = again.filter(|starts| !starts.is_empty()) {
            let known = seeded.get_or_insert_with(|| Contents::clone(&self.contents()));
            difference.apply(known, &mut hints);
            let pages = KeyListing::new(&self.bucket, &known.partition, starts.clone()).pages();
            difference = Difference::find(&self.bucket, known, pages.boxed(), false).await?;
            again = difference
                .last_compacted
                .map(|start| if starts == ALL { 0..start } else { ALL });
        }
        self.change(|contents, edits| {
            if let Some(seeded) = seeded {
                *contents = seeded;
            }
            difference.apply(contents, &mut hints);
            for edit in edits.take().unwrap_or_default() {
                edit(contents);
            }
        });
        Ok(hints)
    }
}
