//! Compares a writer's records with those that are tiered at the same offsets.
//!
//! A segment's id is a digest of its batches, so equal records need neither a download nor a key, whatever
//! the files' borders. Only where the digests differ, or cover different offsets, is the segment read. If it
//! cannot be, its notes say whether compaction can explain the difference.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use rangemap::RangeSet;

use super::Inventory;
use super::branch::{Branch, conflict};
use super::outline::{Outline, Outliner};
use super::scan::changed;
use crate::format::{Batch, Format, Record, Uuid};
use crate::log::RemoteLog;
use crate::log::scanner::check_format;
use crate::log::snapshot::{Key, Snapshot, Span, covers, live_end, overlap};
use crate::log::verify::Verification;
use crate::storage::RemoteLogSegmentMetadata as Segment;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Bytes of a file that are read at a time.
const PAGE: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Findings {
    /// Whether any record is in both.
    pub(super) share_records: bool,
    /// Where the bucket has records that the writer's cleaner has removed.
    pub(super) only_tiered: RangeSet<i64>,
    /// Where the writer has records that the bucket's copy lacks.
    pub(super) only_local: RangeSet<i64>,
    /// Damage that no listing shows.
    pub(super) damage: Vec<(Key, Error)>,
}

/// How some offsets of one segment compare.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Likeness {
    in_both: bool,
    only_local: bool,
    only_tiered: bool,
}

/// The last round's results: by segment, offsets, and the content of the files.
pub(super) type Compared = HashMap<(Uuid, Range<i64>, Vec<(u64, u64)>), Likeness>;

/// Different records at one offset are a [`Conflict`](ErrorKind::Conflict). With `repair`, every segment
/// that the writer could restore is read and checked.
pub(super) async fn compare(
    log: &RemoteLog,
    local: &Inventory,
    branch: &Branch,
    repair: bool,
    cache: &mut Compared,
) -> Result<Findings> {
    let snapshot = &branch.snapshot;
    let files = Vec::from_iter(local.outlines());
    let log = log.under(snapshot.history());
    let earlier = std::mem::take(cache);
    let shared = snapshot.offsets().start..branch.dead_from.unwrap_or(i64::MAX);
    let covered = local.covered();
    let mut findings = Findings::default();
    if let Some((file, (_, head))) = files.first().zip(snapshot.contents.head())
        && file.opaque_index.is_none()
        && !head.is_opaque()
    {
        check_format(file.format, head).map_err(conflict)?;
    }
    // What is left of a damaged segment still shows whether this is the same log.
    for segment in snapshot.contents.damaged().cloned() {
        let offsets = snapshot.live(&segment);
        if covers(&covered, &segment.offsets()) && offsets.end <= shared.end {
            let pair = Pair::new(Span { segment, offsets }, snapshot, &files);
            pair.by_digest().await?.transpose()?;
        }
    }
    let spans = covered
        .iter()
        .map(|own| snapshot.spans(overlap(own, &shared)));
    for span in Vec::from_iter(spans.flatten()) {
        let pair = Pair::new(span, snapshot, &files);
        let Span { segment, offsets } = &pair.span;
        // Only this leader wrote its epoch, so other borders there mean that its disk went back in time.
        let is_own = local.history.latest_start().unwrap_or(0) < offsets.end;
        let has_other_borders = pair.files.iter().any(|f| f.offsets != segment.offsets());
        if pair.is_opaque() && is_own && has_other_borders {
            return Err(conflict(format_args!("{segment} has other borders")));
        }
        let content = pair.files.iter().map(Outline::content).collect();
        let key = (segment.id(), offsets.clone(), content);
        let (likeness, mut error) = match earlier.get(&key) {
            Some(likeness) => (*likeness, None),
            None => pair.compare(&log).await?,
        };
        if repair && error.is_none() {
            error = check(&log, snapshot, segment).await?;
            // An earlier release took a file that was missing from its folder for compaction.
            if error.is_none() && likeness.only_local && may_hide_compaction(segment) {
                let message = format!("{segment} lacks records that the folder has");
                let is_cut = !outline_of(&log, &pair.span).await?.has_gaps;
                error = is_cut.then(|| Error::new(ErrorKind::Missing, message));
            }
        }
        if let Some(error) = error {
            findings.damage.push((Key::of(segment), error));
            continue;
        }
        cache.insert(key, likeness);
        findings.share_records |= likeness.in_both;
        let mark = |is_so: bool| is_so.then(|| offsets.clone());
        findings.only_local.extend(mark(likeness.only_local));
        findings.only_tiered.extend(mark(likeness.only_tiered));
    }
    // Before a gap is filled: only their records can tell whether later segments with no notes are compacted.
    let gaps = &snapshot.without_damaged(&findings.damage).gaps() & &covered;
    let later = gaps.first().map_or(shared.end, |gap| gap.start)..shared.end;
    let mut unseen = Vec::from_iter(covered.gaps(&later).flat_map(|gap| snapshot.spans(gap)));
    unseen.retain(|span| may_hide_compaction(&span.segment));
    for span in unseen {
        match outline_of(&log, &span).await {
            Ok(tiered) if !tiered.is_sparse() => {}
            Err(error) if error.is_damage() => {}
            Err(error) if !error.is_missing_key() => return Err(error),
            _ => findings.only_local.insert(span.offsets),
        }
    }
    // Two cleaners may leave no record in common, but so does a topic that was made again.
    let is_disjoint = !findings.share_records && !findings.only_tiered.is_empty();
    match findings.only_local.first() {
        Some(first) if is_disjoint && local.may_be_other_than(snapshot.partition()) => {
            Err(other_records(first.start))
        }
        _ => Ok(findings),
    }
}

fn may_hide_compaction(segment: &Segment) -> bool {
    segment.is_kafka() && segment.notes().is_none()
}

async fn outline_of(log: &RemoteLog, span: &Span) -> Result<Outline> {
    let offsets = span.offsets.clone();
    outline(log.format, log.batches_within(offsets.clone()), offsets).await
}

async fn outline(
    format: Format,
    mut batches: BoxStream<'_, Result<Batch>>,
    offsets: Range<i64>,
) -> Result<Outline> {
    let mut outliner = Outliner::new("".as_ref(), offsets).after_header(format, 0);
    while let Some(batch) = batches.try_next().await? {
        outliner.append(&batch);
    }
    Ok(outliner.finish())
}

fn other_records(offset: i64) -> Error {
    conflict(format!("the bucket has other records at offset {offset}"))
}

async fn check(log: &RemoteLog, snapshot: &Snapshot, segment: &Segment) -> Result<Option<Error>> {
    log.storage().forget(segment);
    let mut found = Verification::default();
    let next = Arc::new(log.clone());
    match found
        .check((log.storage(), log.format), snapshot, segment, next, |_| {})
        .await
    {
        Err(error) if !error.is_damage() => Err(error),
        checked => Ok(checked.err().filter(Error::is_loss)),
    }
}

/// Offsets of a tiered segment, and the files that have them.
struct Pair {
    span: Span,
    files: Arc<[Outline]>,
    has_dead_tail: bool,
}

impl Pair {
    fn new(span: Span, snapshot: &Snapshot, files: &[&Outline]) -> Self {
        let own = span.segment.offsets();
        let from = files.partition_point(|file| file.offsets.end <= own.start);
        let files = files[from..]
            .iter()
            .take_while(|file| file.offsets.start < own.end);
        Self {
            files: files.map(|file| (*file).clone()).collect(),
            has_dead_tail: live_end(&span.segment, snapshot.history(), own.start) < own.end,
            span,
        }
    }

    /// Whether only digests can be compared.
    fn is_opaque(&self) -> bool {
        self.files.iter().any(|file| file.opaque_index.is_some())
    }

    /// Also returns the damage that it met.
    async fn compare(&self, log: &RemoteLog) -> Result<(Likeness, Option<Error>)> {
        let assumed = match self.by_digest().await? {
            None => return Ok((Likeness::assumed(false, false), None)),
            Some(assumed) if self.is_opaque() => return Ok((assumed?, None)),
            Some(assumed) => assumed,
        };
        match self.by_reading(log).await {
            Ok(likeness) => Ok((likeness, None)),
            // Retention has taken it meanwhile.
            Err(error) if error.kind() == ErrorKind::BelowStart => Ok((Likeness::default(), None)),
            Err(error) if error.is_damage() || error.is_missing_key() => {
                Ok((assumed?, Some(error).filter(Error::is_loss)))
            }
            Err(error) => Err(error),
        }
    }

    /// What the digests and the notes say, with nothing downloaded. `None` if they are the same. Otherwise it is the
    /// likeness that is safe to assume, or the conflict if nothing explains the difference.
    async fn by_digest(&self) -> Result<Option<Result<Likeness>>> {
        let segment = &self.span.segment;
        let files = self.files.clone();
        let offsets = segment.offsets();
        let epochs = segment.leader_epochs().clone();
        let differs = conflict(format_args!("{segment} has other records at its offsets"));
        let is_opaque = self.is_opaque();
        let is_kafka = segment.is_kafka();
        if files.iter().any(|file| file.is_kafka() != is_kafka) {
            return Err(differs);
        }
        let covered = RangeSet::from_iter(files.iter().map(|file| file.offsets.clone()));
        let is_twin = files[0].offsets == offsets;
        if self.has_dead_tail || !covers(&covered, &offsets) || (is_opaque && !is_twin) {
            let only_tiered = files.iter().any(Outline::is_sparse);
            return Ok(Some(Ok(Likeness::assumed(
                segment.is_compacted(),
                only_tiered,
            ))));
        }
        let mut whole = files[0].clone();
        if !is_twin {
            whole = outline(
                whole.format,
                local_batches(&files, offsets.clone()),
                offsets,
            )
            .await?;
        }
        if segment.id().is_copy_of(whole.id(&epochs)) {
            return Ok(None);
        }
        // The id of an opaque segment covers the header too.
        if segment.is_opaque() && is_twin && !is_opaque && whole.size == segment.size() {
            let Outline {
                path,
                memory,
                offsets,
                ..
            } = whole.clone();
            let (plain, _) =
                blocking(move || Outline::of_opaque(&path, memory, offsets, |_| {})).await?;
            if segment.id().is_copy_of(plain.id(&epochs)) {
                return Ok(None);
            }
        }
        let notes = segment.notes();
        if notes.is_none() && files.len() == 1 && files[0].size == segment.size() && is_kafka {
            let old = blocking(move || files[0].id_by_last_batch(&epochs)).await;
            if old.is_ok_and(|id| id == segment.id()) {
                return Ok(None);
            }
        }
        let only_local = notes.map_or(segment.size() < whole.size, |notes| notes.compacted);
        let is_explained = is_kafka && (notes.is_none() || only_local || whole.is_sparse());
        let assumed = Likeness::assumed(only_local, whole.is_sparse());
        Ok(Some(is_explained.then_some(assumed).ok_or(differs)))
    }

    async fn by_reading(&self, log: &RemoteLog) -> Result<Likeness> {
        let offsets = &self.span.offsets;
        let mut sides = [
            local_batches(&self.files, offsets.clone()),
            log.batches_within(offsets.clone()),
        ];
        let mut ours = sides[0].try_next().await?;
        let mut theirs = sides[1].try_next().await?;
        let mut seen = Likeness::default();
        loop {
            let end = |batch: &Option<Batch>| batch.as_ref().map_or(i64::MAX, Batch::next_offset);
            let our_end = end(&ours);
            let their_end = end(&theirs);
            match (&ours, &theirs) {
                (None, None) => return Ok(seen),
                (Some(a), Some(b)) if a.base_offset() < their_end && b.base_offset() < our_end => {
                    if !seen.pair(a, b)? {
                        return Err(other_records(a.base_offset().max(b.base_offset())));
                    }
                }
                (Some(a), _) if our_end < their_end => seen.only_local |= a.record_count() > 0,
                (_, Some(b)) if !b.is_kafka() => return Err(other_records(b.base_offset())),
                (_, b) => seen.only_tiered |= b.as_ref().is_some_and(|b| b.record_count() > 0),
            }
            if our_end <= their_end {
                ours = sides[0].try_next().await?;
            }
            if their_end <= our_end {
                theirs = sides[1].try_next().await?;
            }
        }
    }
}

impl Likeness {
    fn assumed(only_local: bool, only_tiered: bool) -> Self {
        Self {
            in_both: true,
            only_local,
            only_tiered,
        }
    }

    /// Whether two batches that share an offset can be copies of one.
    fn pair(&mut self, ours: &Batch, theirs: &Batch) -> Result<bool> {
        if ours.bytes() == theirs.bytes() {
            self.in_both = true;
            return Ok(true);
        }
        // The cleaner keeps a batch's span and producer. A legacy message spans only the records
        // that remain.
        let kept = |b: &Batch| (b.base_offset(), b.last_offset(), b.producer_id());
        let is_other = kept(ours) != kept(theirs) && !ours.is_legacy() && !theirs.is_legacy();
        if is_other || !ours.is_kafka() {
            return Ok(false);
        }
        let ours = ours.records()?;
        let theirs = theirs.records()?;
        let is_among = |some: &[Record], all: &[Record]| {
            let at = |record: &Record| all.binary_search_by_key(&record.offset, |r| r.offset);
            some.iter()
                .all(|record| at(record).is_ok_and(|at| all[at] == *record))
        };
        self.in_both |= !ours.is_empty() && !theirs.is_empty();
        self.only_local |= ours.len() > theirs.len();
        self.only_tiered |= ours.len() < theirs.len();
        Ok(is_among(&ours, &theirs) || is_among(&theirs, &ours))
    }
}

/// The files were read whole before, so a failure now means that one has changed.
fn local_batches(files: &Arc<[Outline]>, offsets: Range<i64>) -> BoxStream<'static, Result<Batch>> {
    let files = Vec::from(&files[..]).into_iter();
    let batches = files.flat_map(move |file| {
        let batches = file.batches(offsets.clone());
        batches.map(move |batch| batch.map_err(|_| changed(&file)))
    });
    let pages = stream::try_unfold(batches, |mut batches| {
        blocking(move || {
            let mut page = Vec::new();
            let mut bytes = 0;
            while bytes < PAGE
                && let Some(batch) = batches.next().transpose()?
            {
                bytes += batch.size();
                page.push(Ok::<_, Error>(batch));
            }
            Ok((!page.is_empty()).then(|| (stream::iter(page), batches)))
        })
    });
    pages.try_flatten().fuse().boxed()
}
