//! Lists a partition's keys and parses them, without reading any object.

use std::ops::Range;

use futures::{Stream, stream};

use super::layout::{self, INDEXES, LOG, MANIFEST};
use super::{Bounds, Bucket, Mark, SummaryPart};
use crate::Result;
use crate::format::Uuid;
use crate::storage::TopicIdPartition;
use crate::storage::client::{Listed, Listing};

/// A segment whose manifest is listed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ListedSegment {
    pub(crate) start_offset: i64,
    pub(crate) id: Uuid,
    /// The size of its `.log`, if that is listed too.
    pub(crate) data: Option<u64>,
    /// Likewise for its `.indexes`.
    pub(crate) indexes: Option<u64>,
}

/// An object of a segment that has no manifest.
#[derive(Debug, Clone)]
pub(crate) struct Orphan {
    pub(crate) start_offset: i64,
    pub(crate) id: Uuid,
    pub(crate) object: Listed,
}

impl Orphan {
    pub(crate) fn is_data(&self) -> bool {
        self.object.key.ends_with(LOG)
    }
}

/// One page of a partition's keys.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// Every segment that starts in this range is in the page.
    pub(crate) starts: Range<i64>,
    pub(crate) segments: Vec<ListedSegment>,
    /// These sort last, so they are on the last pages.
    pub(crate) records: Vec<Bounds>,
    /// As do these.
    pub(crate) marks: Vec<Mark>,
    /// These sort first, so they are on the first pages.
    pub(crate) summaries: Vec<SummaryPart>,
    pub(crate) orphans: Vec<Orphan>,
    /// Objects that are no part of the layout.
    pub(crate) foreign: Vec<Listed>,
    /// The number of keys that the store sent, unless this is its last page.
    pub(crate) page_size: Option<usize>,
}

/// A listing of a partition's keys.
#[derive(Debug)]
pub(crate) struct KeyListing {
    listing: Listing,
    folder: String,
    /// The start offsets not listed yet.
    starts: Range<i64>,
    /// The keys of the previous page's last start offset, held back because the next page may have
    /// more.
    held: Vec<Listed>,
}

impl KeyListing {
    /// Lists the segments that start in `starts`. A range from 0 includes the summary, and a range
    /// up to `i64::MAX` includes the partition records.
    pub(crate) fn new(bucket: &Bucket, partition: &TopicIdPartition, starts: Range<i64>) -> Self {
        let folder = layout::folder(partition);
        let after = (starts.start > 0).then(|| layout::offset_key(partition, starts.start));
        Self {
            listing: bucket.client().list(&folder, after.as_deref()),
            folder,
            starts,
            held: Vec::new(),
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.starts.is_empty()
    }

    /// The pages that are left.
    pub(crate) fn pages(self) -> impl Stream<Item = Result<Keys>> + Send + 'static {
        stream::try_unfold(self, |mut listing| async {
            if listing.is_done() {
                Ok(None)
            } else {
                Ok(Some((listing.next().await?, listing)))
            }
        })
    }

    pub(crate) async fn next(&mut self) -> Result<Keys> {
        let page = self.listing.next().await?;
        let more = !self.listing.is_done();
        let mut keys = Keys {
            page_size: more.then_some(page.len()),
            ..Keys::default()
        };
        let mut objects = Vec::new();
        for object in std::mem::take(&mut self.held).into_iter().chain(page) {
            if let Some(name) = layout::parse_file(&object.key[self.folder.len() + 1..]) {
                objects.push((name, object));
            } else if let Some(bounds) = Bounds::parse(&object.key) {
                keys.records.push(bounds);
            } else if let Some(mark) = Mark::parse(&object.key) {
                keys.marks.push(mark);
            } else if let Some(part) = SummaryPart::parse(&object.key) {
                keys.summaries.push(part);
            } else {
                keys.foreign.push(object);
            }
        }
        // A page that runs past its range may show a record without the segments that it counts.
        if self.starts.end < i64::MAX {
            keys.records.clear();
        }
        let last = objects.last().map(|((start, ..), _)| *start);
        let end = if more {
            last.unwrap_or(self.starts.start).min(self.starts.end)
        } else {
            self.starts.end
        };
        let rest = objects.split_off(objects.partition_point(|((start, ..), _)| *start < end));
        self.held = rest.into_iter().map(|(_, object)| object).collect();
        keys.starts = std::mem::replace(&mut self.starts.start, end)..end;

        for own in objects.chunk_by(|(a, _), (b, _)| (a.0, a.1) == (b.0, b.1)) {
            let size_of = |suffix| Some(own.iter().find(|(name, _)| name.2 == suffix)?.1.size);
            let (start_offset, id, _) = own[0].0;
            match size_of(MANIFEST) {
                Some(_) => keys.segments.push(ListedSegment {
                    start_offset,
                    id,
                    data: size_of(LOG),
                    indexes: size_of(INDEXES),
                }),
                None => keys.orphans.extend(own.iter().map(|(_, object)| Orphan {
                    start_offset,
                    id,
                    object: object.clone(),
                })),
            }
        }
        Ok(keys)
    }
}
