//! A branch of a log with keys, tombstones and transactions, and what readers must get of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use segue::format::{Batch, BatchBuilder, EpochHistory};

use crate::buffer::seeds::Run;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Record { key: u8, is_tombstone: bool },
    Commit,
    Abort,
}

/// What is at one offset.
#[derive(Debug, Clone)]
struct Item {
    kind: Kind,
    producer: Option<i64>,
    batch: Batch,
}

#[derive(Debug, Clone)]
pub struct Branch {
    pub history: EpochHistory,
    items: Vec<Item>,
}

impl Branch {
    pub fn new() -> Self {
        Self {
            history: EpochHistory::new([(0, 0)]).unwrap(),
            items: Vec::new(),
        }
    }

    pub fn end(&self) -> i64 {
        self.items.len() as i64
    }

    pub fn epoch(&self) -> i32 {
        self.history.latest_epoch().unwrap()
    }

    pub fn batch(&self, offset: i64) -> Batch {
        self.items[offset as usize].batch.clone()
    }

    pub fn append(&mut self, run: &Run) {
        let offset = self.end();
        let epoch = self.epoch();
        let producer = run.chance(0.5).then(|| run.pick(1..=3));
        let is_open = self
            .open_at(offset)
            .any(|open| self.items[open as usize].producer == producer);
        let (kind, batch) = match producer {
            Some(id) if is_open && run.chance(0.25) => (
                Kind::Commit,
                BatchBuilder::commit(offset, epoch, id, offset),
            ),
            Some(id) if is_open && run.chance(0.35) => {
                (Kind::Abort, BatchBuilder::abort(offset, epoch, id, offset))
            }
            _ => {
                let key = run.pick(0..6);
                let is_tombstone = run.chance(0.25);
                let value = (!is_tombstone).then_some(&b"value"[..]);
                let batch = BatchBuilder::new(offset, epoch).record(offset, Some(&[key]), value);
                let batch = producer
                    .into_iter()
                    .fold(batch, BatchBuilder::transactional);
                (Kind::Record { key, is_tombstone }, batch.build())
            }
        };
        self.items.push(Item {
            kind,
            producer,
            batch: batch.unwrap(),
        });
    }

    /// A new leader goes on from `offset`.
    pub fn fork(&mut self, offset: i64, epoch: i32) {
        self.items.truncate(offset as usize);
        let kept = self
            .history
            .entries()
            .iter()
            .copied()
            .filter(|entry| entry.1 < offset);
        self.history = EpochHistory::new(kept.chain([(epoch, offset)])).unwrap();
    }

    /// How many offsets it has in common with `other`.
    pub fn shared_with(&self, other: &Self) -> i64 {
        let pairs = self.items.iter().zip(&other.items);
        pairs.take_while(|(a, b)| a.batch == b.batch).count() as i64
    }

    /// The marker that ends the transaction of the record at `offset`, if there is one below `end`.
    fn marker(&self, offset: i64, end: i64) -> Option<Kind> {
        let producer = self.items[offset as usize].producer;
        let later = self.items[offset as usize..end as usize]
            .iter()
            .filter(|item| item.producer == producer);
        later
            .map(|item| item.kind)
            .find(|kind| !matches!(kind, Kind::Record { .. }))
    }

    /// The records whose transactions are open at `end`.
    pub fn open_at(&self, end: i64) -> impl Iterator<Item = i64> {
        (0..end).filter(move |at| {
            self.items[*at as usize].producer.is_some() && self.marker(*at, end).is_none()
        })
    }

    /// The records among `offsets` that are plain, or committed by the branch's end.
    pub fn committed(&self, offsets: Range<i64>) -> Vec<i64> {
        let is_committed = |at: &i64| {
            let Item { kind, producer, .. } = self.items[*at as usize];
            matches!(kind, Kind::Record { .. })
                && (producer.is_none() || self.marker(*at, self.end()) == Some(Kind::Commit))
        };
        offsets.filter(is_committed).collect()
    }

    /// The offset of each key's value, for a consumer of these records.
    pub fn table(&self, records: &[i64]) -> BTreeMap<u8, i64> {
        let mut table = BTreeMap::new();
        for &at in records {
            match self.items[at as usize].kind {
                Kind::Record {
                    key,
                    is_tombstone: false,
                } => table.insert(key, at),
                Kind::Record { key, .. } => table.remove(&key),
                _ => unreachable!(),
            };
        }
        table
    }

    /// What a cleaner that has come as far as `end` removes. Below `old`, where it has been before, it removes
    /// tombstones and abort markers too.
    pub fn garbage(&self, end: i64, old: i64) -> BTreeSet<i64> {
        let committed = self.committed(0..end);
        let key = |at: &i64| match self.items[*at as usize].kind {
            Kind::Record { key, .. } => Some(key),
            _ => None,
        };
        let is_latest =
            |at: &i64| committed.iter().rfind(|other| key(other) == key(at)) == Some(at);
        let is_garbage = |at: &i64| match self.items[*at as usize].kind {
            Kind::Record { is_tombstone, .. } => !is_latest(at) || (is_tombstone && *at < old),
            Kind::Abort => *at < old,
            Kind::Commit => false,
        };
        (0..end).filter(is_garbage).collect()
    }
}
