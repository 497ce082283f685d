//! A broker: its disk, and the process that tiers it.

use std::collections::BTreeSet;
use std::fs;

use segue::format::Uuid;
use segue::storage::TopicIdPartition;

use super::model::Branch;
use crate::log::fixtures::{Folder, joined};
use crate::log::harness::stack;
use crate::support::store::TestStore;
use crate::support::writer::{Entry, Writer};

pub fn partition() -> TopicIdPartition {
    TopicIdPartition::new(Uuid::from_u128(7), "orders", 0).unwrap()
}

pub struct Replica {
    pub entry: Entry,
    pub disk: Folder,
    pub log: Branch,
    /// Of its files. The last is the active one.
    pub bases: Vec<i64>,
    pub writer: Writer,
    pub cleaned_below: i64,
    /// The log's end when it was last cleaned.
    pub cleaner_saw: i64,
    cleaned: BTreeSet<i64>,
    is_compacted: bool,
}

impl Replica {
    /// It has the offsets of `log` from `start` on, and nothing of what came before.
    pub fn new(
        entry: Entry,
        store: &TestStore,
        log: &Branch,
        start: i64,
        is_compacted: bool,
    ) -> Self {
        let mut replica = Self {
            entry,
            disk: Folder::new("orders-0"),
            log: log.clone(),
            bases: vec![start],
            writer: Writer::new(entry, &stack(store), &partition(), is_compacted),
            cleaned_below: 0,
            cleaner_saw: 0,
            cleaned: BTreeSet::new(),
            is_compacted,
        };
        replica.disk.set_topic_id(partition().topic_id());
        replica.disk.set_epochs(log.history.entries());
        replica.writer.leads = false;
        replica.write(0);
        replica
    }

    pub fn restart(&mut self, store: &TestStore) {
        let leads = self.writer.leads;
        self.writer = Writer::new(self.entry, &stack(store), &partition(), self.is_compacted);
        self.writer.leads = leads;
    }

    pub fn active(&self) -> i64 {
        self.bases[self.bases.len() - 1]
    }

    fn write(&self, index: usize) {
        let base = self.bases[index];
        let end = self.bases.get(index + 1).copied().unwrap_or(self.log.end());
        let kept = (base..end)
            .filter(|at| !self.cleaned.contains(at))
            .map(|at| self.log.batch(at));
        let draft = self.disk.file(base, "log.cleaned");
        fs::write(&draft, joined(&Vec::from_iter(kept))).unwrap();
        fs::rename(draft, self.disk.file(base, "log")).unwrap();
    }

    /// Cuts off what `log` does not have, and appends the rest.
    pub fn follow(&mut self, log: &Branch) {
        let shared = self.log.shared_with(log);
        while let Some(base) = self.bases.pop_if(|base| *base > shared) {
            self.disk.remove_segment(base);
        }
        if self.bases.is_empty() {
            self.bases.push(shared);
        }
        self.log = log.clone();
        self.disk.set_epochs(log.history.entries());
        self.write(self.bases.len() - 1);
        self.writer.learn(&self.disk);
    }

    pub fn roll(&mut self) {
        if self.active() < self.log.end() {
            self.bases.push(self.log.end());
            self.write(self.bases.len() - 1);
        }
    }

    /// Deletes the files that it has been told are not needed.
    pub fn delete_tiered(&mut self) {
        while self
            .bases
            .get(1)
            .is_some_and(|end| *end <= self.writer.deletable())
        {
            self.disk.remove_segment(self.bases.remove(0));
        }
    }

    /// Cleans the closed files that have no open transaction, oldest first, and may merge two.
    pub fn clean(&mut self, merges: bool) {
        let stable = self.log.open_at(self.log.end()).next().unwrap_or(i64::MAX);
        let mut files = self.bases.partition_point(|base| *base <= stable) - 1;
        let end = self.bases[files];
        self.cleaned
            .extend(self.log.garbage(end, self.cleaned_below));
        if merges && files > 1 {
            self.disk.remove_segment(self.bases.remove(1));
            files -= 1;
            // A file with new offsets is announced again, and so are those after it.
            self.writer.given = 0;
        }
        (0..files).for_each(|index| self.write(index));
        (self.cleaned_below, self.cleaner_saw) = (end, self.log.end());
        self.disk.set_cleaned_below(end);
    }
}
