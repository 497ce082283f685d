//! Decides what happens to each request.
//!
//! Each seed has its own mix, with some kinds left out, since a fault that is everywhere hides what
//! the others would do. No fault changes a byte that was asked for, which nothing could detect.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::buffer::seeds::Run;
use crate::support::ms;
use crate::support::segments::{INDEXES, LOG};
use crate::support::store::{Fault, Operation, Request, TestStore};

pub const VANISHED: &str = "vanished object";

pub const EVENTS: &[&str] = &[
    "error",
    "throttling",
    "outage",
    "late answer",
    "no answer",
    "silent body",
    "cut body",
    "short body",
    "long body",
    "lost reply",
    VANISHED,
];

/// Fewer bytes than any manifest, index file or cursor that is read without a range.
const SMALL_BODY: u64 = 8;

struct Faults {
    run: Arc<Run>,
    kinds: Vec<&'static str>,
    rate: f64,
    /// A fault that every request meets until then, which can outlast a deadline.
    outage: Option<(Fault, Instant)>,
    /// A key that is not found until then.
    vanished: Option<(String, Instant)>,
}

pub fn inject(store: &TestStore, run: &Arc<Run>) {
    let faults = Mutex::new(Faults {
        run: run.clone(),
        kinds: EVENTS
            .iter()
            .copied()
            .filter(|kind| *kind == "error" || run.chance(0.6))
            .collect(),
        rate: run.choose(&[0.05, 0.15, 0.3]),
        outage: None,
        vanished: None,
    });
    store.set_rule(move |request| faults.lock().decide(request));
}

impl Faults {
    fn decide(&mut self, request: &Request) -> Fault {
        let run = &self.run;
        let now = request.at;
        let is_get = request.operation == Operation::Get;
        let is_write = matches!(request.operation, Operation::Put | Operation::Delete);
        let length = request
            .range
            .as_ref()
            .map_or(SMALL_BODY, |range| range.end - range.start);
        run.note("request", length as i64);
        if let Some((fault, _)) = self.outage.filter(|(_, until)| now < *until) {
            return fault;
        }
        if is_get
            && self
                .vanished
                .as_ref()
                .is_some_and(|(key, until)| *key == request.key && now < *until)
        {
            return Fault::NotFound;
        }
        if !run.chance(self.rate) {
            return Fault::Delay(ms(run.pick(0..10)));
        }
        let kind = run.choose(&self.kinds);
        let at = run.pick(0..length.max(1));
        let fault = match kind {
            "error" => Fault::Error,
            "throttling" => Fault::Throttle,
            "outage" if run.chance(0.3) => {
                let fault = run.choose(&[Fault::Error, Fault::Throttle]);
                self.outage = Some((fault, now + ms(run.pick(100..700))));
                fault
            }
            "late answer" => Fault::Delay(ms(run.pick(50..600))),
            "no answer" => Fault::NeverAnswer,
            "silent body" if is_get => Fault::SilentBody(at),
            "cut body" if is_get => Fault::CutBody(at),
            "cut body" if request.operation == Operation::List => Fault::CutBody(at),
            "short body" if is_get => Fault::ShortBody(at),
            "long body" if is_get => Fault::LongBody,
            "lost reply" if is_write => Fault::LostReply,
            // Without its manifest a segment was deleted, and without its record a cursor was. To
            // hide those would be to lie, and not to fail.
            VANISHED
                if is_get && (request.key.ends_with(LOG) || request.key.ends_with(INDEXES)) =>
            {
                self.vanished = Some((request.key.clone(), now + ms(run.pick(1..500))));
                Fault::NotFound
            }
            _ => return Fault::None,
        };
        run.note(kind, at as i64);
        fault
    }
}
