//! What retention deletes. It is a function of a policy, a snapshot, the cursors and a time, with no I/O and
//! no clock.

use std::time::{Duration, UNIX_EPOCH};

use super::retention::{Hold, Retention, RetentionPolicy};
use super::runner::Garbage;
use crate::log::snapshot::{Part, Snapshot};
use crate::storage::{Mark, RemoteLogSegmentMetadata as Segment, SegmentState};

/// An object with no manifest that lies below the start is deleted at this age. No upload takes as long.
const ORPHAN_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Default)]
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
    let (cut, next) = cut_by_limits(policy, snapshot, now);
    // Only whole segments go, so the log starts with the first that reaches past the cut.
    let start_for = |cut: i64| {
        let kept = snapshot
            .segments()
            .map(|s| snapshot.live(s))
            .find(|l| !l.is_empty() && l.end > cut);
        kept.map_or(log.end, |live| live.start)
            .min(cut)
            .max(log.start)
    };
    let mut expiry = Expiry {
        start: start_for(cut),
        next,
        ..Expiry::default()
    };
    // A cursor that is below the start is lost already, and one on a dead branch will go back to the fork.
    let holds = holds.iter().filter(|hold| hold.offset >= log.start);
    let needs = holds.map(|hold| {
        (
            hold.history
                .leaves(snapshot.history())
                .unwrap_or(i64::MAX)
                .min(hold.offset),
            hold,
        )
    });
    let mut cut = cut;
    if let Some((needed, hold)) = needs.min_by_key(|(needed, _)| *needed) {
        cut = cut.min(needed);
        if start_for(cut) < expiry.start {
            expiry.start = start_for(cut);
            expiry.held_by = Some(format!("{} has yet to read offset {needed}", hold.name));
        }
    }
    let start = expiry.start;

    let has_live = snapshot
        .segments()
        .any(|segment| !snapshot.live(segment).is_empty());
    let is_old = |segment| {
        policy
            .older_than(now)
            .is_some_and(|time| age_counts_from(segment) < time)
    };
    let is_expired = |segment| match (Segment::state(segment), snapshot.live(segment)) {
        (SegmentState::CopyStarted, _) => segment.end_offset() < start,
        (SegmentState::DeleteStarted, _) => true,
        // One that ends by the cut has nothing that the first kept one lacks, except its cleaning.
        (_, live) if !live.is_empty() => {
            live.end <= start || (live.end <= cut && !segment.is_compacted())
        }
        // A dead branch goes when the live one beside it does or, if there is none, by its own age.
        _ if segment.start_offset() < start.max(cut.min(log.end)) => true,
        _ if has_live => start == log.end,
        _ => segment.start_offset() < cut || is_old(segment),
    };
    let garbage = &mut expiry.garbage;
    garbage
        .segments
        .extend(snapshot.segments().filter(|s| is_expired(*s)).cloned());
    // With no record, only the newest segment's history says which are dead, so those go first.
    garbage.segments.sort_by_cached_key(|segment| {
        let (live, epoch) = (
            snapshot.live(segment),
            segment.leader_epochs().latest_epoch(),
        );
        (
            (!live.is_empty()).then_some(live.end),
            live.end == segment.offsets().end,
            epoch,
        )
    });

    let contents = &snapshot.contents;
    for (key, damage) in contents.damage() {
        // An unreadable segment is known to end by the start only if another begins by then.
        let is_passed =
            || start == log.end || contents.starting(key.start + 1..start + 1).next().is_some();
        if damage.part == Part::Manifest && key.start < start && is_passed() {
            garbage.unreadable.push(*key);
        }
    }
    let abandoned =
        UNIX_EPOCH + Duration::from_millis(now.unsigned_abs()).saturating_sub(ORPHAN_AGE);
    let orphans = contents
        .orphans
        .iter()
        .filter(|o| o.start_offset < start && o.object.modified < abandoned);
    garbage.orphans.extend(orphans.cloned());
    garbage
        .marks
        .extend(contents.marks.iter().filter(|mark| match mark {
            Mark::First(offset) | Mark::Break(offset) | Mark::Accepted { end: offset, .. } => {
                *offset < start
            }
            Mark::Derived => false,
        }));
    expiry
}

/// The offset below which the policy lets segments go, and the time until that rises.
fn cut_by_limits(
    policy: &RetentionPolicy,
    snapshot: &Snapshot,
    now: i64,
) -> (i64, Option<Duration>) {
    let start = snapshot.offsets().start;
    if let Some(Retention::BelowOffset(offset)) = policy.rule {
        return (offset, None);
    }
    let mut reached = start;
    let live = snapshot.segments().filter_map(|segment| {
        let live = Some(snapshot.live(segment)).filter(|live| !live.is_empty())?;
        // Offsets that are dead, or also in an earlier segment, do not count towards the log's size.
        let own = (live.end - live.start.max(reached)).max(0);
        reached = reached.max(live.end);
        let share = own as f64 / (segment.offsets().end - segment.start_offset()) as f64;
        Some((
            live,
            (segment.size() as f64 * share) as u64,
            age_counts_from(segment),
        ))
    });
    let live = Vec::from_iter(live);
    // The age of a segment that has lost its manifest is not known.
    let holes = snapshot
        .holes()
        .into_iter()
        .filter(|hole| hole.is_damage)
        .map(|hole| hole.offsets.start);
    let is_unreadable = |at: &i64| !live.iter().any(|(offsets, ..)| offsets.contains(at));
    let ageless = holes.filter(is_unreadable).min().unwrap_or(i64::MAX);

    let (mut cut, mut newer) = (start, live.iter().map(|(_, size, _)| size).sum::<u64>());
    for (offsets, size, time) in live {
        newer -= size;
        let left = policy
            .older_than(now)
            .filter(|_| offsets.start < ageless)
            .map(|limit| time.saturating_sub(limit));
        if left.is_none_or(|left| left >= 0) && policy.bytes.is_none_or(|bytes| newer < bytes) {
            let next =
                left.map(|left| Duration::from_millis(left.unsigned_abs().saturating_add(1)));
            return (cut.min(offsets.start), next);
        }
        cut = cut.max(offsets.end);
    }
    (cut, None)
}

/// The time that a segment's age counts from. No record is newer than the upload, whatever its timestamp.
fn age_counts_from(segment: &Segment) -> i64 {
    match (segment.max_timestamp(), segment.event_timestamp()) {
        (..0, tiered) => tiered,
        (newest, ..=0) => newest,
        (newest, tiered) => newest.min(tiered),
    }
}
