//! One replica of a partition, in memory and in its broker's folder.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use segue::format::{Batch, BatchBuilder};
use segue::storage::TopicIdPartition;

use crate::log::fixtures::{CHECKPOINT, checkpoint, joined, read_epochs, stored_batches};

/// The key of the record that a leader of `epoch` writes at `offset`. Some keys are rare.
pub fn key(offset: i64, epoch: i32) -> u8 {
    let mixed = (offset as u64 * 31 + epoch as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed >> 40) % (1 + (mixed >> 20) % 40)) as u8
}

/// A batch with a record at each of `offsets` that `keeps`. The value names its place.
pub fn batch(offsets: Range<i64>, epoch: i32, keeps: impl Fn(i64) -> bool) -> Batch {
    let add = |builder: BatchBuilder, offset| {
        if keeps(offset) {
            let value = format!("{offset}@{epoch}");
            builder.record(offset, Some(&[key(offset, epoch)]), Some(value.as_bytes()))
        } else {
            builder.skip(1)
        }
    };
    let builder = BatchBuilder::new(offsets.start, epoch);
    offsets.fold(builder, add).build().unwrap()
}

/// A log as if nothing had ever been removed from it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lineage {
    pub epochs: Vec<(i32, i64)>,
    pub offsets: Range<i64>,
}

impl Lineage {
    pub fn epoch_at(&self, offset: i64) -> i32 {
        self.epochs
            .iter()
            .rfind(|(_, start)| *start <= offset)
            .unwrap()
            .0
    }

    /// The first offset that the two do not share.
    pub fn fork(&self, other: &Self) -> i64 {
        let end = self.offsets.end.min(other.offsets.end);
        let starts = self
            .epochs
            .iter()
            .chain(&other.epochs)
            .map(|(_, start)| *start);
        let differs = starts.filter(|at| *at < end && self.epoch_at(*at) != other.epoch_at(*at));
        differs.min().unwrap_or(end)
    }
}

pub struct Replica {
    folder: PathBuf,
    pub log: Lineage,
    /// By base offset. The last is active.
    pub segments: BTreeMap<i64, Vec<Batch>>,
    pub cleaned_below: i64,
}

impl Replica {
    pub fn create(dir: &Path, partition: &TopicIdPartition) -> Self {
        let folder = dir.join(partition.to_string());
        fs::create_dir(&folder).unwrap();
        let metadata = format!("version: 0\ntopic_id: {}", partition.topic_id());
        fs::write(folder.join("partition.metadata"), metadata).unwrap();
        let mut replica = Self {
            folder,
            log: Lineage::default(),
            segments: BTreeMap::new(),
            cleaned_below: 0,
        };
        replica.roll();
        replica.begin_epoch(0);
        replica
    }

    /// Takes the log of a restored folder, with a file for each batch. Returns its last epoch.
    pub fn load(&mut self, folder: &Path) -> i32 {
        for batch in stored_batches(folder) {
            self.append(batch);
            self.roll();
        }
        self.log.epochs = read_epochs(folder);
        self.log.epochs.last().unwrap().0
    }

    pub fn remove(self) {
        fs::remove_dir_all(self.folder).unwrap();
    }

    pub fn file(&self, base: i64) -> PathBuf {
        self.folder.join(format!("{base:020}.log"))
    }

    /// The offsets of each closed segment.
    pub fn closed(&self) -> Vec<Range<i64>> {
        let bases = self.segments.keys().copied();
        bases
            .clone()
            .zip(bases.skip(1))
            .map(|(base, next)| base..next)
            .collect()
    }

    pub fn begin_epoch(&mut self, epoch: i32) {
        let end = self.log.offsets.end;
        self.log.epochs.retain(|(_, start)| *start < end);
        self.log.epochs.push((epoch, end));
        self.write_epochs();
    }

    /// Kafka drops the epochs below the log start.
    fn write_epochs(&self) {
        let epochs = &self.log.epochs;
        let start = self.log.offsets.start;
        let first = epochs.iter().rposition(|(_, at)| *at <= start).unwrap_or(0);
        let kept = epochs[first..]
            .iter()
            .map(|(epoch, at)| (*epoch, start.max(*at)));
        fs::write(
            self.folder.join(CHECKPOINT),
            checkpoint(&Vec::from_iter(kept)),
        )
        .unwrap();
    }

    pub fn append(&mut self, batch: Batch) {
        let base = *self.segments.keys().next_back().unwrap();
        let mut file = OpenOptions::new()
            .append(true)
            .open(self.file(base))
            .unwrap();
        file.write_all(batch.bytes()).unwrap();
        self.log.offsets.end = batch.next_offset();
        self.segments.entry(base).or_default().push(batch);
    }

    pub fn roll(&mut self) {
        self.replace(self.log.offsets.end, Vec::new());
    }

    /// Gives the file a new inode, as the cleaner does.
    fn replace(&mut self, base: i64, batches: Vec<Batch>) {
        let draft = self.file(base).with_extension("log.cleaned");
        fs::write(&draft, joined(&batches)).unwrap();
        fs::rename(draft, self.file(base)).unwrap();
        self.segments.insert(base, batches);
    }

    fn delete(&mut self, base: i64) {
        fs::remove_file(self.file(base)).unwrap();
        self.segments.remove(&base);
    }

    /// Deletes the files that end by `offset`.
    pub fn trim(&mut self, offset: i64) {
        let gone = self.closed().into_iter().filter(|own| own.end <= offset);
        gone.for_each(|own| self.delete(own.start));
    }

    pub fn raise_start(&mut self, start: i64) {
        if start > self.log.offsets.start {
            self.log.offsets.start = start;
            self.trim(start);
            self.write_epochs();
        }
    }

    /// Compacts the closed files that end by `limit`, and joins the first two.
    pub fn clean(&mut self, limit: i64) {
        let mut closed = self.closed();
        closed.retain(|own| own.end <= limit);
        let Some(end) = closed.last().map(|own| own.end) else {
            return;
        };
        let newest = (0..end).map(|offset| (key(offset, self.log.epoch_at(offset)), offset));
        let newest = HashMap::<_, _>::from_iter(newest);
        let cleaned = |old: &Batch| {
            let keeps = |offset| newest[&key(offset, old.epoch())] == offset;
            batch(old.base_offset()..old.next_offset(), old.epoch(), keeps)
        };
        for (place, own) in closed.iter().enumerate() {
            let mut batches = Vec::from_iter(self.segments[&own.start].iter().map(cleaned));
            batches.retain(|batch| batch.record_count() > 0);
            if place == 1 {
                self.replace(
                    closed[0].start,
                    [&self.segments[&closed[0].start], &batches[..]].concat(),
                );
                self.delete(own.start);
            } else {
                self.replace(own.start, batches);
            }
        }
        self.cleaned_below = self.cleaned_below.max(end);
    }

    /// Truncates what `leader` does not have, and fetches the rest.
    pub fn follow(&mut self, leader: &Self, mut rolls: impl FnMut() -> bool) {
        let fork = self.log.fork(&leader.log);
        let first = *leader.segments.keys().next().unwrap();
        if fork < self.log.offsets.end || fork < first {
            let end = fork.max(first);
            let bases = Vec::from_iter(self.segments.keys().copied());
            bases
                .into_iter()
                .filter(|base| *base >= fork || fork < first)
                .for_each(|base| self.delete(base));
            self.log.offsets = self.log.offsets.start.min(end)..end;
            match self.segments.pop_last() {
                Some((base, mut batches)) => {
                    batches.retain(|batch| batch.next_offset() <= end);
                    self.replace(base, batches);
                }
                None => self.roll(),
            }
            self.cleaned_below = self.cleaned_below.min(end);
        }
        let from = self.log.offsets.end;
        for batch in leader
            .segments
            .values()
            .flatten()
            .filter(|batch| batch.base_offset() >= from)
        {
            self.append(batch.clone());
            if rolls() {
                self.roll();
            }
        }
        let end = self.log.offsets.end;
        let before = self.log.epochs.clone();
        self.log.epochs = leader
            .log
            .epochs
            .iter()
            .copied()
            .filter(|(_, at)| *at < end || *at == 0)
            .collect();
        if before != self.log.epochs {
            self.write_epochs();
        }
        self.raise_start(leader.log.offsets.start.min(end));
    }
}
