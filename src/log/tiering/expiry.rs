//! What retention deletes. It is a function of a policy, a snapshot, the cursors and a time, with no I/O and
//! no clock.

use std::time::{Duration, UNIX_EPOCH};

use super::retention::{Hold, RetentionPolicy};
use super::runner::Garbage;
use crate::log::snapshot::{Key, Part, Snapshot};
use crate::storage::{Mark, Orphan, RemoteLogSegmentMetadata as Segment, SegmentState};

/// An object with no manifest that lies below the start is deleted at this age. No upload takes as long.
const ORPHAN_AGE: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Expiry {
    /// Where the log starts afterwards.
    pub(super) start: i64,
    /// Its segments are in an order that leaves a whole log after each delete.
    pub(super) garbage: Garbage,
    /// The cursor without which more would go.
    pub(super) held_by: Option<String>,
    /// The time until the next segment expires, unless the log changes.
    pub(super) next: Option<Duration>,
}

/// `now` is in milliseconds since the Unix epoch.
pub(super) fn plan_expiry(
    policy: &RetentionPolicy,
    snapshot: &Snapshot,
    holds: &[Hold],
    now: i64,
) -> Expiry {
    let log = snapshot.offsets();
    let (mut cut, next) = cut_by_limits(policy, snapshot, now);
    // Only whole segments go, so the log starts with the first that reaches past the cut.
    let start_for = |cut: i64| {
        let mut all = snapshot.segments().map(|segment| snapshot.live(segment));
        let kept = all.find(|live| !live.is_empty() && live.end > cut);
        cut.min(kept.map_or(log.end, |live| live.start))
            .max(log.start)
    };
    // A cursor that is below the start is lost already, and one on a dead branch will go back to the fork.
    let needed = |hold: &&Hold| {
        let fork = hold.history.leaves(snapshot.history());
        hold.offset.min(fork.unwrap_or(i64::MAX))
    };
    let holds = holds.iter().filter(|hold| hold.offset >= log.start);
    let mut held_by = None;
    if let Some(hold) = holds.min_by_key(needed) {
        let name = &hold.name;
        let needed = needed(&hold);
        let is_holding = start_for(needed) < start_for(cut);
        held_by = is_holding.then(|| format!("{name} has yet to read offset {needed}"));
        cut = cut.min(needed);
    }
    let start = start_for(cut);
    let mut garbage = leftovers(snapshot, start, now);

    let has_live = snapshot.segments().any(|s| !snapshot.live(s).is_empty());
    let is_old = |segment| Some(age_counts_from(segment)) < policy.older_than(now);
    let is_expired = |segment| match (Segment::state(segment), snapshot.live(segment)) {
        (SegmentState::CopyStarted, _) => segment.end_offset() < start,
        (SegmentState::DeleteStarted, _) => true,
        // Of two copies, only the one that serves nothing may go: an upload may be deleting that one.
        (_, live) if !live.is_empty() => {
            live.end <= start || (live.end <= cut && !snapshot.serves(segment, start..live.end))
        }
        // A dead branch goes when the live one beside it does or, if there is none, by its own age.
        _ if segment.start_offset() < start.max(cut.min(log.end)) => true,
        _ if has_live => start == log.end,
        _ => segment.start_offset() < cut || is_old(segment),
    };
    garbage.segments = Vec::from_iter(snapshot.segments().filter(|s| is_expired(*s)).cloned());
    // With no record, only the newest segment's history says which are dead, so those go first.
    garbage.segments.sort_by_cached_key(|segment| {
        let live = snapshot.live(segment);
        let epochs = segment.leader_epochs();
        let end = (!live.is_empty()).then_some(live.end);
        (end, live.end > segment.end_offset(), epochs.latest_epoch())
    });
    Expiry {
        start,
        garbage,
        held_by,
        next,
    }
}

/// What lies below `start` and is no sound segment.
pub(super) fn leftovers(snapshot: &Snapshot, start: i64, now: i64) -> Garbage {
    let contents = &snapshot.contents;
    let mut garbage = Garbage::default();
    for (key, damage) in contents.damage().range(Key::within(0..start)) {
        // An unreadable segment is known to end by the start only if another begins by then.
        let is_followed = contents.starting(key.start + 1..start + 1).next().is_some();
        if damage.part == Part::Manifest && (is_followed || start == snapshot.offsets().end) {
            garbage.unreadable.push(*key);
        }
    }
    let old = UNIX_EPOCH + Duration::from_millis(now.unsigned_abs()).saturating_sub(ORPHAN_AGE);
    let is_given_up = start > snapshot.offsets().start || snapshot.lost_start().is_none();
    let is_abandoned =
        |o: &&Orphan| is_given_up && o.start_offset < start && o.object.modified < old;
    garbage.orphans = Vec::from_iter(contents.orphans.iter().filter(is_abandoned).cloned());
    garbage
        .marks
        .extend(contents.marks.iter().filter(|mark| match mark {
            Mark::First(end) | Mark::Break(end) | Mark::Accepted { end, .. } => *end < start,
            Mark::Derived => false,
        }));
    garbage
}

/// The offset below which the policy lets segments go, and the time until that rises.
fn cut_by_limits(
    policy: &RetentionPolicy,
    snapshot: &Snapshot,
    now: i64,
) -> (i64, Option<Duration>) {
    let below = policy.below_offset.unwrap_or(0);
    let mut cut = snapshot.offsets().start;
    let mut live = Vec::new();
    let mut reached = cut;
    let mut newer = 0;
    for segment in snapshot.segments().filter(|s| !snapshot.live(s).is_empty()) {
        // Offsets that are dead, or also in an earlier segment, do not count towards the log's size.
        let offsets = snapshot.live(segment);
        let own = (offsets.end - offsets.start.max(reached)).max(0);
        let share = own as f64 / (segment.offsets().end - segment.start_offset()) as f64;
        let size = (segment.size() as f64 * share) as u64;
        (reached, newer) = (reached.max(offsets.end), newer + size);
        live.push((offsets, size, age_counts_from(segment)));
    }
    // The age of a segment that has lost its manifest is not known.
    let is_known = |at: i64| live.iter().any(|(offsets, ..)| offsets.contains(&at));
    let mut holes = snapshot.holes().into_iter();
    let ageless = holes.find(|hole| hole.is_damage && !is_known(hole.offsets.start));
    let ageless = ageless.map_or(i64::MAX, |hole| hole.offsets.start);

    for (offsets, size, time) in live {
        newer -= size;
        let limit = policy.older_than(now).filter(|_| offsets.start < ageless);
        let left = limit.map(|limit| time.saturating_sub(limit));
        let is_kept =
            left.is_none_or(|left| left >= 0) && policy.bytes.is_none_or(|bytes| newer < bytes);
        if is_kept && offsets.end > below {
            let next = left.map(|left| Duration::from_millis(left.unsigned_abs() + 1));
            return (cut.min(offsets.start).max(below), next);
        }
        cut = cut.max(offsets.end);
    }
    (cut.max(below), None)
}

/// The time that a segment's age counts from. No record is newer than the upload, whatever its timestamp.
fn age_counts_from(segment: &Segment) -> i64 {
    match (segment.max_timestamp(), segment.event_timestamp()) {
        (..0, tiered) => tiered,
        (newest, ..=0) => newest,
        (newest, tiered) => newest.min(tiered),
    }
}
