//! The one catalog of a partition, which all its handles share.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use parking_lot::Mutex;

use super::mirror::{Checked, Depth, Mirror};
use super::state::{Key, Shape, State, Unreadable};
use super::summary;
use crate::flight::{Flight, Flights};
use crate::format::EpochHistory;
use crate::storage::{
    Bounds, Bucket, Inventory, Name, RemoteLogSegmentMetadata, SegmentState, TopicIdPartition,
};
use crate::task::TaskLock;
use crate::{Error, ErrorKind, Result};

/// Records that a newer one covers are deleted this many at a time. The newest of them always
/// stays, because a listing is not a snapshot, and can miss both a key that is added and one that
/// is deleted.
const OBSOLETE_RECORDS: usize = 4;

/// The segments of one partition, mirrored from a bucket or filled by the host.
pub struct PartitionCatalog {
    pub(super) mirror: Arc<Mirror>,
    /// A caller joins a refresh only if that has not begun, since it must be as fresh as the call.
    refreshes: Flights<Refresh, ()>,
    /// For each depth, one refresh runs at a time, and increments a counter when it begins.
    queues: Arc<[Queue; 3]>,
    /// The history of the newest record, by its head.
    history: Mutex<Option<((i32, i64), EpochHistory)>>,
    summarising: TaskLock<()>,
    /// Whether the first lookup loads it. Otherwise lookups fail until it has been refreshed.
    loads_itself: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Refresh {
    /// The refresh that begins after this many have begun.
    Next(Depth, u64),
    /// The first whole listing, whenever it began.
    Check,
}

#[derive(Default)]
struct Queue {
    running: tokio::sync::Mutex<()>,
    begun: Mutex<u64>,
}

impl PartitionCatalog {
    pub(super) fn new(partition: TopicIdPartition, bucket: Option<Bucket>) -> Arc<Self> {
        Self::build(partition, bucket, false)
    }

    fn build(partition: TopicIdPartition, bucket: Option<Bucket>, loads_itself: bool) -> Arc<Self> {
        Arc::new(Self {
            loads_itself,
            mirror: Arc::new(Mirror::new(partition, bucket)),
            refreshes: Flights::default(),
            queues: Arc::default(),
            history: Mutex::default(),
            summarising: TaskLock::default(),
        })
    }

    /// A catalog of what `inventory` found, which does not follow the bucket.
    pub(crate) fn of_inventory(partition: TopicIdPartition, inventory: &Inventory) -> Arc<Self> {
        let catalog = Self::new(partition, None);
        catalog.mirror.change(|state| {
            inventory.segments.iter().for_each(|s| state.put(s.clone()));
            for (name, error) in inventory.unreadable_names.iter().zip(&inventory.unreadable) {
                state.put_unreadable(Key::new(name.start_offset, name.id), error.clone());
            }
            state.set_records(vec![inventory.bounds], state.version());
        });
        let history = inventory.recorded_history.clone();
        *catalog.history.lock() = history.map(|history| (inventory.bounds.head(), history));
        catalog
    }

    /// Catches up with the bucket as it is now. The work goes on if the caller is dropped.
    pub(super) fn refresh(&self, depth: Depth) -> Flight<()> {
        let begun = *self.queues[depth as usize].begun.lock();
        self.start(Refresh::Next(depth, begun), depth)
    }

    fn start(&self, refresh: Refresh, depth: Depth) -> Flight<()> {
        if self.mirror.bucket.is_none() {
            return futures::future::ok(()).boxed().shared();
        }
        let (mirror, queues) = (self.mirror.clone(), self.queues.clone());
        let once = refresh == Refresh::Check;
        let run = async move {
            let queue = &queues[depth as usize];
            let _running = queue.running.lock().await;
            if once && mirror.checked() == Checked::All {
                return Ok(());
            }
            *queue.begun.lock() += u64::from(!once);
            mirror.refresh(depth).await
        };
        self.refreshes.start_or_join(refresh, run, |()| {}).flight()
    }

    /// Waits until everything that a read at `offset` depends on has been compared with a listing.
    pub(super) async fn checked_through(&self, offset: i64) -> Result<()> {
        if self.loads_itself && self.mirror.checked() == Checked::Nothing {
            self.refresh(Depth::Ends).await?;
        }
        match self.mirror.checked() {
            Checked::All => Ok(()),
            Checked::Nothing => {
                let partition = &self.mirror.partition;
                let message = format!("{partition}: the catalog has not loaded its segments yet");
                Err(Error::new(ErrorKind::NotReady, message))
            }
            Checked::Below(end) if offset >= end => self.start(Refresh::Check, Depth::Whole).await,
            Checked::Below(end) => {
                // A reader that is past halfway will want the rest, and should not wait for it then.
                let first = self.read(|s| s.finished(&(0..end)).next().map(|s| s.start_offset()));
                if offset > first.unwrap_or(0).midpoint(end) {
                    drop(self.start(Refresh::Check, Depth::Whole));
                }
                Ok(())
            }
        }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.mirror.state.lock())
    }

    pub(super) fn shape(&self) -> Arc<Shape> {
        self.mirror.state.lock().shape()
    }

    /// The segments in every state that start in `starts`, by start offset and then end.
    pub(super) async fn list(&self, starts: Range<i64>) -> Result<Vec<RemoteLogSegmentMetadata>> {
        self.checked_through(i64::MAX).await?;
        let mut found: Vec<_> = self.read(|state| state.starting(&starts).cloned().collect());
        found.sort_by_key(|segment| (segment.start_offset(), segment.end_offset()));
        Ok(found)
    }

    /// Applies a state change, if Kafka allows it.
    pub(super) fn transition(&self, segment: RemoteLogSegmentMetadata, adding: bool) -> Result<()> {
        use SegmentState::{CopyFinished, CopyStarted, DeleteFinished};
        self.mirror.change(|state| {
            let (from, to) = (
                state.get(Key::of(&segment)).map(|s| s.state()),
                segment.state(),
            );
            let (kind, problem) = match from {
                Some(from) if !from.can_become(to) => (
                    ErrorKind::InvalidInput,
                    format!("cannot go from {from:?} to {to:?}"),
                ),
                None if adding && !matches!(to, CopyStarted | CopyFinished) => (
                    ErrorKind::InvalidInput,
                    format!("cannot be added as {to:?}"),
                ),
                None if !adding && to != DeleteFinished => {
                    (ErrorKind::NotFound, "is not in the catalog".to_owned())
                }
                _ => {
                    state.put(segment);
                    return Ok(());
                }
            };
            Err(Error::new(kind, format!("{segment} {problem}")))
        })
    }

    /// Stores a record, unless the stored records already cover it.
    pub(super) async fn record(&self, bounds: Bounds, history: &EpochHistory) -> Result<()> {
        let (known, partition) = (self.read(State::bounds), &self.mirror.partition);
        let Some(bucket) = self
            .mirror
            .bucket
            .as_ref()
            .filter(|_| !known.covers(bounds))
        else {
            return Ok(());
        };
        // The head is not merged, since it must match `history`.
        let bounds = Bounds {
            epoch: bounds.epoch,
            next_offset: bounds.next_offset,
            ..known.merge(bounds)
        };
        self.overwrite_record(bucket, bounds, history).await?;
        let mut obsolete = self.read(|state| state.records().to_vec());
        // The first record with this start is kept: its epoch tells which leader moved the start.
        let starting = obsolete.iter().filter(|old| old.start == bounds.start);
        let first = starting.min_by_key(|old| old.head()).copied();
        let first = first.filter(|first| first.start > 0);
        obsolete.retain(|old| *old != bounds && Some(*old) != first && bounds.covers(*old));
        obsolete.sort_unstable_by_key(|old| (old.start, old.head()));
        obsolete.pop();
        if obsolete.len() >= OBSOLETE_RECORDS {
            // A writer may have no right to delete, and they do no harm.
            if let Err(error) = bucket.delete_records(partition, &obsolete).await {
                tracing::warn!(%partition, %error, "obsolete partition records were not deleted");
            }
            self.edit_records(|records| records.retain(|old| !obsolete.contains(old)));
        }
        Ok(())
    }

    /// Writes each damaged record again, with its epochs from `history`. Returns an error for each
    /// record whose latest epoch is not in `history`.
    pub(super) async fn repair_records(&self, history: &EpochHistory) -> Result<Vec<Error>> {
        let (Some(bucket), mut unrepaired) = (&self.mirror.bucket, Vec::new()) else {
            return Ok(Vec::new());
        };
        for bounds in self.read(|state| state.records().to_vec()) {
            match bucket
                .recorded_history(&self.mirror.partition, bounds)
                .await
            {
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    let epochs = history.entries().iter().copied();
                    let own = EpochHistory::new(epochs.filter(|entry| entry.0 <= bounds.epoch))?;
                    match own.latest_epoch().unwrap_or(-1) == bounds.epoch {
                        true => self.overwrite_record(bucket, bounds, &own).await?,
                        false => unrepaired.push(error),
                    }
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(unrepaired)
    }

    async fn overwrite_record(
        &self,
        bucket: &Bucket,
        bounds: Bounds,
        history: &EpochHistory,
    ) -> Result<()> {
        let partition = &self.mirror.partition;
        bucket.put_record(partition, bounds, history).await?;
        if bounds.head() >= self.read(State::bounds).head() {
            *self.history.lock() = Some((bounds.head(), history.clone()));
        }
        self.edit_records(|records| records.push(bounds));
        Ok(())
    }

    fn edit_records(&self, edit: impl FnOnce(&mut Vec<Bounds>)) {
        self.mirror.change(|state| {
            let mut records = state.records().to_vec();
            edit(&mut records);
            state.set_records(records, state.version());
        });
    }

    /// The epoch history of the record that has `head`.
    pub(super) async fn recorded_history(&self, head: (i32, i64)) -> Result<EpochHistory> {
        if let Some((_, history)) = self.history.lock().clone().filter(|known| known.0 == head) {
            return Ok(history);
        }
        let partition = &self.mirror.partition;
        let record = self.read(|state| state.records().iter().copied().find(|r| r.head() == head));
        let (Some(bucket), Some(record)) = (&self.mirror.bucket, record) else {
            let message = format!("{partition}: its partition record is gone or damaged");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let history = bucket.recorded_history(partition, record).await?;
        *self.history.lock() = Some((head, history.clone()));
        Ok(history)
    }

    /// Brings the summary up to date. It is a cache, so a failure is only logged.
    pub(super) async fn summarise(&self) {
        let (Some(bucket), Checked::All) = (&self.mirror.bucket, self.mirror.checked()) else {
            return;
        };
        let (bucket, mirror) = (bucket.clone(), self.mirror.clone());
        let written = self.summarising.with(|summarising| async move {
            let (partition, _summarising) = (&mirror.partition, summarising);
            let plan = summary::plan(&mirror.state.lock());
            for (part, segments) in &plan.write {
                bucket.put_summary(partition, *part, segments).await?;
                mirror.state.lock().summaries.insert(*part, 0);
            }
            let is_kept = |part: &_, _: &mut _| !plan.delete.contains(part);
            mirror.state.lock().summaries.retain(is_kept);
            bucket.delete_summaries(partition, &plan.delete).await
        });
        if let Err(error) = written.await {
            let partition = &self.mirror.partition;
            tracing::warn!(%partition, %error, "the summary was not updated, so opening is slower");
        }
    }

    /// Deletes the objects of a segment whose manifest cannot be read.
    pub(super) async fn delete_unreadable(&self, segment: &Unreadable) -> Result<()> {
        let name = Name {
            partition: self.mirror.partition.clone(),
            start_offset: segment.start_offset,
            id: segment.id,
        };
        if let Some(bucket) = &self.mirror.bucket {
            bucket.delete_named(&name).await?;
        }
        let key = Key::new(name.start_offset, name.id);
        self.mirror.change(|state| state.remove(key));
        Ok(())
    }
}

impl std::fmt::Debug for PartitionCatalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PartitionCatalog({})", self.mirror.partition)
    }
}

/// The catalogs of one bucket's partitions that have a handle.
#[derive(Debug, Default)]
pub(crate) struct OpenCatalogs(Mutex<HashMap<TopicIdPartition, Weak<PartitionCatalog>>>);

impl OpenCatalogs {
    /// Makes later handles start with a new catalog. A catalog never lowers its start, even for a
    /// deleted log.
    pub(crate) fn forget(&self, partition: &TopicIdPartition) {
        self.0.lock().remove(partition);
    }

    pub(crate) fn get(
        &self,
        bucket: &Bucket,
        partition: &TopicIdPartition,
    ) -> Arc<PartitionCatalog> {
        let mut open = self.0.lock();
        if let Some(catalog) = open.get(partition).and_then(Weak::upgrade) {
            return catalog;
        }
        if open.len() == open.capacity() {
            open.retain(|_, catalog| catalog.strong_count() > 0);
        }
        let catalog = PartitionCatalog::build(partition.clone(), Some(bucket.clone()), true);
        open.insert(partition.clone(), Arc::downgrade(&catalog));
        catalog
    }
}
