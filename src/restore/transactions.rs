//! Decides each transaction for all of its partitions at once. It has no I/O.
//!
//! Brokers cut at different moments, so a commit marker can be in one partition's cut and the records of the same transaction
//! missing from another's. But the coordinator logs its decision after the last record is written. So a transaction is kept
//! if that decision is older than the cuts of all its partitions, and the markers that it lacks are written. Any other is
//! aborted, and with it the later ones of its producer, which have committed offsets past it.
//!
//! A marker does not name its transaction. Under Kafka 4's protocol each has a producer epoch of its own. Under the older
//! one, the marker's time tells which it ends.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Buf;

use crate::format::wire::{take_count, take_tagged, take_text};
use crate::format::{Batch, BatchBuilder, Marker, ProducerState, Record};
use crate::storage::TopicPartition;
use crate::{Error, Result};

/// The brokers' clocks may differ by this many milliseconds.
pub(super) const SKEW: i64 = 500;

/// Transactions are decided as of this many milliseconds before the newest cut. By then every busy broker has cut once more,
/// so that one moment holds for all, and no transaction is kept that has read an aborted one.
pub(super) const LEAD: i64 = 2_000;

const PREPARE_COMMIT: u8 = 2;
const PREPARE_ABORT: u8 = 3;
const COMPLETE_COMMIT: u8 = 4;
const COMPLETE_ABORT: u8 = 5;

/// A record of `__transaction_state`.
#[derive(Debug, Clone)]
struct TransactionRecord {
    producer: i64,
    epoch: i16,
    status: u8,
    partitions: Vec<TopicPartition>,
    time: i64,
    began: i64,
    has_own_epoch: bool,
}

#[derive(Debug, Clone)]
struct ProducerVerdict {
    /// The producer epoch and the time of the last marker that stands.
    last: (i16, i64),
    /// The partitions of the next transaction, if that is committed too.
    committed: Vec<TopicPartition>,
}

/// The default changes no marker, and aborts whatever is open.
#[derive(Debug, Default)]
pub(super) struct Verdicts {
    /// Every marker from before this time stands. `None` if all do.
    pub(super) doubt_from: Option<i64>,
    by_producer: HashMap<i64, ProducerVerdict>,
    /// The difference of clocks up to which markers of the older protocol are told apart. `None` if none have to be.
    pub(super) margin: Option<i64>,
    /// By transactional id, how many transactions are aborted that the lost cluster had committed.
    pub(super) rolled_back: BTreeMap<String, usize>,
}

/// Reads the coordinators' logs.
pub(super) struct Judge<'a> {
    /// No later decision is kept.
    decided_by: i64,
    /// The backup reaches no further back, so every earlier decision stands.
    floor: i64,
    /// When each partition was cut.
    cut_at: &'a (dyn Fn(&TopicPartition) -> i64 + Sync),
    /// By transactional id: a decision whose markers may not all be in the cuts, and whether any later one has followed.
    unsettled: HashMap<String, (TransactionRecord, bool)>,
    verdicts: Verdicts,
}

impl<'a> Judge<'a> {
    pub(super) fn new(
        decided_by: i64,
        floor: i64,
        cut_at: &'a (dyn Fn(&TopicPartition) -> i64 + Sync),
    ) -> Self {
        Self {
            decided_by,
            floor,
            cut_at,
            unsettled: HashMap::new(),
            verdicts: Verdicts::default(),
        }
    }

    /// Takes the next record of a coordinator's log, which was cut at `cut`.
    pub(super) fn read(&mut self, record: &Record, cut: i64) -> Result<()> {
        let Some((key, value)) = record.key.as_deref().zip(record.value.as_deref()) else {
            return Ok(());
        };
        let malformed = || {
            Error::corrupt(format!(
                "the record at offset {} is no transaction's state",
                record.offset
            ))
        };
        let (id, entry) = parse(key, value).ok_or_else(malformed)?;
        let is_complete = matches!(entry.status, COMPLETE_COMMIT | COMPLETE_ABORT);
        if let Some((decision, is_stuck)) = self.unsettled.get(id) {
            let time = record.timestamp;
            let is_settled = decision.time < self.floor
                || (self.is_in_cuts(decision, time) && time + 2 * SKEW <= cut);
            if *is_stuck || (is_complete && !is_settled) {
                if entry.status == PREPARE_COMMIT {
                    *self.verdicts.rolled_back.entry(id.to_owned()).or_default() += 1;
                }
                self.unsettled
                    .entry(id.to_owned())
                    .and_modify(|(_, is_stuck)| *is_stuck = true);
                return Ok(());
            }
            self.unsettled.remove(id);
        }
        // The coordinator has not logged this transaction's end, so any marker for it was written after the cut.
        let verdict = ProducerVerdict {
            last: (entry.epoch, cut - SKEW),
            committed: Vec::new(),
        };
        self.verdicts.by_producer.insert(entry.producer, verdict);
        if matches!(entry.status, PREPARE_COMMIT | PREPARE_ABORT) {
            self.unsettled.insert(id.to_owned(), (entry, false));
        }
        Ok(())
    }

    /// Whether all of a transaction's partitions were cut after `time`.
    fn is_in_cuts(&self, decision: &TransactionRecord, time: i64) -> bool {
        time <= self.decided_by
            && decision
                .partitions
                .iter()
                .all(|p| time + SKEW <= (self.cut_at)(p))
    }

    /// `oldest_cut` is that of the coordinators' logs.
    pub(super) fn finish(mut self, oldest_cut: i64) -> Verdicts {
        let mut doubt_from = self.decided_by.min(oldest_cut);
        for (id, (decision, _)) in std::mem::take(&mut self.unsettled) {
            let is_commit = decision.status == PREPARE_COMMIT;
            let is_kept = is_commit && self.is_in_cuts(&decision, decision.time);
            if is_commit && !is_kept {
                *self.verdicts.rolled_back.entry(id).or_default() += 1;
            }
            // The last transaction's markers came before this one began, and its own after its decision.
            let between = decision.time.midpoint(if decision.began > 0 {
                decision.began
            } else {
                decision.time
            });
            let margin = (!decision.has_own_epoch).then_some(decision.time - between);
            self.verdicts.margin = self.verdicts.margin.into_iter().chain(margin).min();
            let verdict = ProducerVerdict {
                last: (
                    decision.epoch,
                    if decision.has_own_epoch {
                        i64::MIN
                    } else {
                        between
                    },
                ),
                committed: if is_kept {
                    decision.partitions
                } else {
                    Vec::new()
                },
            };
            self.verdicts.by_producer.insert(decision.producer, verdict);
            doubt_from = doubt_from.min(decision.time);
        }
        self.verdicts.doubt_from = Some((doubt_from - 2 * SKEW).max(self.floor));
        self.verdicts
    }
}

fn parse<'a>(key: &'a [u8], mut value: &[u8]) -> Option<(&'a str, TransactionRecord)> {
    const CLIENT_VERSION_TAG: u64 = 2;
    let id = take_text(&mut key.get(2..)?, false)??;
    let fields = &mut value;
    let flexible = fields.try_get_i16().ok()? > 0;
    let tags = |fields: &mut &[u8]| {
        let tags = if flexible {
            take_tagged(fields)?
        } else {
            Vec::new()
        };
        Some(
            tags.iter()
                .any(|(tag, value)| *tag == CLIENT_VERSION_TAG && **value >= [0, 2][..]),
        )
    };
    let producer = fields.try_get_i64().ok()?;
    let epoch = fields.try_get_i16().ok()?;
    let _timeout = fields.try_get_i32().ok()?;
    let status = fields.try_get_u8().ok()?;
    let mut partitions = Vec::new();
    for _ in 0..take_count(fields, flexible)? {
        let topic = take_text(fields, flexible)??;
        for _ in 0..take_count(fields, flexible)? {
            partitions.extend(TopicPartition::new(topic, fields.try_get_i32().ok()?).ok());
        }
        tags(fields)?;
    }
    let entry = TransactionRecord {
        producer,
        epoch,
        status,
        partitions,
        time: fields.try_get_i64().ok()?,
        began: fields.try_get_i64().ok()?,
        has_own_epoch: tags(fields)?,
    };
    Some((id, entry))
}

/// Carries the verdicts out in one partition.
pub(super) struct Markers<'a> {
    verdicts: &'a Verdicts,
    partition: &'a TopicPartition,
    /// The producers that have had a marker past their last that stands.
    passed: HashSet<i64>,
}

impl<'a> Markers<'a> {
    pub(super) fn new(verdicts: &'a Verdicts, partition: &'a TopicPartition) -> Self {
        Self {
            verdicts,
            partition,
            passed: HashSet::new(),
        }
    }

    /// The batch to restore in place of the next.
    pub(super) fn judge(&mut self, batch: Batch) -> Result<Batch> {
        let producer = batch.producer_id();
        let time = batch.max_timestamp();
        let Some(marker) = batch.marker()? else {
            return Ok(batch);
        };
        let verdict = self.verdicts.by_producer.get(&producer);
        if self.verdicts.doubt_from.is_none_or(|from| time < from)
            || verdict.is_some_and(|verdict| (batch.producer_epoch(), time) <= verdict.last)
        {
            return Ok(batch);
        }
        let is_kept = marker == Marker::Abort || self.commits(producer).is_some();
        self.passed.insert(producer);
        if is_kept {
            return Ok(batch);
        }
        let abort = BatchBuilder::new(batch.base_offset(), batch.epoch());
        abort
            .producer_epoch(batch.producer_epoch())
            .marker(Marker::Abort, producer, time)
    }

    /// The producer epoch of the commit marker that is still to come from `producer`, if one is.
    fn commits(&self, producer: i64) -> Option<i16> {
        let verdict = self.verdicts.by_producer.get(&producer)?;
        (verdict.committed.contains(self.partition) && !self.passed.contains(&producer))
            .then_some(verdict.last.0)
    }

    /// The markers that end what is `open` at the log's end, from `offset` on.
    pub(super) fn close(
        &self,
        open: &ProducerState,
        offset: i64,
        epoch: i32,
        time: i64,
    ) -> Result<Vec<Batch>> {
        open.end_markers(offset, epoch, time, |producer| self.commits(producer))
    }
}
