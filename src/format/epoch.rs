//! The leader epoch history: which leader wrote which offsets.
//!
//! An epoch has one leader, so two logs that give an offset the same epoch hold the same record
//! there. That makes histories enough to find a fork without reading any data. A history does not
//! know where its log ends: the last epoch runs on without limit.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Position, text};
use crate::{Error, Result};

/// The epochs of a log, each with the offset at which it starts.
///
/// It is immutable and cheap to clone, and is serialized as a list of `[epoch, start]` pairs.
///
/// ```
/// use segue::format::EpochHistory;
///
/// let history = EpochHistory::new([(2, 10), (5, 40)])?;
/// assert_eq!(history.epoch_at(39), Some(2));
/// assert_eq!(history.end_of_epoch(4, 120), Some((2, 40)));
/// # Ok::<(), segue::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct EpochHistory(Arc<[(i32, i64)]>);

impl EpochHistory {
    /// Makes a history of `(epoch, start offset)` pairs. An epoch that starts where the next one
    /// does had no writes.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless epochs rise, starts never fall, and
    /// neither is negative.
    pub fn new(entries: impl IntoIterator<Item = (i32, i64)>) -> Result<Self> {
        let entries: Arc<[(i32, i64)]> = entries.into_iter().collect();
        let mut previous = (-1, 0);
        for &(epoch, start) in entries.iter() {
            if epoch <= previous.0 || start < previous.1 {
                return Err(Error::invalid(format!(
                    "epoch {epoch} at offset {start} is out of order: in an epoch history, epochs \
                     rise, start offsets never fall, and neither is negative"
                )));
            }
            previous = (epoch, start);
        }
        Ok(Self(entries))
    }

    /// This history after a leader has begun `epoch` at `start`. Epochs that started later are dropped,
    /// since the log was cut back to there. If `epoch` is the latest already, nothing changes.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `epoch` is older than the latest.
    pub fn with_epoch(&self, epoch: i32, start: i64) -> Result<Self> {
        match self.latest_epoch() {
            Some(latest) if latest == epoch => Ok(self.clone()),
            Some(latest) if latest > epoch => Err(Error::invalid(format!(
                "epoch {epoch} cannot begin after epoch {latest}"
            ))),
            _ => Self::new(
                self.truncated(start)
                    .0
                    .iter()
                    .copied()
                    .chain([(epoch, start)]),
            ),
        }
    }

    /// This history after its log was cut back to end at `offset`.
    #[must_use]
    pub fn truncated(&self, offset: i64) -> Self {
        self.through(offset, -1)
    }

    /// The `(epoch, start offset)` pairs, oldest first.
    pub fn entries(&self) -> &[(i32, i64)] {
        &self.0
    }

    /// Whether it has no epoch.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first offset that it describes.
    pub fn start(&self) -> Option<i64> {
        self.0.first().map(|&(_, start)| start)
    }

    /// The newest epoch, which may have no writes yet.
    pub fn latest_epoch(&self) -> Option<i32> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    /// The epoch that owns `offset`, or `None` below the [start](Self::start).
    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.owner(offset).map(|index| self.0[index].0)
    }

    /// Where `epoch` ends, as Kafka answers a follower: the newest epoch that is not after it, and
    /// the offset after that epoch's last.
    ///
    /// The latest epoch ends at `log_end`. One older than the whole history is answered with itself
    /// and the history's start. A negative epoch, or one after the latest, has no answer.
    pub fn end_of_epoch(&self, epoch: i32, log_end: i64) -> Option<(i32, i64)> {
        if !(0..=self.latest_epoch()?).contains(&epoch) {
            return None;
        }
        let (through, after) = self.0.split_at(self.0.partition_point(|e| e.0 <= epoch));
        Some((
            through.last().map_or(epoch, |&(found, _)| found),
            after.first().map_or(log_end, |&(_, start)| start),
        ))
    }

    /// The position of a reader that has read this log up to, but not including, `offset`.
    pub fn position_at(&self, offset: i64) -> Position {
        let epoch = self.epoch_at(offset.saturating_sub(1));
        Position { offset, epoch }
    }

    /// Each epoch that owns offsets in `range`, with those offsets, in order.
    pub(crate) fn runs(
        &self,
        range: Range<i64>,
    ) -> impl DoubleEndedIterator<Item = (i32, Range<i64>)> {
        let first = self.owner(range.start).unwrap_or(0);
        let after = self.0.partition_point(|&(_, start)| start < range.end);
        (first..after).filter_map(move |index| {
            let (epoch, start) = self.0[index];
            let end = self.0.get(index + 1).map_or(range.end, |next| next.1);
            let run = start.max(range.start)..end.min(range.end);
            (!run.is_empty()).then_some((epoch, run))
        })
    }

    /// The history of the offsets in `range` alone.
    pub(crate) fn slice(&self, range: Range<i64>) -> Self {
        let entries = self.runs(range).map(|(epoch, run)| (epoch, run.start));
        Self(entries.collect())
    }

    /// The entries that start below `offset`, and any others up to `epoch`.
    pub(crate) fn through(&self, offset: i64, epoch: i32) -> Self {
        let kept = self
            .0
            .partition_point(|entry| entry.1 < offset || entry.0 <= epoch);
        Self(self.0[..kept].into())
    }

    /// The first offset in `range` that both histories describe and give different epochs.
    pub(crate) fn first_difference(&self, other: &Self, range: Range<i64>) -> Option<i64> {
        let shared = range.start.max(self.start()?).max(other.start()?)..range.end;
        let mut pairs = self.runs(shared.clone()).zip(other.runs(shared));
        pairs.find_map(|((our_epoch, ours), (their_epoch, theirs))| {
            if our_epoch == their_epoch {
                (ours.end != theirs.end).then_some(ours.end.min(theirs.end))
            } else {
                Some(ours.start)
            }
        })
    }

    /// `newer`, preceded by what this history knows of the offsets below its start.
    pub(crate) fn extended(&self, newer: &Self) -> Self {
        let Some(&(first_epoch, first_start)) = newer.0.first() else {
            return self.clone();
        };
        let kept = self
            .0
            .partition_point(|&(epoch, start)| start < first_start && epoch <= first_epoch);
        if kept == 0 {
            return newer.clone();
        }
        let mut entries = [&self.0[..kept], &newer.0[..]].concat();
        entries.dedup_by_key(|entry| entry.0);
        Self(entries.into())
    }

    /// Where the latest epoch starts.
    pub(crate) fn latest_start(&self) -> Option<i64> {
        self.0.last().map(|entry| entry.1)
    }

    /// The newest epoch that both have. An epoch has one leader, so their logs share all before it.
    pub(crate) fn last_shared_epoch(&self, other: &Self) -> Option<i32> {
        let mut epochs = self.0.iter().rev().map(|entry| entry.0);
        epochs.find(|epoch| other.0.binary_search_by_key(epoch, |e| e.0).is_ok())
    }

    /// The entries of the epochs after `epoch`.
    pub(crate) fn after(&self, epoch: i32) -> &[(i32, i64)] {
        &self.0[self.0.partition_point(|entry| entry.0 <= epoch)..]
    }

    /// The offset up to which a log with this history is part of `live`. `None` if all of it is, as
    /// far as `live` knows: that may also be the older of the two.
    pub(crate) fn leaves(&self, live: &Self) -> Option<i64> {
        let latest = self.latest_epoch()?;
        let (_, live_goes_on) = *live.after(latest).first()?;
        let Some(shared) = self.last_shared_epoch(live) else {
            let difference = self.first_difference(live, 0..live_goes_on);
            return Some(difference.unwrap_or(live_goes_on));
        };
        let own_epochs = [self, live].map(|history| history.after(shared).first());
        own_epochs.into_iter().flatten().map(|entry| entry.1).min()
    }

    /// The branch of `other`, with this history's start offsets for the epochs that they share.
    ///
    /// Replicas of a compacted log can disagree on those, since a follower learns epochs from the
    /// batches that are left. That is no fork.
    pub(crate) fn continued_by(&self, other: &Self) -> Self {
        match self.last_shared_epoch(other) {
            Some(shared) => self.continued_after(shared, other),
            None => self.extended(other),
        }
    }

    /// This history up to `epoch`, and then the later epochs of `other`.
    pub(crate) fn continued_after(&self, epoch: i32, other: &Self) -> Self {
        let later = other.after(epoch);
        let is_kept = |entry: &&(i32, i64)| {
            entry.0 <= epoch && later.first().is_none_or(|next| entry.1 <= next.1)
        };
        let entries = self.0.iter().take_while(is_kept).chain(later);
        other.extended(&Self(entries.copied().collect()))
    }

    /// Reads a `leader-epoch-checkpoint`.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let entries = text::parse_checkpoint(bytes, |[epoch, start]: [&str; 2]| {
            Some((epoch.parse::<i32>().ok()?, start.parse::<i64>().ok()?))
        })?;
        Self::new(entries).map_err(|error| Error::corrupt(error.to_string()))
    }

    /// Writes a `leader-epoch-checkpoint`.
    pub(crate) fn encode(&self) -> Bytes {
        let rows = self.0.iter();
        text::encode_checkpoint(rows.map(|(epoch, start)| format!("{epoch} {start}")))
    }

    /// The index of the entry that owns `offset`.
    fn owner(&self, offset: i64) -> Option<usize> {
        let after = self.0.partition_point(|&(_, start)| start <= offset);
        after.checked_sub(1)
    }
}

impl PartialEq for EpochHistory {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Eq for EpochHistory {}

impl fmt::Debug for EpochHistory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.iter().copied()).finish()
    }
}

impl Serialize for EpochHistory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.entries().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for EpochHistory {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Vec::<(i32, i64)>::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;
    use crate::format::testing::seeded;

    fn history(entries: &[(i32, i64)]) -> EpochHistory {
        EpochHistory::new(entries.iter().copied()).unwrap()
    }

    #[test]
    fn an_epoch_ends_where_kafka_says() {
        let history = history(&[(2, 10), (5, 40), (7, 90)]);
        let end = |epoch| history.end_of_epoch(epoch, 120);
        assert_eq!(end(7), Some((7, 120)));
        assert_eq!(end(5), Some((5, 90)));
        assert_eq!(end(4), Some((2, 40)));
        assert_eq!(end(1), Some((1, 10)));
        assert_eq!((end(8), end(-1)), (None, None));
        assert_eq!(EpochHistory::default().end_of_epoch(0, 0), None);
    }

    #[test]
    fn an_epoch_without_writes_owns_no_offset() {
        let history = history(&[(1, 5), (2, 10), (3, 10)]);
        assert_eq!(history.epoch_at(10), Some(3));
        assert_eq!(history.position_at(5), Position::at(5));
        assert_eq!(history.position_at(10), Position::new(10, 1));
        assert_eq!(history.slice(7..20).entries(), [(1, 7), (3, 10)]);
    }

    #[test]
    fn disorder_is_refused_however_it_arrives() {
        for entries in [
            [(1, 0), (1, 5)],
            [(1, 5), (2, 4)],
            [(-1, 0), (0, 0)],
            [(0, -1), (1, 0)],
        ] {
            let error = EpochHistory::new(entries).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            let json = serde_json::to_string(&entries).unwrap();
            assert!(serde_json::from_str::<EpochHistory>(&json).is_err());
        }
        let error = EpochHistory::parse(b"0\n2\n1 5\n2 4\n").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt);
    }

    #[test]
    fn stored_forms_are_kafkas_checkpoint_and_a_list_of_pairs() {
        let history = history(&[(0, 0), (2, 17)]);
        assert_eq!(history.encode(), "0\n2\n0 0\n2 17\n");
        assert_eq!(serde_json::to_string(&history).unwrap(), "[[0,0],[2,17]]");
        assert!(EpochHistory::parse(b"").unwrap().is_empty());
    }

    #[test]
    fn extending_keeps_the_past_and_drops_a_dead_branch() {
        let old = history(&[(0, 0), (1, 50), (2, 90)]);
        let extended = |newer: &[(i32, i64)]| old.extended(&history(newer));
        let forked = extended(&[(1, 60), (3, 80)]);
        assert_eq!(forked.entries(), [(0, 0), (1, 50), (3, 80)]);
        assert_eq!(extended(&[(4, 0)]).entries(), [(4, 0)]);
        assert_eq!(extended(&[]), old);
    }

    fn histories() -> impl Strategy<Value = EpochHistory> {
        vec((1..3_i32, 0..5_i64), 0..6).prop_map(|steps| {
            let mut entry = (-1, 0);
            let entries = steps.into_iter().map(|(epochs, offsets)| {
                entry = (entry.0 + epochs, entry.1 + offsets);
                entry
            });
            EpochHistory::new(entries).unwrap()
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn runs_agree_with_single_offsets(a in histories(), from in -2..25_i64, to in -2..25_i64) {
            let expected: Vec<_> = (from..to).filter_map(|o| Some((a.epoch_at(o)?, o))).collect();
            let found: Vec<_> = a
                .runs(from..to)
                .flat_map(|(epoch, run)| run.map(move |offset| (epoch, offset)))
                .collect();
            prop_assert_eq!(found, expected);
        }

        #[test]
        fn the_first_difference_is_the_one_a_scan_finds(
            a in histories(),
            b in histories(),
            from in -2..25_i64,
            to in -2..25_i64,
        ) {
            let differs = |&o: &i64| a.epoch_at(o).zip(b.epoch_at(o)).is_some_and(|(x, y)| x != y);
            prop_assert_eq!(a.first_difference(&b, from..to), (from..to).find(differs));
        }

        #[test]
        fn an_extension_is_valid_and_agrees_with_the_newer(a in histories(), b in histories()) {
            let extended = a.extended(&b);
            prop_assert_eq!(extended.first_difference(&b, 0..100), None);
            prop_assert_eq!(EpochHistory::parse(&extended.encode()).unwrap(), extended);
        }
    }
}
