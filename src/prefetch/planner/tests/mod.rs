//! Steps the planner by hand and from seeds, with no runtime.

mod invariants;
mod repeats;

use std::collections::BTreeMap;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::ErrorKind;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn segment(number: u64, size: u64) -> RemoteLogSegmentMetadata {
    RemoteLogSegmentMetadata::plain(&number.to_string(), size)
}

/// A planner, and the requests that it has in flight.
struct Rig {
    planner: Planner,
    now: Time,
    requests: Vec<(RequestId, RemoteLogSegmentMetadata, Range<u64>)>,
    cached: Vec<ChunkId>,
    /// Whether to check the invariants after every step.
    checks: bool,
}

impl Rig {
    fn new(budget: u64, across: bool) -> Self {
        Self {
            planner: Planner::new(budget, across),
            now: Time::ZERO,
            requests: Vec::new(),
            cached: Vec::new(),
            checks: true,
        }
    }

    fn settle(&mut self) {
        for action in self.planner.take_actions() {
            match action {
                Action::Start {
                    request,
                    segment,
                    range,
                } => self.requests.push((request, segment, range)),
                Action::Cancel(id) => self.requests.retain(|request| request.0 != id),
                Action::Unpin { chunk, .. } => self.cached.push(chunk),
                Action::Pin(chunk) | Action::Free(chunk) => {
                    self.cached.retain(|other| *other != chunk)
                }
                Action::Split { .. }
                | Action::Wake(_)
                | Action::Warm { .. }
                | Action::Resolve { .. } => {}
            }
        }
        if self.checks {
            invariants::check(self);
        }
    }

    fn open(
        &mut self,
        segment: &RemoteLogSegmentMetadata,
        hint: Option<&RemoteLogSegmentMetadata>,
        start: u64,
        end: Option<u64>,
    ) -> (ReaderId, Place) {
        let fetch = Fetch {
            segment,
            hint,
            successors: None,
            range: start..end.unwrap_or(segment.size()),
            bounded: end.is_some(),
        };
        let opened = self.planner.open(&fetch).unwrap();
        self.settle();
        opened
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.planner.observe(self.now, self.planner.link.throttling);
        self.planner.tick();
        self.settle();
    }

    /// Delivers up to `bytes` to the request at `index`.
    fn deliver(&mut self, index: usize, bytes: u64) {
        let (id, _, range) = &mut self.requests[index];
        let id = *id;
        let bytes = bytes.min(range.end - range.start);
        range.start += bytes;
        self.requests.retain(|request| !request.2.is_empty());
        self.planner.arrived(id, bytes);
        self.settle();
    }

    /// Completes the requests that are in flight now.
    fn complete(&mut self) {
        for (id, ..) in self.requests.clone() {
            if let Some(index) = self.requests.iter().position(|request| request.0 == id) {
                self.deliver(index, u64::MAX);
            }
        }
    }

    /// Takes one piece, if there is one.
    fn poll(&mut self, reader: ReaderId) -> Result<Option<Range<u64>>> {
        let next = self.planner.next(reader);
        if let Next::Bytes(chunk, range) = &next {
            self.planner
                .consumed(reader, *chunk, range.end - range.start);
        }
        self.settle();
        match next {
            Next::Bytes(_, range) => Ok(Some(range)),
            Next::Wait => Ok(None),
            Next::Failed(error) => Err(error),
        }
    }

    /// Reads up to `end`. Whenever the reader has to wait, 20 ms pass and all requests complete.
    fn read(&mut self, reader: ReaderId, end: u64) {
        loop {
            match self.poll(reader).unwrap() {
                Some(range) if range.end >= end => return,
                Some(_) => {}
                None => {
                    self.pass(Duration::from_millis(20));
                    self.complete();
                }
            }
        }
    }

    /// A rig whose planner has measured requests at 20 ms, and has some hedge budget.
    fn warmed_up() -> Self {
        let mut rig = Self::new(8 * MIB, true);
        let (reader, _) = rig.open(&segment(0, 64 * MIB), None, 0, None);
        rig.read(reader, 64 * MIB);
        rig.planner.close(reader);
        rig
    }
}

#[test]
fn a_lone_bounded_fetch_downloads_only_its_range() {
    let mut rig = Rig::new(64 * MIB, true);
    let (reader, _) = rig.open(
        &segment(0, 16 * MIB),
        Some(&segment(1, MIB)),
        500,
        Some(9000),
    );
    assert_eq!(rig.requests[0].2, 500..9000);
    rig.read(reader, 9000);
    assert_eq!(rig.planner.stats().requests, 1);
}

#[test]
fn the_window_crosses_the_border_only_in_mode_across() {
    for across in [true, false] {
        let mut rig = Rig::new(64 * MIB, across);
        let first = segment(0, 4 * MIB);
        let second = segment(1, 4 * MIB);
        let (reader, _) = rig.open(&first, Some(&second), 0, None);
        rig.read(reader, 4 * MIB);
        rig.planner.close(reader);
        let started = !rig.planner.chunks.of_segment(second.key()).is_empty();
        assert_eq!(started, across);
        assert_eq!(rig.open(&second, None, 0, None), (reader, Place::Border));
    }
}

#[test]
fn two_readers_in_one_segment_are_told_apart_by_position() {
    let mut rig = Rig::new(64 * MIB, true);
    let log = segment(0, 64 * MIB);
    let readers = [0, 32 * MIB].map(|start| {
        let (reader, _) = rig.open(&log, None, start, None);
        rig.read(reader, start + MIB);
        rig.planner.close(reader);
        reader
    });
    assert_eq!(
        rig.open(&log, None, 33 * MIB - KIB, None),
        (readers[1], Place::Inside)
    );
    assert_eq!(
        rig.open(&log, None, MIB - KIB, None),
        (readers[0], Place::Inside)
    );
    assert_eq!(rig.open(&log, None, 16 * MIB, None).1, Place::Seek);
}

#[test]
fn a_reader_that_slows_down_loses_its_far_chunks_to_a_fast_one() {
    let mut rig = Rig::new(64 * MIB, true);
    let (slow, _) = rig.open(&segment(0, 4096 * MIB), None, 0, None);
    rig.read(slow, 100 * MIB);
    let held = |rig: &Rig, id| rig.planner.readers.get(id).unwrap().held_bytes;
    for _ in 0..20 {
        rig.complete();
        rig.pass(Duration::from_millis(300));
        rig.poll(slow).unwrap().unwrap();
    }
    assert!(held(&rig, slow) > 48 * MIB);

    let (fast, _) = rig.open(&segment(1, 4096 * MIB), None, 0, None);
    rig.read(fast, 50 * MIB);

    assert!(
        (4 * MIB..=32 * MIB).contains(&held(&rig, slow)),
        "{}",
        held(&rig, slow)
    );
    assert!(rig.poll(slow).unwrap().is_some());
}

#[test]
fn a_large_chunk_is_left_to_the_cache_as_it_is_read() {
    let mut rig = Rig::new(64 * MIB, true);
    let log = segment(0, 4096 * MIB);
    let mut largest = 0;
    for start in (0..40).map(|fetch| fetch * MIB) {
        let (reader, _) = rig.open(&log, None, start.saturating_sub(KIB), None);
        rig.read(reader, start + MIB);
        rig.planner.close(reader);
        rig.pass(Duration::from_millis(50));
        let sizes = rig
            .requests
            .iter()
            .map(|(.., range)| range.end - range.start);
        largest = sizes.fold(largest, u64::max);
        let reader = rig.planner.readers.get(reader).unwrap();
        let behind = reader.held_bytes - reader.ahead(&rig.planner.chunks);
        assert!(behind <= 512 * KIB, "{behind}");
        rig.complete();
    }
    assert!(largest >= 4 * MIB, "{largest}");
}

#[test]
fn a_late_request_is_raced_and_the_loser_is_cancelled() {
    let mut rig = Rig::warmed_up();
    rig.open(&segment(1, MIB), None, 0, Some(MIB));
    rig.pass(Duration::from_millis(25));
    assert_eq!(rig.requests.len(), 1);
    rig.pass(Duration::from_millis(20));
    let hedge = rig.requests[1].0;
    rig.deliver(1, KIB);
    assert_eq!(
        rig.requests
            .iter()
            .map(|request| request.0)
            .collect::<Vec<_>>(),
        [hedge]
    );
}

#[test]
fn a_late_request_is_not_raced_while_its_reader_is_far_from_it() {
    let mut rig = Rig::warmed_up();
    let (reader, _) = rig.open(&segment(1, 64 * MIB), None, 0, None);
    rig.read(reader, 2 * MIB);
    for _ in 0..3 {
        rig.complete();
        rig.pass(Duration::from_millis(300));
        rig.poll(reader).unwrap().unwrap();
    }
    while rig.requests.is_empty() {
        rig.poll(reader).unwrap().unwrap();
    }
    let hedges = rig.planner.stats().hedges;
    rig.pass(Duration::from_millis(200));
    assert_eq!(rig.planner.stats().hedges, hedges);

    while rig.poll(reader).unwrap().is_some() {}
    rig.pass(Duration::from_millis(20));
    assert!(rig.planner.stats().hedges > hedges);
}

#[test]
fn a_crawling_body_is_raced_for_its_missing_suffix_only() {
    let mut rig = Rig::warmed_up();
    rig.open(&segment(1, MIB), None, 0, Some(MIB));
    while rig.requests.len() == 1 {
        assert!(rig.requests[0].2.start < 20 * KIB);
        rig.deliver(0, KIB);
        rig.pass(Duration::from_millis(10));
    }
    assert_eq!(rig.requests[1].2, rig.requests[0].2);
    assert!(rig.requests[1].2.start > 0);
}

#[test]
fn a_throttling_store_gets_demand_but_no_prefetch_and_no_hedge() {
    let mut rig = Rig::warmed_up();
    rig.planner.observe(rig.now, 0.5);
    let before = rig.planner.stats();
    let (reader, _) = rig.open(&segment(1, 16 * MIB), None, 0, None);
    rig.pass(Duration::from_secs(1));
    rig.read(reader, 16 * MIB);
    let after = rig.planner.stats();
    assert_eq!(
        (after.bytes_prefetched, after.hedges),
        (before.bytes_prefetched, before.hedges)
    );
}

#[test]
fn a_full_table_drops_parked_readers_and_refuses_only_open_streams() {
    let mut rig = Rig::new(MIB, true);
    let log = segment(0, 1);
    rig.checks = false;
    let fetch = Fetch {
        segment: &log,
        hint: None,
        successors: None,
        range: 0..1,
        bounded: true,
    };
    let (first, _) = rig.open(&log, None, 0, Some(1));
    assert!((1..crate::limits::READERS).all(|_| rig.planner.open(&fetch).is_ok()));
    assert_eq!(
        rig.planner.open(&fetch).unwrap_err().kind(),
        ErrorKind::LimitExceeded
    );
    rig.planner.close(first);
    assert_eq!(rig.open(&segment(1, 1), None, 0, None).1, Place::Seek);
}

#[test]
fn any_order_of_events_keeps_the_budget_and_lets_every_stream_finish() {
    for seed in 0..300 {
        let outcome = std::panic::catch_unwind(|| churn(&mut SmallRng::seed_from_u64(seed)));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

fn churn(rng: &mut SmallRng) {
    let mut rig = Rig::new(rng.random_range(128 * KIB..8 * MIB), rng.random());
    let unit = rng
        .random_bool(0.3)
        .then(|| rng.random_range(KIB..512 * KIB));
    rig.planner = rig.planner.with_units(Box::new(move |_| unit));
    let log: Vec<_> = (0..4)
        .map(|n| segment(n, rng.random_range(1..3 * MIB)))
        .collect();
    // What each open stream has still to deliver.
    let mut streams: BTreeMap<ReaderId, Range<u64>> = BTreeMap::new();
    let poll = |rig: &mut Rig, streams: &mut BTreeMap<_, Range<u64>>, reader| {
        let left = streams.get_mut(&reader).unwrap();
        match rig.poll(reader) {
            Ok(Some(piece)) => {
                assert!(piece.start == left.start && piece.end <= left.end);
                left.start = piece.end;
            }
            Ok(None) => {}
            Err(_) => left.start = left.end,
        }
        if left.is_empty() {
            streams.remove(&reader);
            rig.planner.close(reader);
        }
    };
    // Where streams were dropped, for later ones to go on from.
    let mut stopped = Vec::new();
    for _ in 0..400 {
        let reader = streams
            .keys()
            .nth(rng.random_range(0..streams.len().max(1)))
            .copied();
        let request = (!rig.requests.is_empty()).then(|| rng.random_range(0..rig.requests.len()));
        let [segment, hint] = [(); 2].map(|()| &log[rng.random_range(0..log.len())]);
        match (rng.random_range(0..20), reader, request) {
            (0..2, _, _) => {
                let start = rng.random_range(0..segment.size()) * rng.random_range(0..2);
                let end = rng
                    .random_bool(0.5)
                    .then(|| rng.random_range(start + 1..=segment.size()));
                let (reader, _) =
                    rig.open(segment, rng.random_bool(0.7).then_some(hint), start, end);
                assert!(
                    streams
                        .insert(reader, start..end.unwrap_or(segment.size()))
                        .is_none()
                );
            }
            (2, Some(reader), _) => {
                let key = rig
                    .planner
                    .readers
                    .get(reader)
                    .unwrap()
                    .route
                    .current()
                    .segment
                    .key();
                let segment = log.iter().find(|segment| segment.key() == key).unwrap();
                stopped.push((segment, streams.remove(&reader).unwrap().start));
                rig.planner.close(reader);
            }
            (13, _, _) if let Some(&(segment, position)) = stopped.last() => {
                let start = u64::saturating_sub(position, rng.random_range(0..20 * KIB));
                let segment: &RemoteLogSegmentMetadata = segment;
                if start < segment.size() {
                    streams.insert(
                        rig.open(segment, None, start, None).0,
                        start..segment.size(),
                    );
                }
                stopped.pop();
            }
            (3, _, Some(request)) => {
                let (id, ..) = rig.requests.remove(request);
                rig.planner
                    .failed(id, &Error::new(ErrorKind::Unavailable, "down"));
            }
            (4, _, _) if rng.random_bool(0.2) => rig.planner.forget(segment.key()),
            (5, _, _) if !rig.cached.is_empty() => rig.planner.evicted(rig.cached[0]),
            (6, _, _) => rig.pass(Duration::from_millis(1 << rng.random_range(0..12))),
            (7..13, _, Some(request)) => rig.deliver(request, rng.random_range(1..MIB)),
            (_, Some(reader), _) => poll(&mut rig, &mut streams, reader),
            _ => {}
        }
        rig.settle();
    }
    for round in 0.. {
        assert!(round < 5000, "streams are stuck: {streams:?}");
        streams
            .clone()
            .into_keys()
            .for_each(|reader| poll(&mut rig, &mut streams, reader));
        rig.settle();
        (0..rig.requests.len().min(1)).for_each(|_| rig.deliver(0, u64::MAX));
        if streams.is_empty() {
            break;
        }
    }
    (0..2).for_each(|_| rig.pass(Duration::from_secs(100)));
    let stats = rig.planner.stats();
    assert_eq!(
        (stats.readers, stats.bytes_pinned, rig.requests.len()),
        (0, 0, 0)
    );
    assert_eq!(rig.planner.next_tick(), None);
}

#[test]
fn streams_that_gave_up_on_a_wait_do_not_keep_others_waiting() {
    let mut rig = Rig::new(4 * MIB, true);
    let mut open = |number| {
        let (reader, _) = rig.open(&segment(number, 64 * MIB), None, 0, None);
        assert_eq!(rig.poll(reader).unwrap(), None);
        reader
    };
    let last = (0..40).map(&mut open).last().unwrap();

    for _ in 0..40 {
        rig.complete();
        if rig.poll(last).unwrap().is_some() {
            return;
        }
        rig.pass(Duration::from_secs(1));
    }
    panic!("it is starved");
}

#[test]
fn a_stream_that_lost_its_chunk_keeps_the_one_that_it_then_asks_for() {
    let mut rig = Rig::new(4 * MIB, true);
    let (paused, _) = rig.open(&segment(0, 64 * MIB), None, 0, None);
    rig.read(paused, 1);
    let (busy, _) = rig.open(&segment(1, 4096 * MIB), None, 0, None);
    rig.read(busy, 400 * MIB);
    rig.pass(Duration::from_secs(10));
    rig.read(busy, 420 * MIB);
    assert!(rig.planner.readers.get(paused).unwrap().held.is_empty());
    rig.planner.forget(segment(0, 64 * MIB).key());
    rig.settle();

    assert_eq!(rig.poll(paused).unwrap(), None);
    rig.complete();
    assert!(rig.poll(paused).unwrap().is_some());
}
