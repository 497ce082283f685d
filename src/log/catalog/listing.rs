//! Compares a listing with the contents that are known, and reads what is new.

use futures::channel::mpsc;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use crate::log::snapshot::{Contents, Damage, Key, Part, PartitionRecord};
use crate::storage::{
    BULK_READS, Bounds, Bucket, Described, KeyListing, Keys, ListedSegment,
    RemoteLogSegmentMetadata as Segment,
};
use crate::{Error, ErrorKind, Result};

/// Of the manifests that one listing brings, this many are also cached for reads. So a small
/// partition's are read once, and a large one's do not flush the cache.
const CACHED: usize = 256;

/// How a listing differs from the contents.
#[derive(Default)]
pub(super) struct Difference {
    /// The pages, without their segments.
    pub(super) pages: Vec<Keys>,
    described: Vec<(ListedSegment, Described)>,
    gone: Vec<Key>,
    /// Of the segments that were known: the damage that is found now, where there is or was any.
    damage: Vec<(Key, Option<Damage>)>,
    records: Vec<PartitionRecord>,
    /// The start offset of the last compacted segment that it adds.
    pub(super) last_compacted: Option<i64>,
}

/// What a listing showed of the keys that it did not cover.
#[derive(Default)]
pub(super) struct RelistHints {
    /// Something has changed among them.
    pub(super) relist: bool,
    /// A writer was at work during it: a listed object was gone, or a record is ahead of the segments.
    pub(super) overtaken: bool,
}

impl Difference {
    /// Reads the manifests that `pages` have and `known` lacks, while the listing goes on. With `retry`,
    /// those that were unreadable are read again.
    pub(super) async fn find(
        bucket: &Bucket,
        known: &Contents,
        mut pages: BoxStream<'_, Result<Keys>>,
        retry: bool,
    ) -> Result<Self> {
        let (unknown, queue) = mpsc::unbounded();
        let list = async move {
            let mut difference = Self::default();
            let mut has_news = false;
            while let Some(page) = pages.try_next().await? {
                for segment in difference.compare(known, page, retry) {
                    has_news = true;
                    // The receiver lives as long as this does.
                    let _ = unknown.unbounded_send(segment);
                }
            }
            drop(unknown);
            // A writer that fills a hole may have refined the history.
            let again = retry && has_news;
            difference.read_records(bucket, known, again).await?;
            Ok(difference)
        };
        let describe = |(number, mut listed): (usize, ListedSegment)| async move {
            let name = key_of(&listed).name(&known.partition);
            // A listing that an upload overtakes can show the manifest, and miss what was stored before it.
            if listed.data.and(listed.indexes).is_none() {
                let starts = name.start_offset..name.start_offset.saturating_add(1);
                let pages = KeyListing::new(bucket, &known.partition, starts).pages();
                let pages: Vec<_> = pages.try_collect().await?;
                let mut again = pages.into_iter().flat_map(|page| page.segments);
                listed = again.find(|again| again.id == name.id).unwrap_or(listed);
            }
            let described = bucket.describe_in_bulk(&name, number < CACHED).await?;
            Ok::<_, Error>((listed, described))
        };
        let described = queue.enumerate().map(describe).buffer_unordered(BULK_READS);
        let (mut difference, described) = futures::try_join!(list, described.try_collect())?;
        difference.described = described;
        let compacted = difference
            .described
            .iter()
            .filter_map(|(_, found)| match found {
                Described::Segment(segment) if segment.is_compacted() => Some(Key::of(segment)),
                _ => None,
            });
        let new = compacted.filter(|key| known.get(*key).is_none());
        difference.last_compacted = new.map(|key| key.start).max();
        Ok(difference)
    }

    /// Returns the segments whose manifests must be read.
    fn compare(&mut self, known: &Contents, mut page: Keys, retry: bool) -> Vec<ListedSegment> {
        let mut listed = std::mem::take(&mut page.segments);
        listed.sort_unstable_by_key(key_of);
        let damaged = known.damage().range(Key::within(page.starts.clone()));
        let keys = known.starting(page.starts.clone()).map(Key::of);
        let keys = keys.chain(damaged.map(|(key, _)| *key));
        self.gone
            .extend(keys.filter(|key| listed.binary_search_by_key(key, key_of).is_err()));
        listed.retain(|listed| {
            let key = key_of(listed);
            let was_damaged = known.damage().contains_key(&key);
            let Some(segment) = known.get(key) else {
                return retry || !was_damaged;
            };
            let damage = damage_of(segment, listed);
            // Only its manifest can say whether it is stored with another size.
            let is_unclear = listed.data.is_some_and(|n| n != segment.stored_form().size);
            if !is_unclear && (was_damaged || damage.is_some()) {
                self.damage.push((key, damage));
            }
            is_unclear
        });
        self.pages.push(page);
        listed
    }

    fn record_keys(&self) -> impl Iterator<Item = Bounds> {
        self.pages.iter().flat_map(|page| &page.records).copied()
    }

    /// Reads the records that say something new, which is seldom more than one.
    async fn read_records(&mut self, bucket: &Bucket, known: &Contents, again: bool) -> Result<()> {
        let listed = Vec::from_iter(self.record_keys());
        for &bounds in &listed {
            let is_covered = listed.iter().any(|b| *b != bounds && b.covers(bounds));
            if !is_covered && (again || !known.covers(bounds)) {
                let history = match bounds.history(bucket, &known.partition).await {
                    Err(error) if !error.is_damage() => return Err(error),
                    history => history,
                };
                self.records.push(PartitionRecord { bounds, history });
            }
        }
        Ok(())
    }

    pub(super) fn apply(mut self, contents: &mut Contents, hints: &mut RelistHints) {
        let recorded = contents.newest_record().map(|record| record.bounds.head());
        self.apply_pages(contents);
        for record in self.records {
            hints.overtaken |= matches!(&record.history, Err(e) if e.kind() == ErrorKind::NotFound);
            contents.add_record(record);
        }
        self.described
            .sort_unstable_by_key(|(listed, _)| key_of(listed));
        for (listed, described) in self.described {
            let key = key_of(&listed);
            match described {
                Described::Segment(segment) => {
                    let follows = contents.head().is_none_or(|((_, end), _)| end == key.start);
                    hints.relist |= !follows && contents.get(key).is_none();
                    self.damage.push((key, damage_of(&segment, &listed)));
                    contents.insert(segment);
                }
                Described::Unreadable(error) => {
                    self.damage.push((key, Some(Part::Manifest.damaged(error))));
                }
                Described::Gone => hints.overtaken = true,
            }
        }
        for (key, damage) in self.damage {
            contents.set_damage(key, damage);
        }
        let start = recorded_start(contents);
        for key in self.gone {
            hints.relist |= key.start >= start;
            contents.remove(key);
        }
        let newest = contents.newest_record().map(|record| record.bounds.head());
        let is_ahead = newest > recorded && newest > contents.head().map(|(head, _)| head);
        hints.relist |= is_ahead;
        hints.overtaken |= is_ahead && contents.len() > 0;
    }

    /// Takes over all that the keys themselves say.
    fn apply_pages(&self, contents: &mut Contents) {
        let pages = || self.pages.iter();
        let was_listed = |start: i64| pages().any(|page| page.starts.contains(&start));
        if was_listed(i64::MAX - 1) {
            contents.record_keys = self.record_keys().collect();
            contents.marks = pages().flat_map(|page| page.marks.clone()).collect();
        }
        if was_listed(0) {
            let parts = pages().flat_map(|page| &page.summaries);
            let lacking = |part| (part, contents.summaries.get(&part).copied().unwrap_or(0));
            contents.summaries = parts.copied().map(lacking).collect();
            let foreign = pages().flat_map(|page| &page.foreign);
            contents.foreign = foreign.map(|o| (o.key.clone(), o.size)).collect();
        }
        let orphans = &mut contents.orphans;
        orphans.retain(|orphan| !was_listed(orphan.start_offset));
        orphans.extend(pages().flat_map(|page| page.orphans.clone()));
    }
}

/// The highest start in any record. Below it, segments are expected to vanish.
pub(super) fn recorded_start(contents: &Contents) -> i64 {
    let bounds = contents.records().iter().map(|record| record.bounds);
    bounds.fold(0, |start, b| start.max(b.start).max(b.deleted_below))
}

fn key_of(listed: &ListedSegment) -> Key {
    Key::new(listed.start_offset, listed.id)
}

/// The damage that a listing shows.
fn damage_of(segment: &Segment, listed: &ListedSegment) -> Option<Damage> {
    let gone = |name| format!("{segment}.{name} is gone");
    let expected = segment.stored_form().size;
    Some(match (listed.data, listed.indexes) {
        (None, _) => Part::Data.damaged(Error::new(ErrorKind::Missing, gone("log"))),
        (Some(size), _) if size != expected => {
            let message =
                format!("{segment}.log has {size} bytes, but its manifest says {expected}");
            Part::Data.damaged(Error::corrupt(message))
        }
        (_, None) => Part::Indexes.damaged(Error::corrupt(gone("indexes"))),
        (_, Some(size)) if size < segment.stored_form().index_bytes.into() => {
            let message = format!("{segment}.indexes is cut short, to {size} bytes");
            Part::Indexes.damaged(Error::corrupt(message))
        }
        _ => return None,
    })
}
