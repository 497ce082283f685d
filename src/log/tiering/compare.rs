//! Compares a file's records with those that are tiered at the same offsets.

use std::ops::Range;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::branch::conflict;
use super::outline::Outline;
use crate::format::{Batch, Record};
use crate::log::RemoteLog;
use crate::log::folder::SegmentFile;
use crate::task::blocking;
use crate::{Error, Result};

/// Bytes of a file that are read at a time.
const PAGE: usize = 1 << 20;

/// How a file compares with the bucket's copy of its offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    /// They have the same records, as far as both go.
    Same,
    /// The file lacks some that the bucket has.
    Cleaned,
    /// The bucket lacks some that the file has.
    Uncleaned,
    /// The bucket has none of the file's records, nor any other.
    Absent,
    /// Each has some that the other lacks.
    Mixed,
}

impl Content {
    pub(super) fn file_lacks_some(self) -> bool {
        matches!(self, Self::Cleaned | Self::Mixed)
    }

    pub(super) fn bucket_lacks_some(self) -> bool {
        matches!(self, Self::Uncleaned | Self::Absent | Self::Mixed)
    }
}

/// What the comparison has found so far.
#[derive(Default)]
struct Seen {
    in_both: bool,
    only_in_file: bool,
    only_in_bucket: bool,
}

/// Reads `overlap` on both sides. Different records at the same offset are a conflict.
pub(super) async fn compare(
    log: &RemoteLog,
    file: &Outline,
    overlap: &[Range<i64>],
) -> Result<Content> {
    let differs = |offset| {
        let path = file.path.display();
        conflict(format_args!(
            "{path} has other records at offset {offset} than the bucket"
        ))
    };
    let mut seen = Seen::default();
    for offsets in overlap {
        let mut sides = [
            within(batches_of(file), offsets),
            within(log.batches(offsets.start), offsets),
        ];
        let (mut ours, mut theirs) = (sides[0].try_next().await?, sides[1].try_next().await?);
        loop {
            let end = |batch: &Option<Batch>| batch.as_ref().map_or(i64::MAX, Batch::next_offset);
            let (our_end, their_end) = (end(&ours), end(&theirs));
            match (&ours, &theirs) {
                (None, None) => break,
                (Some(a), Some(b)) if a.base_offset() < their_end && b.base_offset() < our_end => {
                    if !seen.pair(a, b)? {
                        return Err(differs(a.base_offset().max(b.base_offset())));
                    }
                }
                (Some(a), _) if our_end < their_end => seen.only_in_file |= a.record_count() > 0,
                (_, b) => seen.only_in_bucket |= b.as_ref().is_some_and(|b| b.record_count() > 0),
            }
            if our_end <= their_end {
                ours = sides[0].try_next().await?;
            }
            if their_end <= our_end {
                theirs = sides[1].try_next().await?;
            }
        }
    }
    match (seen.only_in_file, seen.only_in_bucket) {
        (true, true) if !seen.in_both => Err(differs(overlap.first().map_or(0, |o| o.start))),
        (true, true) => Ok(Content::Mixed),
        (false, true) => Ok(Content::Cleaned),
        (true, false) if seen.in_both => Ok(Content::Uncleaned),
        (true, false) => Ok(Content::Absent),
        (false, false) => Ok(Content::Same),
    }
}

impl Seen {
    /// Whether two batches that share an offset can be copies of one.
    fn pair(&mut self, ours: &Batch, theirs: &Batch) -> Result<bool> {
        if ours.bytes() == theirs.bytes() {
            self.in_both = true;
            return Ok(true);
        }
        // The cleaner keeps a batch's span and producer. A legacy message spans only the records
        // that remain.
        let kept = |batch: &Batch| {
            (
                batch.base_offset(),
                batch.last_offset(),
                batch.producer_id(),
            )
        };
        if kept(ours) != kept(theirs) && !ours.is_legacy() && !theirs.is_legacy() {
            return Ok(false);
        }
        let (ours, theirs) = (ours.records()?, theirs.records()?);
        let is_among = |some: &[Record], all: &[Record]| {
            let at = |record: &Record| all.binary_search_by_key(&record.offset, |r| r.offset);
            some.iter()
                .all(|record| at(record).is_ok_and(|at| all[at] == *record))
        };
        self.in_both |= !ours.is_empty() && !theirs.is_empty();
        self.only_in_file |= ours.len() > theirs.len();
        self.only_in_bucket |= ours.len() < theirs.len();
        Ok(is_among(&ours, &theirs) || is_among(&theirs, &ours))
    }
}

/// The batches that have any of `offsets`. Later batches are read only if necessary, and errors
/// about them are ignored.
fn within(
    batches: BoxStream<'static, Result<Batch>>,
    offsets: &Range<i64>,
) -> BoxStream<'static, Result<Batch>> {
    let Range { start, end } = *offsets;
    let next = move |(mut batches, reached): (BoxStream<'static, Result<Batch>>, i64)| async move {
        if reached >= end {
            return Ok(None);
        }
        loop {
            match batches.try_next().await {
                Ok(Some(batch)) if batch.next_offset() <= start => {}
                Ok(Some(batch)) if batch.base_offset() < end => {
                    let reached = batch.next_offset();
                    return Ok(Some((batch, (batches, reached))));
                }
                Err(error) if error.offsets().is_none_or(|about| about.start < end) => {
                    return Err(error);
                }
                _ => return Ok(None),
            }
        }
    };
    stream::try_unfold((batches, start), next).fuse().boxed()
}

fn batches_of(outline: &Outline) -> BoxStream<'static, Result<Batch>> {
    let (base, size, outline) = (
        outline.offsets.start,
        outline.size,
        Arc::new(outline.clone()),
    );
    let pages = stream::try_unfold(None, move |file: Option<SegmentFile>| {
        let outline = outline.clone();
        blocking(move || {
            let mut file = file.map_or_else(|| outline.open(0, base..i64::MAX), Ok)?;
            let (mut page, end) = (Vec::new(), size.min(file.position() + PAGE as u64));
            while file.position() < end
                && let Some(batch) = file.next_batch()?
            {
                page.push(Ok::<_, Error>(batch));
            }
            Ok((!page.is_empty()).then(|| (stream::iter(page), Some(file))))
        })
    });
    pages.try_flatten().boxed()
}
