use std::collections::BTreeSet;
use std::sync::Barrier;

use futures::FutureExt;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::ErrorKind;
use crate::format::{BatchBuilder, Uuid};

fn partition(number: i32) -> TopicIdPartition {
    TopicIdPartition::new(Uuid::from_u128(7), "orders", number).unwrap()
}

fn tracker(start: i64) -> AckTracker {
    AckTracker::new(partition(0), Position::at(start), AckLimits::default())
}

/// A batch with a record at each `x` of `shape`.
fn batch(base: i64, epoch: i32, shape: &str) -> Batch {
    let builder = BatchBuilder::new(base, epoch);
    let builder = shape.chars().fold(builder, |builder, mark| match mark {
        'x' => builder.record(0, None, None),
        _ => builder.skip(1),
    });
    builder.build().unwrap()
}

fn track(acks: &AckTracker, base: i64, epoch: i32, shape: &str) -> BatchKey {
    let batch = batch(base, epoch, shape);
    assert_ne!(acks.track(&batch).unwrap(), Admission::Full);
    acks.key(&batch)
}

#[test]
fn an_acknowledgement_from_before_a_rewind_is_ignored() {
    let acks = tracker(500);
    let dead = track(&acks, 500, 1, "xx");
    acks.seek(Position::new(500, 1));
    assert_eq!(acks.outstanding(), 0);
    let live = track(&acks, 500, 2, "xx");

    assert!(!acks.ack_batch(&dead));
    assert_eq!(acks.ack_records([(&dead, 500), (&dead, 501)]), 0);
    assert_eq!(acks.ack_through(&dead, 501), 0);
    assert_eq!(acks.position(), Position::new(500, 1));
    assert!(acks.ack_batch(&live));
    assert_eq!(acks.position(), Position::new(502, 2));
}

#[test]
fn an_acknowledgement_for_another_partition_is_ignored() {
    let acks = tracker(0);
    let key = track(&acks, 0, 1, "x");
    let other = BatchKey {
        partition: partition(1),
        ..key.clone()
    };
    assert!(!acks.ack_batch(&other) && !acks.is_outstanding(&other));
    assert!(acks.is_outstanding(&key));
}

#[test]
fn a_bulk_acknowledgement_is_as_if_one_by_one() {
    let acks = tracker(0);
    let [a, b, c] = [0, 2, 4].map(|base| track(&acks, base, 1, "xx"));
    let bulk = [(&a, 0), (&a, 1), (&b, 2), (&c, 4), (&c, 5), (&c, 5)];
    assert_eq!(acks.ack_records(bulk), 2);
    assert_eq!((acks.position().offset, acks.outstanding()), (2, 1));
    assert!(acks.ack_record(&b, 3));
    assert_eq!(acks.position().offset, 6);
}

#[test]
fn threads_that_acknowledge_one_batch_complete_it_once() {
    let acks = tracker(0);
    let keys: Vec<_> = (0..200).map(|n| track(&acks, n * 3, 1, "xxx")).collect();
    let barrier = Barrier::new(3);
    let work = |form: usize| {
        let completions = keys.iter().map(|key| {
            let base = key.base_offset;
            barrier.wait();
            match form {
                0 => usize::from(acks.ack_batch(key)),
                1 => acks.ack_records((base..base + 3).map(|offset| (key, offset))),
                _ => acks.ack_through(key, base + 2),
            }
        });
        completions.sum::<usize>()
    };
    let completed: usize = std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|form| scope.spawn(move || work(form)));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    assert_eq!((completed, acks.position().offset), (200, 600));
}

#[test]
fn redelivery_keeps_progress_until_complete_and_then_starts_afresh() {
    let acks = tracker(0);
    let key = track(&acks, 0, 1, "xx");
    assert!(!acks.ack_record(&key, 0));
    track(&acks, 0, 1, "xx");
    assert_eq!(acks.outstanding(), 1);
    assert!(acks.ack_record(&key, 1));

    track(&acks, 0, 1, "xx");
    assert_eq!(acks.position().offset, 2);
    assert!(!acks.ack_record(&key, 1));
    assert!(acks.ack_record(&key, 0));
}

#[test]
fn limits_hold_back_new_batches_but_not_redelivery_or_the_first() {
    for limits in [AckLimits::new(0, u64::MAX), AckLimits::new(usize::MAX, 0)] {
        let acks = AckTracker::new(partition(0), Position::at(0), limits);
        let first = batch(0, 1, "x");
        let second = batch(1, 1, "x");
        assert_eq!(acks.track(&first).unwrap(), Admission::New);
        assert_eq!(acks.track(&second).unwrap(), Admission::Full);
        assert_eq!(acks.track(&first).unwrap(), Admission::Redelivered);

        let room = acks.changed();
        assert!(acks.ack_batch(&acks.key(&first)));
        assert!(room.now_or_never().is_some());
        assert_eq!(acks.track(&second).unwrap(), Admission::New);
    }
}

#[test]
fn a_reader_that_does_not_acknowledge_tracks_nothing() {
    let acks = tracker(0);
    acks.advance(Position::new(1000, 4));
    assert_eq!(acks.position(), Position::new(1000, 4));
    assert_eq!(acks.ledger.lock().held(), 0);
}

#[test]
fn a_batch_that_overlaps_another_is_refused() {
    let acks = tracker(0);
    track(&acks, 0, 1, "xxxx");
    for other in [batch(0, 2, "xxxx"), batch(1, 1, "x"), batch(3, 1, "xx")] {
        assert_eq!(
            acks.track(&other).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}

#[test]
fn the_widest_span_costs_only_its_records() {
    let widest = BatchBuilder::new(0, 1).skip(i32::MAX as u32);
    let widest = widest.record(0, None, None).build().unwrap();
    let acks = tracker(0);
    assert_eq!(acks.track(&widest).unwrap(), Admission::New);
    assert!(!acks.ack_record(&acks.key(&widest), 5));
    assert!(acks.ack_record(&acks.key(&widest), i32::MAX.into()));

    let mut claimed = AckedRecords::dense(1 << 31);
    claimed.ack(i32::MAX as u32);
    assert_eq!(claimed.last_pending(), Some(i32::MAX as u32 - 1));
}

#[test]
fn the_last_pending_record_is_known_at_every_depth_of_the_tree() {
    for count in [1_u32, 63, 64, 65, 4095, 4096, 4097, 9000] {
        let rising: Vec<u32> = (0..count).collect();
        let falling = (0..count).rev().collect();
        let mut shuffled = rising.clone();
        shuffled.shuffle(&mut SmallRng::seed_from_u64(count.into()));
        for order in [rising, falling, shuffled] {
            let mut records = AckedRecords::dense(count);
            let mut pending: BTreeSet<u32> = (0..count).collect();
            for offset in order {
                records.ack(offset);
                pending.remove(&offset);
                assert_eq!(
                    records.last_pending(),
                    pending.last().copied(),
                    "seed {count}"
                );
            }
        }
    }
}

/// The obvious tracker: every batch ever tracked, each with the set of offsets that it waits for.
struct Naive {
    position: i64,
    batches: Vec<NaiveBatch>,
}

struct NaiveBatch {
    batch: Batch,
    pending: BTreeSet<i64>,
    passed: bool,
}

impl Naive {
    const LIMIT: usize = 8;

    fn track(&mut self, batch: &Batch) -> Admission {
        let records = batch.records().unwrap();
        let offsets = records.iter().map(|record| record.offset);
        if let Some(known) = self.batches.iter_mut().find(|known| known.batch == *batch) {
            if known.pending.is_empty() {
                known.pending = offsets.collect();
            }
            return Admission::Redelivered;
        }
        let held = self.batches.iter();
        if held.filter(|b| !b.passed || !b.pending.is_empty()).count() >= Self::LIMIT {
            return Admission::Full;
        }
        self.batches.push(NaiveBatch {
            batch: batch.clone(),
            pending: offsets.filter(|&offset| offset >= self.position).collect(),
            passed: false,
        });
        self.ack(|_| false);
        Admission::New
    }

    fn ack(&mut self, covered: impl Fn(i64) -> bool) -> usize {
        let before = self.outstanding();
        for known in &mut self.batches {
            known.pending.retain(|&offset| !covered(offset));
        }
        let waiting = self.batches.iter_mut().filter(|known| !known.passed);
        for known in waiting.take_while(|known| known.pending.is_empty()) {
            known.passed = true;
            self.position = known.batch.next_offset();
        }
        before - self.outstanding()
    }

    fn outstanding(&self) -> usize {
        self.batches
            .iter()
            .filter(|b| !b.pending.is_empty())
            .count()
    }
}

#[test]
fn any_mix_of_acknowledgements_agrees_with_a_naive_tracker() {
    for seed in 0..150 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let start: i64 = rng.random_range(0..3);
        let limits = AckLimits::new(Naive::LIMIT, u64::MAX);
        let acks = AckTracker::new(partition(0), Position::at(start), limits);
        let mut naive = Naive {
            position: start,
            batches: Vec::new(),
        };
        let first = batch(0, 1, "xxxx");
        assert_eq!(acks.track(&first).unwrap(), naive.track(&first));

        for step in 0..300 {
            let at = format!("seed {seed}, step {step}");
            let count = naive.batches.len();
            let chosen = &naive.batches[rng.random_range(count.saturating_sub(10)..count)];
            let forgotten = chosen.passed && chosen.pending.is_empty();
            let chosen = chosen.batch.clone();
            let key = acks.key(&chosen);
            let span = chosen.base_offset()..chosen.next_offset();
            let offset = rng.random_range(span.start - 1..=span.end);
            let inside = span.contains(&offset);

            match rng.random_range(0..20) {
                0..4 => {
                    let base =
                        naive.batches[count - 1].batch.next_offset() + rng.random_range(0..2_i64);
                    let length = rng.random_range(1..7);
                    let kept = [1.0, 0.5][step % 2];
                    let marks = (0..length).map(|_| if rng.random_bool(kept) { 'x' } else { '.' });
                    let new = batch(base, 1, &marks.collect::<String>());
                    assert_eq!(acks.track(&new).unwrap(), naive.track(&new), "{at}");
                }
                4 => assert_eq!(acks.track(&chosen).unwrap(), naive.track(&chosen), "{at}"),
                5 | 6 => {
                    let expected = naive.ack(|acked| span.contains(&acked));
                    assert_eq!(usize::from(acks.ack_batch(&key)), expected, "{at}");
                }
                7 | 8 => {
                    let counts = inside && !forgotten;
                    let expected = naive.ack(|acked| counts && acked <= offset);
                    if counts {
                        naive.position = naive.position.max(offset + 1);
                    }
                    assert_eq!(acks.ack_through(&key, offset), expected, "{at}");
                }
                _ => {
                    let expected = naive.ack(|acked| inside && acked == offset);
                    assert_eq!(usize::from(acks.ack_record(&key, offset)), expected, "{at}");
                }
            }
            assert_eq!(acks.position().offset, naive.position, "{at}");
            assert_eq!(acks.outstanding(), naive.outstanding(), "{at}");
        }
    }
}
