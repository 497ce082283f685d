//! The two plans, with no store and no clock.

use std::ops::Range;
use std::time::Duration;

use super::branch::Branch;
use super::compare::Findings;
use super::expiry::plan_expiry;
use super::plan::{PlannedUpload, plan_upload};
use super::{Hold, Inventory, Outline, RetentionPolicy};
use crate::format::{EpochHistory, Uuid};
use crate::log::Snapshot;
use crate::storage::{RemoteLogSegmentMetadata as Segment, TopicIdPartition};

fn history(epochs: &[(i32, i64)]) -> EpochHistory {
    EpochHistory::new(epochs.iter().copied()).unwrap()
}

/// Segments of ten offsets and 100 bytes, whose newest record's time is their start.
fn stored(starts: &[i64], live: &EpochHistory) -> Snapshot {
    let id = TopicIdPartition::new(Uuid::from_u128(1), "orders", 0).unwrap();
    let add = |all: Snapshot, &at: &i64| {
        let epochs = live.slice(at..at + 10);
        let new = Segment::builder(id.clone(), Uuid::random(), at..=at + 9, 100, epochs);
        all.changed(|contents| contents.insert(new.max_timestamp(at).build().unwrap()))
    };
    let all = starts.iter().fold(Snapshot::empty(id.clone()), add);
    all.under(live)
}

/// The starts of the files in each run, and the offsets that are refused.
fn plan(tiered: &[i64], files: &[i64], cleaned: bool) -> (Vec<Vec<i64>>, Vec<Range<i64>>) {
    let mut local = Inventory::of_history(&history(&[(0, 0)]));
    for &start in files {
        let mut file = Outline::default();
        (file.offsets, file.end, file.has_gaps) = (start..start + 10, start + 10, cleaned);
        local.offsets = files[0]..file.end;
        local.files.push(file);
    }
    let branch = Branch::of(&local, &stored(tiered, &local.history)).unwrap();
    let plan = plan_upload(&local, &branch, &Findings::default(), None);
    let starts = |run: &Vec<_>| run.iter().map(|u: &PlannedUpload| files[u.file]).collect();
    let refused = plan.refused.iter().filter_map(|error| error.offsets());
    (plan.runs.iter().map(starts).collect(), refused.collect())
}

#[test]
fn each_hole_is_filled_by_itself_and_what_is_new_goes_in_order() {
    let (runs, _) = plan(&[0, 20, 40], &[0, 10, 20, 30, 40, 50, 60], false);
    assert_eq!(runs, [vec![10], vec![30], vec![50, 60]]);
}

#[test]
fn a_compacted_file_needs_the_writers_copy_of_all_before_it() {
    assert_eq!(plan(&[0], &[0, 10], true), (vec![vec![10]], vec![]));
    assert_eq!(plan(&[0], &[10, 20], true), (vec![], vec![10..20, 20..30]));
}

#[test]
fn the_first_limit_that_allows_it_expires_a_segment_and_a_cursor_overrules_all() {
    let live = history(&[(0, 0), (1, 15)]);
    let all = RetentionPolicy::default;
    let snapshot = stored(&[0, 10, 20, 30], &live);
    let start = |policy, cursor: Option<(i64, EpochHistory)>| {
        let name = String::new();
        let hold = cursor.map(|(offset, history)| Hold {
            name,
            offset,
            history,
        });
        plan_expiry(&policy, &snapshot, hold.as_slice(), 1000).start
    };
    let aged = || all().max_age(Duration::from_millis(990));
    assert_eq!(start(all(), None), 0);
    assert_eq!(start(aged().max_bytes(300), None), 20);
    assert_eq!(start(aged().max_bytes(100), None), 30);
    assert_eq!(start(all().max_bytes(0), Some((35, live.clone()))), 30);
    let dead = history(&[(0, 0)]);
    assert_eq!(start(all().max_bytes(0), Some((35, dead))), 10);
}
