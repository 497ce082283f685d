//! How far each partition that the broker leads is backed up, and what goes into the next pack. All of this blocks.
//!
//! A log is read to its end, and not to its high watermark. If an election cuts that end off, the next leader's cut has a
//! later epoch, and holds.

use std::collections::HashMap;
use std::ops::Range;

use super::PACK_BYTES;
use super::segments::{SegmentCover, Visits};
use crate::backup::LEFT_OUT;
use crate::backup::cut::{LogState, LogStates, Missed};
use crate::backup::metadata::{Metadata, TOPIC_RESOURCE, is_compacted, is_on};
use crate::backup::pack::Draft;
use crate::log::kafka::{LogDirectories, Tail};
use crate::plugin::{BrokerContext, BrokerState};
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::{Error, ErrorKind, Result, metrics};

/// Every cut names this many of the latest stretches that were missed.
const MISSED: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Logs {
    directories: LogDirectories,
    pub(super) led: HashMap<TopicPartition, LedLog>,
    /// Of every partition that this run has led. One that it has lost stays, since its next leader may not write.
    pub(super) states: LogStates,
    pub(super) missed: Vec<Missed>,
    /// Whether it has seen the stored state. From then on, a partition that has had no election is new.
    has_resumed: bool,
    /// The partitions that it leads and cannot read, each with since when, and the last error.
    pub(super) failing: HashMap<TopicPartition, (i64, Error)>,
}

#[derive(Debug)]
pub(super) struct LedLog {
    pub(super) tail: Tail,
    /// The broker's log start and end, at its last report.
    pub(super) offsets: Range<i64>,
    /// Whether Kafka reads it from the bucket, and whether it tiers it.
    pub(super) is_served: bool,
    pub(super) is_tiered: bool,
    pub(super) is_compacted: bool,
    /// Whether its state is known to go on from the last leader's.
    is_resumed: bool,
    /// Whether its next records are left to segments.
    pub(super) waits: bool,
    /// When its folder was opened. An earlier report may be of a deleted topic with its name.
    opened: i64,
    /// Since when the broker has been trying to back it up.
    since: i64,
    pub(super) visits: Visits,
}

impl LedLog {
    pub(super) fn partition(&self) -> &TopicIdPartition {
        self.tail.folder().partition()
    }

    /// Whether it has not resumed yet, and the report of `time` is about this folder. An older report could have the log
    /// start of a deleted topic with the same name, and a start never falls again.
    fn can_resume(&self, time: i64) -> bool {
        !self.is_resumed && (self.offsets.start == 0 || time > self.opened)
    }
}

impl Logs {
    /// Takes note of what the broker leads. Returns whether any partition needs to [resume](Self::resume) from another
    /// leader's state.
    pub(super) fn observe(
        &mut self,
        broker: &BrokerState,
        metadata: &Metadata,
        context: &BrokerContext,
    ) -> bool {
        self.directories.set(&broker.log_dirs);
        let exists =
            |partition: &TopicIdPartition| metadata.topics.contains_key(&partition.topic_id());
        self.states.retain(|partition, _| exists(partition));
        self.states
            .values_mut()
            .for_each(|log| log.is_current = false);
        let mut before = std::mem::take(&mut self.led);
        let failed = std::mem::take(&mut self.failing);
        for (name, offsets) in broker
            .led
            .iter()
            .filter(|(name, _)| !LEFT_OUT.contains(&name.topic()))
        {
            let known = before.remove(name).filter(|led| exists(led.partition()));
            let since = failed.get(name).map_or(broker.time, |(since, _)| *since);
            let led = known.map_or_else(|| self.open(name, &exists, since, context), Ok);
            let led = led.and_then(|mut led| {
                let own = metadata.settings_of(TOPIC_RESOURCE, name.topic());
                let has = |setting| own.is_some_and(|own| is_on(own, setting));
                led.is_served = has("remote.storage.enable");
                led.is_tiered = led.is_served && !has("remote.log.copy.disable");
                led.is_compacted = own.is_some_and(is_compacted);
                led.offsets = offsets.clone();
                self.check_history(&mut led, broker.time).map(|()| led)
            });
            match led {
                Ok(led) => _ = self.led.insert(name.clone(), led),
                Err(error) => _ = self.failing.insert(name.clone(), (since, error)),
            }
        }
        self.led.values().any(|led| led.can_resume(broker.time))
    }

    fn open(
        &self,
        name: &TopicPartition,
        exists: &dyn Fn(&TopicIdPartition) -> bool,
        since: i64,
        context: &BrokerContext,
    ) -> Result<LedLog> {
        let tail = self.directories.open(name, exists)?;
        Ok(LedLog {
            visits: Visits::new(&context.segue, tail.folder().partition()),
            tail,
            offsets: 0..0,
            is_served: false,
            is_tiered: false,
            is_compacted: false,
            is_resumed: false,
            waits: false,
            opened: context.now(),
            since,
        })
    }

    /// After any election, another broker may have led the partition for a while.
    fn check_history(&mut self, led: &mut LedLog, now: i64) -> Result<()> {
        let epoch = led.tail.history()?.latest_epoch();
        let own = self.states.get(led.partition());
        led.is_resumed = own.is_some_and(|own| own.history.latest_epoch() == epoch);
        if own.is_none() && epoch <= Some(0) && self.has_resumed && led.can_resume(now) {
            self.go_on(led, None)?;
        }
        Ok(())
    }

    /// Lets each new leader go on from `stored`, the state of the whole cluster.
    pub(super) fn resume(&mut self, stored: &LogStates, now: i64) {
        self.has_resumed = true;
        for (name, mut led) in std::mem::take(&mut self.led) {
            let resumed = if led.can_resume(now) {
                let before = stored.get(led.partition());
                self.go_on(&mut led, before)
            } else {
                Ok(())
            };
            match resumed {
                Ok(()) => _ = self.led.insert(name, led),
                Err(error) => _ = self.failing.insert(name, (led.since, error)),
            }
        }
    }

    fn go_on(&mut self, led: &mut LedLog, stored: Option<&LogState>) -> Result<()> {
        let history = led.tail.history()?.clone();
        let start = led.offsets.start;
        let known = [stored, self.states.get(led.partition())]
            .into_iter()
            .flatten();
        let known = known.max_by_key(|log| log.rank()).cloned();
        if known
            .as_ref()
            .is_some_and(|log| log.history.latest_epoch() > history.latest_epoch())
        {
            return Err(Error::new(
                ErrorKind::Diverged,
                "the backup has a later leader's log",
            ));
        }
        // Its closed files may be in the bucket already. After a restore, they may be there as another cleaner left them.
        let has_closed = led
            .tail
            .bases()
            .last()
            .is_some_and(|active| *active > start);
        led.waits = has_closed && known.as_ref().is_none_or(|log| log.as_of.is_none());
        let mut log = known.unwrap_or(LogState {
            offsets: start..start,
            history: history.clone(),
            ..LogState::default()
        });
        log.follow(&history, start);
        log.is_current = false;
        self.states.insert(led.partition().clone(), log);
        led.is_resumed = true;
        Ok(())
    }

    /// Moves a partition on over what its segments have.
    pub(super) fn advance(&mut self, name: &TopicPartition, stored: &SegmentCover, now: i64) {
        let Some(led) = self
            .led
            .get_mut(name)
            .filter(|led| *led.partition() == stored.partition)
        else {
            return;
        };
        led.waits = false;
        let log = self.states.get_mut(&stored.partition);
        let Some(log) =
            log.filter(|log| log.history.latest_epoch() == stored.history.latest_epoch())
        else {
            return;
        };
        // Replicas of a compacted log can differ on where an epoch starts. The segments' word holds.
        if log
            .history
            .first_difference(&stored.history, log.offsets.start..i64::MAX)
            .is_some()
        {
            log.history = stored.history.clone();
        }
        log.offsets.end = log.offsets.end.max(log.offsets.start);
        loop {
            let end = log.offsets.end;
            log.offsets.end = stored.offsets.get(&end).map_or(end, |stretch| stretch.end);
            // What is neither in the bucket nor on the disk any more is a hole, and must not hold back the rest.
            let lost = log.offsets.end..stored.first_file.max(log.offsets.end);
            let Some(lost) = stored
                .offsets
                .gaps(&lost)
                .next()
                .filter(|lost| !lost.is_empty())
            else {
                return;
            };
            log.offsets.end = lost.end;
            miss(&mut self.missed, &stored.partition, lost, now);
        }
    }

    /// Reads what the logs have gained by `now`, the time of the broker's report. Also returns whether there is more.
    pub(super) fn pack(&mut self, now: i64) -> (Draft, bool) {
        let mut all = Vec::from_iter(self.led.iter_mut().filter(|(_, led)| led.is_resumed));
        let behind = |led: &LedLog| {
            self.states
                .get(led.partition())
                .map(|log| led.offsets.end - log.offsets.end)
        };
        // Each gets an equal share of the room that those with less to say have left.
        all.sort_by_cached_key(|(name, led)| (behind(led), (*name).clone()));
        let mut draft = Draft::default();
        let mut has_more = false;
        let mut failed = Vec::new();
        for (left, (name, led)) in (1..=all.len()).rev().zip(all) {
            let Some(log) = self.states.get_mut(led.partition()) else {
                continue;
            };
            let start = log.offsets.start.max(led.offsets.start);
            if log.offsets.end < start && log.as_of.is_some() {
                miss(
                    &mut self.missed,
                    led.partition(),
                    log.offsets.end..start,
                    now,
                );
            }
            log.offsets = start..log.offsets.end.max(start);
            let until =
                draft.body.len() + PACK_BYTES.saturating_sub(draft.body.len()).div_ceil(left);
            match read(led, log, &mut draft, until, now) {
                Ok(()) if log.offsets.end >= led.offsets.end && !led.waits => {
                    (log.as_of, log.is_current) = (Some(now), true)
                }
                Ok(()) => has_more |= !led.waits,
                Err(error) => failed.push((
                    name.clone(),
                    (now.min(led.since.max(log.as_of.unwrap_or(0))), error),
                )),
            }
        }
        for (name, failure) in failed {
            self.led.remove(&name);
            self.failing.insert(name, failure);
        }
        (draft, has_more)
    }

    /// All that its partitions had by this time is packed.
    pub(super) fn complete_to(&self, now: i64) -> i64 {
        let as_of = |led: &LedLog| {
            let known = self.states.get(led.partition());
            known.and_then(|log| log.as_of).unwrap_or(led.since)
        };
        let failing = self.failing.values().map(|(since, _)| *since);
        self.led
            .values()
            .map(as_of)
            .chain(failing)
            .fold(now, i64::min)
    }
}

/// Adds a log's next batches to `draft`, while that has fewer than `until` bytes.
fn read(
    led: &mut LedLog,
    log: &mut LogState,
    draft: &mut Draft,
    until: usize,
    now: i64,
) -> Result<()> {
    let rest = log.offsets.end..led.offsets.end;
    if rest.is_empty() {
        led.waits &= log.as_of.is_none();
        return Ok(());
    }
    // A long way behind, whole files are quicker, and go up only once.
    led.waits |= !led.is_tiered && led.tail.closed_after(rest.start) > PACK_BYTES as u64;
    if led.waits {
        return Ok(());
    }
    let partition = led.partition().clone();
    let mut packed = rest.start;
    let mut add = |draft: &mut Draft, end: i64, batch: &[u8]| {
        for (epoch, run) in log.history.runs(packed..end) {
            let bytes = if run.end == end { batch } else { &[] };
            draft.add(&partition, epoch, run, bytes, now);
        }
        packed = end;
    };
    let extents = draft.head.extents.len();
    let bytes = draft.body.len();
    let reached = led.tail.read(rest, led.is_tiered, |batch| {
        let has_room = draft.body.len() < until;
        if has_room {
            add(draft, batch.next_offset(), batch.bytes());
        }
        has_room
    });
    let reached = reached.inspect_err(|_| {
        draft.head.extents.truncate(extents);
        draft.body.truncate(bytes);
    })?;
    add(draft, reached.offset, &[]);
    (log.offsets.end, led.waits) = (reached.offset, reached.is_stuck);
    Ok(())
}

fn miss(all: &mut Vec<Missed>, partition: &TopicIdPartition, offsets: Range<i64>, time: i64) {
    let first = offsets.start;
    let last = offsets.end - 1;
    tracing::warn!(%partition, "offsets {first} to {last} were deleted before they were backed up");
    ::metrics::counter!(metrics::BACKUP_MISSED).increment((last - first + 1).unsigned_abs());
    let partition = partition.clone();
    all.push(Missed {
        partition,
        offsets,
        time,
    });
    all.drain(..all.len().saturating_sub(MISSED));
}
