//! What an acknowledgement costs as the number and the size of outstanding batches grow.
//!
//! A round tracks some batches beyond the stated number and times the acknowledgement of that many,
//! so that the stated number is always outstanding. The two sides of a comparison take turns, to
//! share the machine's moods, and each figure is the median of its rounds.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use segue::format::{Batch, BatchBuilder, Position, Uuid};
use segue::replication::{AckLimits, AckTracker, Admission, BatchKey};
use segue::storage::TopicIdPartition;

/// For each side of each comparison. With sixteen sides the whole takes about 20 seconds.
const TIME_A_SIDE: Duration = Duration::from_millis(1100);
const TURNS: u32 = 5;

/// Enough acknowledgements in a round that reading the clock does not count.
const FEWEST_TIMED: usize = 50;

/// Enough that starting the threads does not count.
const CONCURRENT_BATCHES: usize = 200_000;
const ACKNOWLEDGERS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    BatchesInOrder,
    BatchesAtRandom,
    RecordsAtRandom,
    CumulativeMidBatch,
}

/// One round. It returns nanoseconds an acknowledgement.
type Round = Box<dyn FnMut() -> f64>;

fn main() {
    println!("| Acknowledgement | From | To | From (ns) | To (ns) | Ratio | Target | |");
    println!("|---|---|---|--:|--:|--:|---|---|");
    let flat = |ratio: f64| ratio <= 3.0;
    for (name, form) in [
        ("Whole batch, log order", Form::BatchesInOrder),
        ("Whole batch, random order", Form::BatchesAtRandom),
        ("Cumulative, mid-batch", Form::CumulativeMidBatch),
    ] {
        let sides = [100, 100_000].map(|outstanding| tracker_round(form, outstanding, 10));
        let labels = ["100 outstanding", "100,000"];
        compare(name, labels, sides, "at most 3", flat);
    }
    for (name, form) in [
        ("Whole batch, random order", Form::BatchesAtRandom),
        ("One record, random order", Form::RecordsAtRandom),
        ("Cumulative, mid-batch", Form::CumulativeMidBatch),
    ] {
        let sides = [10, 10_000].map(|records| tracker_round(form, 100, records));
        compare(name, ["10 records", "10,000"], sides, "at most 3", flat);
    }
    compare(
        "Whole batch, random order, 10,000 outstanding",
        ["tracker", "scanned list"],
        [
            tracker_round(Form::BatchesAtRandom, 10_000, 10),
            list_round(10_000, 10),
        ],
        "at least 100",
        |ratio| ratio >= 100.0,
    );
    compare(
        &format!("Delivery and acknowledgement, 1 + {ACKNOWLEDGERS} threads"),
        ["limit of 100", "100,000"],
        [100, 100_000].map(concurrent_round),
        "at most 3",
        flat,
    );
}

fn compare(
    name: &str,
    [from, to]: [&str; 2],
    mut sides: [Round; 2],
    target: &str,
    meets: impl Fn(f64) -> bool,
) {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..TURNS {
        for (round, samples) in sides.iter_mut().zip(&mut samples) {
            let began = Instant::now();
            while began.elapsed() < TIME_A_SIDE / TURNS {
                samples.push(round());
            }
        }
    }
    let [first, second] = samples.map(median);
    let ratio = second / first;
    let verdict = if meets(ratio) { "met" } else { "MISSED" };
    println!(
        "| {name} | {from} | {to} | {first:.0} | {second:.0} | {ratio:.2} | {target} | {verdict} |"
    );
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn nanos_each(count: usize, work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_nanos() as f64 / count as f64
}

fn tracker(limit: usize) -> AckTracker {
    let partition = TopicIdPartition::new(Uuid::from_u128(1), "orders", 0).unwrap();
    AckTracker::new(partition, Position::at(0), AckLimits::new(limit, u64::MAX))
}

fn batches(count: usize, records: i64) -> Vec<Batch> {
    let batch = |number: i64| {
        let builder = BatchBuilder::new(number * records, 1);
        let builder = (0..records).fold(builder, |builder, _| builder.record(0, None, None));
        builder.build().unwrap()
    };
    (0..count as i64).map(batch).collect()
}

/// The batches of a round, and the keys of those that it acknowledges, in order.
fn plan(
    acks: &AckTracker,
    form: Form,
    outstanding: usize,
    records: i64,
) -> (Vec<Batch>, Vec<BatchKey>) {
    let timed = FEWEST_TIMED.max(outstanding / 10);
    let batches = batches(outstanding + timed, records);
    let mut keys: Vec<_> = batches.iter().map(|batch| acks.key(batch)).collect();
    if matches!(form, Form::BatchesAtRandom | Form::RecordsAtRandom) {
        keys.shuffle(&mut SmallRng::seed_from_u64(1));
    }
    keys.truncate(timed);
    (batches, keys)
}

fn tracker_round(form: Form, outstanding: usize, records: i64) -> Round {
    let acks = tracker(usize::MAX);
    let (batches, keys) = plan(&acks, form, outstanding, records);
    let mut offsets: Vec<i64> = (0..records).collect();
    offsets.shuffle(&mut SmallRng::seed_from_u64(2));
    let each = if form == Form::RecordsAtRandom {
        offsets.len()
    } else {
        1
    };

    Box::new(move || {
        acks.seek(Position::at(0));
        for batch in &batches {
            assert_eq!(acks.track(batch).unwrap(), Admission::New);
        }
        let nanos = nanos_each(keys.len() * each, || {
            for key in &keys {
                let base = key.base_offset;
                black_box(match form {
                    Form::BatchesInOrder | Form::BatchesAtRandom => {
                        usize::from(acks.ack_batch(key))
                    }
                    Form::RecordsAtRandom => {
                        acks.ack_records(offsets.iter().map(|offset| (key, base + offset)))
                    }
                    Form::CumulativeMidBatch => acks.ack_through(key, base + records / 2),
                });
            }
        });
        let half_done = usize::from(form == Form::CumulativeMidBatch);
        assert_eq!(acks.outstanding(), outstanding + half_done);
        nanos
    })
}

/// The obvious tracker: a locked list in log order, searched from the front.
fn list_round(outstanding: usize, records: i64) -> Round {
    let acks = tracker(usize::MAX);
    let (batches, keys) = plan(&acks, Form::BatchesAtRandom, outstanding, records);
    Box::new(move || {
        let entries = batches.iter();
        let entries = entries.map(|batch| (acks.key(batch), vec![false; records as usize]));
        let list = parking_lot::Mutex::new(entries.collect::<Vec<_>>());
        nanos_each(keys.len(), || {
            for key in &keys {
                let mut list = list.lock();
                let found = list.iter().position(|(listed, _)| listed == key);
                black_box(list.remove(found.unwrap()));
            }
        })
    })
}

/// One thread delivers as fast as `limit` lets it, while others share out the acknowledgements.
fn concurrent_round(limit: usize) -> Round {
    let acks = tracker(limit);
    let batches = batches(CONCURRENT_BATCHES, 1);
    let keys: Vec<_> = batches.iter().map(|batch| acks.key(batch)).collect();
    Box::new(move || {
        acks.seek(Position::at(0));
        let delivered = AtomicUsize::new(0);
        let acknowledge = |first: usize| {
            for (index, key) in keys.iter().enumerate().skip(first).step_by(ACKNOWLEDGERS) {
                while delivered.load(Ordering::Acquire) <= index {
                    thread::yield_now();
                }
                assert!(acks.ack_batch(key));
            }
        };
        nanos_each(batches.len(), || {
            thread::scope(|scope| {
                for first in 0..ACKNOWLEDGERS {
                    scope.spawn(move || acknowledge(first));
                }
                for batch in &batches {
                    while acks.track(batch).unwrap() == Admission::Full {
                        thread::yield_now();
                    }
                    delivered.fetch_add(1, Ordering::Release);
                }
            });
        })
    })
}
