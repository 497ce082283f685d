//! Reads all that a bucket holds of a partition, and says what is wrong with it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::try_join_all;

use super::bookmarks::Bookmark;
use super::scanner::check_format;
use super::snapshot::{Contents, Key, Part, Snapshot, covers, offset_set, overlap};
use super::tiering::Outliner;
use super::{Guards, RemoteLog, Scanner, StoredCatalog, begin_audit};
use crate::format::{
    AbortAudit, AbortedTransaction, Batch, EpochHistory, Format, HintAudit, ProducerState,
    parse_transaction_index,
};
use crate::storage::{
    Bucket, IndexType, RemoteLogSegmentMetadata as Segment, RemoteStorageManager, Successors,
    TopicIdPartition, TopicKey,
};
use crate::{Error, ErrorKind, Result, time};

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
    /// The offsets that those problems make unreadable, to be repaired or [accepted](RemoteLog::accept_hole).
    pub holes: Vec<Range<i64>>,
    /// The offsets that cannot be read, and whose loss has been accepted. They are no problem.
    pub accepted: Vec<Range<i64>>,
    /// As [`Snapshot::orphans`]. They do no harm to reads.
    pub orphans: Vec<(String, u64)>,
    /// Segments that someone else deleted or replaced before they could be read.
    pub deleted_meanwhile: usize,
    /// The log's offsets, unless its history is damaged.
    pub offsets: Option<Range<i64>>,
}

/// Lists the partition and reads every manifest.
pub(crate) async fn read_snapshot(bucket: &Bucket, id: &TopicIdPartition) -> Result<Snapshot> {
    let storage = Arc::new(bucket.clone());
    let catalog = StoredCatalog::read_all(bucket, id);
    let log = RemoteLog::in_bucket(storage, catalog.await?, id.clone(), Guards::default());
    log.known_snapshot().await
}

/// Fails only if the store does. `progress` is given the bytes dealt with and the bytes in all.
pub(crate) async fn verify(
    bucket: &Bucket,
    storage: &dyn RemoteStorageManager,
    format: Format,
    partition: &TopicIdPartition,
    mut progress: impl FnMut(u64, u64) + Send,
) -> Result<Verification> {
    let mut found = Verification::default();
    let mut failed = Vec::new();
    let owners = bucket.owners().history(&TopicKey::of(partition)).await?;
    // Its objects are being deleted.
    if matches!(owners.last(), Some((_, Ok(owner))) if owner.is_gone(time::now())) {
        return Ok(found);
    }
    found
        .problems
        .extend(owners.into_iter().filter_map(|(_, owner)| owner.err()));
    let mut snapshot = read_snapshot(bucket, partition).await?;
    let damaged = damaged_bookkeeping(bucket, &snapshot.contents).await?;
    found
        .problems
        .extend(damaged.into_iter().map(|(_, error)| error));
    let mut segments = Vec::from_iter(snapshot.segments().cloned());
    segments.retain(|segment| is_kept(&snapshot, segment));
    let mut done = 0;
    let total = segments.iter().map(Segment::size).sum();
    for (index, segment) in segments.iter().enumerate() {
        let ahead = Arc::new(segments[index..segments.len().min(index + AHEAD)].to_vec());
        let progress = |bytes| progress(done + bytes, total);
        match found
            .check((storage, format), &snapshot, segment, ahead, progress)
            .await
        {
            Err(error) if error.is_damage() => failed.push((segment, error)),
            outcome => outcome?,
        }
        done += segment.size();
    }

    // A listing is no snapshot, and reading takes long. What is really wrong is still wrong now.
    let texts = |now: &Snapshot| Vec::from_iter(listed_problems(now).map(|e| e.to_string()));
    for _ in 1..LISTINGS {
        let before = texts(&snapshot);
        if failed.is_empty() && before.is_empty() {
            break;
        }
        snapshot = read_snapshot(bucket, partition).await?;
        if texts(&snapshot) == before {
            break;
        }
    }
    let gone = failed.extract_if(.., |(segment, _)| !is_kept(&snapshot, segment));
    found.deleted_meanwhile = gone.count();
    found.segments = segments.len() - found.deleted_meanwhile;
    found.problems.extend(listed_problems(&snapshot));
    found.orphans = snapshot.orphans();
    let accepted = &snapshot.layout.accepted;
    for (segment, error) in failed {
        let live = snapshot.live(segment);
        let lost = overlap(&error.offsets().unwrap_or_default(), &live);
        match Some(lost).filter(|lost| !lost.is_empty() && error.is_loss()) {
            Some(lost) if covers(accepted, &lost) => found.accepted.push(lost),
            lost => {
                found
                    .holes
                    .extend(lost.filter(|lost| snapshot.serves(segment, lost.clone())));
                found.problems.push(error);
            }
        }
    }
    if snapshot.view().is_ok() {
        found.offsets = Some(snapshot.offsets());
        let lost = snapshot.lost_start().into_iter().chain(snapshot.holes());
        let lost = lost.filter(|hole| hole.error.is_loss());
        found.holes.extend(lost.map(|hole| hole.offsets));
        found.accepted.extend(&snapshot.gaps() & accepted);
    }
    Ok(found)
}

/// The key and the error of each damaged object that the log does not depend on: a part of the summary, or a record
/// that a later one covers.
pub(super) async fn damaged_bookkeeping(
    bucket: &Bucket,
    contents: &Contents,
) -> Result<Vec<(String, Error)>> {
    let partition = &contents.partition;
    let mut reads = Vec::new();
    for bounds in &contents.record_keys {
        if contents.records().iter().all(|read| read.bounds != *bounds) {
            reads.push((
                bounds.key(partition),
                bounds.history(bucket, partition).await.err(),
            ));
        }
    }
    for part in contents.summaries.keys() {
        reads.push((
            part.key(partition),
            part.read(bucket, partition).await.err(),
        ));
    }
    let mut damaged = Vec::new();
    for (key, error) in reads {
        match error {
            Some(error) if error.kind() == ErrorKind::Corrupt => {
                damaged.push((
                    key,
                    error.context("an object that can be deleted is damaged"),
                ));
            }
            Some(error) if !error.is_damage() => return Err(error),
            _ => {}
        }
    }
    Ok(damaged)
}

/// Whether a segment has data, and is not as good as deleted: below the start, or swept up by the writer of its twin.
fn is_kept(snapshot: &Snapshot, segment: &Segment) -> bool {
    let contents = &snapshot.contents;
    let key = Key::of(segment);
    let damage = contents.damage().get(&key);
    let is_gone = damage.is_some_and(|d| d.part == Part::Data || contents.has_better_twin(key));
    !is_gone && contents.get(key).is_some() && segment.end_offset() >= snapshot.layout.floor
}

/// What is wrong with a log, whatever its segments hold.
fn listed_problems(snapshot: &Snapshot) -> impl Iterator<Item = Error> {
    let records = snapshot.contents.records().iter();
    let mut problems = Vec::from_iter(records.filter_map(|record| record.history.clone().err()));
    let mut holes = Vec::new();
    match snapshot.view() {
        Ok(_) => holes.extend(snapshot.lost_start().into_iter().chain(snapshot.holes())),
        Err(error) => problems.extend(problems.is_empty().then_some(error)),
    }
    // An unreadable manifest that leaves no hole is still damage.
    let told =
        &offset_set(holes.iter().map(|hole| hole.offsets.clone())) | &snapshot.layout.accepted;
    for (key, damage) in snapshot.contents.damage() {
        if damage.part == Part::Manifest && !told.contains(&key.start) {
            problems.push(damage.error.clone());
        }
    }
    problems.extend(holes.into_iter().map(|hole| hole.error));
    problems.into_iter()
}

type SegmentSource<'a> = (&'a dyn RemoteStorageManager, Format);

impl Verification {
    /// Reads a segment and its indexes, and counts what is good of it. An error in its data has the offsets from
    /// the first that cannot be read.
    pub(super) async fn check(
        &mut self,
        (storage, format): SegmentSource<'_>,
        snapshot: &Snapshot,
        segment: &Segment,
        successors: Arc<dyn Successors>,
        progress: impl FnMut(u64),
    ) -> Result<()> {
        let indexes = IndexCheck::read(storage, snapshot, segment);
        let in_indexes = |error: Error| error.context(segment).with_offsets(segment.offsets());
        if segment.stored_form().has_checksums || !segment.is_kafka() || !format.is_kafka() {
            let data = self.read((storage, format), segment, successors, progress, |_| {});
            let (indexes, data) = futures::join!(indexes, data);
            return data.and(indexes.map(drop).map_err(in_indexes));
        }
        let mut indexes = indexes.await;
        let audit = |batch: &Batch| {
            if let Some(error) = indexes.as_mut().ok().and_then(|i| i.append(batch).err()) {
                indexes = Err(error);
            }
        };
        self.read((storage, format), segment, successors, progress, audit)
            .await?;
        indexes
            .and_then(|indexes| indexes.finish(segment))
            .map_err(in_indexes)
    }

    async fn read(
        &mut self,
        (storage, format): SegmentSource<'_>,
        segment: &Segment,
        successors: Arc<dyn Successors>,
        mut progress: impl FnMut(u64),
        mut audit: impl FnMut(&Batch),
    ) -> Result<()> {
        let mut from = segment.start_offset();
        let read = async {
            let fetch = storage.fetch_with_successors(segment, None, successors, 0, None);
            let mut bytes = fetch.await?;
            if segment.is_opaque() || check_format(format, segment).is_err() {
                // The storage checks the checksums. An opaque segment may have none, but its id is a digest of its bytes.
                let mut outliner = Outliner::new("".as_ref(), segment.offsets());
                let mut size = 0;
                outliner.append_opaque(&[]);
                while let Some(piece) = bytes.try_next().await? {
                    outliner.append_opaque(&piece);
                    size += piece.len() as u64;
                    progress(size);
                }
                let digest = outliner.finish().id(segment.leader_epochs());
                if segment.is_opaque() && !segment.id().is_copy_of(digest) {
                    return Err(Error::corrupt("its bytes are not those that were tiered"));
                }
                self.bytes += size;
                return Ok(());
            }
            let mut scanner =
                Scanner::new(format, segment.clone(), Bookmark::start_of(segment), bytes)?;
            while let Some(batch) = scanner.next_batch().await? {
                if batch.is_kafka() {
                    batch.records()?;
                }
                self.records += u64::from(batch.record_count());
                audit(&batch);
                self.batches += 1;
                self.bytes += batch.size() as u64;
                from = batch.next_offset();
                progress(scanner.bookmark().position);
            }
            Ok(())
        };
        let (outcome, end): (Result<()>, _) = (read.await, segment.offsets().end);
        outcome.map_err(|error| error.context(segment).with_offsets(from..end))
    }
}

/// A segment's indexes. Those that have no checksums are compared with its batches.
struct IndexCheck {
    audits: Option<(HintAudit, AbortAudit)>,
    aborts: Vec<AbortedTransaction>,
}

impl IndexCheck {
    async fn read(
        storage: &dyn RemoteStorageManager,
        snapshot: &Snapshot,
        segment: &Segment,
    ) -> Result<Self> {
        let read = |index: &'static IndexType| async move {
            match storage.fetch_index(segment, *index).await {
                Err(error)
                    if *index == IndexType::Transaction && error.kind() == ErrorKind::NotFound =>
                {
                    Ok(Bytes::new())
                }
                read => read,
            }
        };
        let all = try_join_all(IndexType::ALL.iter().map(read)).await?;
        let of =
            |index: IndexType| Some(&all[index as usize][..]).filter(|bytes| !bytes.is_empty());
        let epochs = of(IndexType::LeaderEpoch)
            .map(EpochHistory::parse)
            .transpose();
        epochs.map_err(|error| error.context(IndexType::LeaderEpoch))?;
        of(IndexType::ProducerSnapshot)
            .map(ProducerState::parse)
            .transpose()?;
        let mut indexes = Self {
            audits: None,
            aborts: parse_transaction_index(&all[IndexType::Transaction as usize])?,
        };
        if !segment.stored_form().has_checksums && segment.is_kafka() {
            let offsets = &all[IndexType::Offset as usize];
            let times = &all[IndexType::Timestamp as usize];
            let hints = HintAudit::new(segment.start_offset(), offsets, times)?;
            indexes.audits = Some((hints, begin_audit(storage, snapshot, segment).await?));
        }
        Ok(indexes)
    }

    fn append(&mut self, batch: &Batch) -> Result<()> {
        let mut audits = self.audits.iter_mut();
        audits.try_for_each(|(hints, aborts)| hints.append(batch).and(aborts.append(batch)))
    }

    fn finish(self, segment: &Segment) -> Result<()> {
        let Some((hints, aborts)) = self.audits else {
            return Ok(());
        };
        hints.finish(segment.max_timestamp())?;
        aborts.finish(self.aborts).map(drop)
    }
}
