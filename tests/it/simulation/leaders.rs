//! Three brokers tier one partition over a faulty store, while leadership moves among them.
//!
//! A deposed leader may not hear of it for a long time. It goes on writing a branch of its own, uploading
//! that and applying retention. Whatever a broker is told that it may delete, of the live branch, must be
//! in the bucket or lie below a start that the live branch's own retention could have set.

use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use segue::ErrorKind;
use segue::broker::{RetentionPolicy, TieredPartition, Tiers, TiersOptions};
use segue::format::{Batch, EpochHistory};
use segue::log::ClosedSegment;
use tokio::time::sleep;

use crate::buffer::seeds::{Run, assert_repeatable, run_seeds};
use crate::log::fixtures::joined;
use crate::log::harness::{extent, history, open, stack};
use crate::support::memory_log::batch;
use crate::support::segments::partition;
use crate::support::store::{Fault, TestStore};
use crate::support::{ms, secs};

const EVENTS: &[&str] = &[
    "unaware",
    "stepped down",
    "wrote a dead branch",
    "restart",
    "retention",
];

/// Retention keeps at least this many of the newest tiered bytes, which is over 20 offsets.
const KEPT_BYTES: u64 = 2500;
const KEPT_OFFSETS: i64 = 20;

#[test]
fn a_deposed_leader_that_goes_on_costs_no_record() {
    run_seeds("simulation::leaders", 30, EVENTS, simulate);
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    assert_repeatable(simulate);
}

fn batches(history: &EpochHistory, offsets: Range<i64>) -> Vec<Batch> {
    offsets
        .map(|at| batch(at..at + 1, history.epoch_at(at).unwrap()))
        .collect()
}

struct Broker {
    _tiers: Tiers,
    orders: TieredPartition,
    history: EpochHistory,
    leads: bool,
    /// Of its local segments: where the first begins, and where each closed one ends.
    borders: Vec<i64>,
    end: i64,
}

impl Broker {
    fn start(
        store: &TestStore,
        history: EpochHistory,
        leads: bool,
        borders: Vec<i64>,
        end: i64,
    ) -> Self {
        let options = TiersOptions::default().retention_interval(ms(100));
        let tiers = Tiers::new(&stack(store), &options).unwrap();
        let orders = tiers.partition(&partition());
        orders.set_retention(RetentionPolicy::default().max_bytes(KEPT_BYTES));
        let mut broker = Self {
            _tiers: tiers,
            orders,
            history: history.clone(),
            leads,
            borders,
            end,
        };
        broker.hear(&history, leads);
        broker
            .borders
            .windows(2)
            .for_each(|pair| broker.announce(pair[0]..pair[1]));
        broker
    }

    fn announce(&self, offsets: Range<i64>) {
        let bytes = joined(&batches(&self.history, offsets.clone()));
        let segment = ClosedSegment::bytes(bytes, offsets.start..=offsets.end - 1);
        self.orders.segment_closed(segment).unwrap();
    }

    /// Learns who leads, and cuts off what it has of a dead branch.
    fn hear(&mut self, history: &EpochHistory, leads: bool) {
        let own = self.history.latest_epoch().unwrap();
        self.end = self.end.min(history.end_of_epoch(own, i64::MAX).unwrap().1);
        self.borders.retain(|border| *border <= self.end);
        if self.borders.is_empty() {
            // It has deleted what it would go on from, and so starts again at the fork.
            self.borders.push(self.end);
        }
        (self.history, self.leads) = (history.clone(), leads);
        if leads {
            self.orders.lead(history.clone())
        } else {
            self.orders.follow(history.clone())
        }
    }

    fn grow(&mut self, end: i64, rolls: bool) {
        self.end = end;
        let base = *self.borders.last().unwrap();
        if rolls && base < end {
            self.announce(base..end);
            self.borders.push(end);
        }
        let deletable = self.orders.status().borrow().deletable_below;
        while self.borders.get(1).is_some_and(|end| *end <= deletable) {
            self.borders.remove(0);
        }
    }
}

async fn simulate(run: Arc<Run>) {
    let store = TestStore::default().with_pages(run.choose(&[20, 1000]));
    let own = run.clone();
    store.set_rule(move |_| match own.pick(0..30) {
        0 => Fault::Error,
        1 => Fault::LostReply,
        2 => Fault::Delay(ms(own.pick(20..500))),
        _ => Fault::Delay(ms(own.pick(0..10))),
    });
    let mut live = history(&[(0, 0)]);
    let mut end = 0;
    let mut leader = 0;
    let mut brokers =
        Vec::from_iter((0..3).map(|n| Broker::start(&store, live.clone(), n == 0, vec![0], 0)));
    for _ in 0..60 {
        run.nap(300).await;
        end += run.pick(0..4_i64);
        for broker in &mut brokers {
            if broker.history == live {
                broker.grow(end, run.chance(0.4));
            } else if run.chance(0.1) {
                broker.hear(&live, false);
                broker.grow(end, false);
            } else if broker.leads {
                run.note("wrote a dead branch", broker.end);
                broker.grow(broker.end + run.pick(1..12_i64), true);
            }
            let error = broker.orders.status().borrow().error.clone();
            if error.is_some_and(|error| error.kind() == ErrorKind::Diverged) {
                run.note("stepped down", broker.end);
            }
        }
        let picked = run.pick(0..3);
        let event = run.pick(0..10);
        if event == 0 {
            let Broker {
                history,
                leads,
                borders,
                end,
                ..
            } = &brokers[picked];
            brokers[picked] = Broker::start(&store, history.clone(), *leads, borders.clone(), *end);
            run.note("restart", picked as i64);
        } else if event == 1
            && picked != leader
            && brokers[picked].history == live
            && end > live.entries().last().unwrap().1
        {
            live = live
                .with_epoch(live.latest_epoch().unwrap() + 1, end)
                .unwrap();
            for (number, broker) in brokers.iter_mut().enumerate() {
                if number == leader && run.chance(0.7) {
                    run.note("unaware", end);
                } else {
                    broker.hear(&live, number == picked);
                    broker.grow(end, false);
                }
            }
            leader = picked;
            // An election takes longer than the new leader's first write, which is what fences the old.
            sleep(secs(3)).await;
        }
    }

    store.heal();
    brokers[leader].grow(end, true);
    sleep(secs(300)).await;
    let status = brokers[leader].orders.status().borrow().clone();
    assert!(
        status.error.is_none() && status.lag_segments == 0,
        "{status:?}"
    );
    let log = open(&store).await;
    let tiered = extent(&log).await;
    assert!(
        tiered.end == end && tiered.start <= (end - KEPT_OFFSETS).max(0),
        "{tiered:?} of {end}"
    );
    if tiered.start > 0 {
        run.note("retention", tiered.start);
    }
    let read: Vec<_> = log.batches(tiered.start).try_collect().await.unwrap();
    assert_eq!(read, batches(&live, tiered));
}
