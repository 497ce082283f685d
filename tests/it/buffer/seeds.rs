//! Runs a scenario from many seeds, each on a runtime of its own with paused time.
//!
//! `SEGUE_SEEDS=N` runs N seeds. `SEGUE_SEED=S` runs that one, and prints its events.

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::format::Uuid;
use tokio::time::{Instant, sleep};

use super::interleave::block_on_in_lockstep;
use crate::support::ms;

/// When something happened, what it was, and a number that tells it from others of its kind.
pub type Event = (Duration, &'static str, i64);

/// One seed's randomness, and what has happened so far.
pub struct Run {
    rng: Mutex<SmallRng>,
    events: Mutex<Vec<Event>>,
    began: Instant,
    verbose: bool,
}

impl Run {
    pub fn pick<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.rng.lock().random_range(range)
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.rng.lock().random_bool(probability)
    }

    pub fn choose<T: Clone>(&self, options: &[T]) -> T {
        options[self.pick(0..options.len())].clone()
    }

    /// Sleeps for up to this many milliseconds, or not at all.
    pub async fn nap(&self, longest: u64) {
        let length = self.pick(0..=longest);
        if length > 0 {
            sleep(ms(length)).await;
        }
    }

    pub fn note(&self, what: &'static str, number: i64) {
        self.say(format_args!("{what}: {number}"));
        self.events
            .lock()
            .push((self.began.elapsed(), what, number));
    }

    /// Prints a line if this seed is being replayed.
    pub fn say(&self, line: std::fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:>10.3?} {line}", self.began.elapsed());
        }
    }

    pub fn has_seen(&self, what: &str) -> bool {
        self.events.lock().iter().any(|event| event.1 == what)
    }
}

/// Runs one seed, and returns its events.
fn trace<F: Future<Output = ()>>(seed: u64, scenario: fn(Arc<Run>) -> F) -> Vec<Event> {
    block_on_in_lockstep(async {
        Uuid::seed_salts(seed);
        let run = Arc::new(Run {
            rng: Mutex::new(SmallRng::seed_from_u64(seed)),
            events: Mutex::default(),
            began: Instant::now(),
            verbose: setting("SEGUE_SEED").is_some(),
        });
        Box::pin(scenario(run.clone())).await;
        std::mem::take(&mut *run.events.lock())
    })
}

/// Asserts that each of the first few seeds gives the same events twice.
pub fn assert_repeatable<F: Future<Output = ()>>(scenario: fn(Arc<Run>) -> F) {
    for seed in 0..setting("SEGUE_SEEDS").unwrap_or(5) {
        let first = trace(seed, scenario);
        let second = trace(seed, scenario);
        let difference = first.iter().zip(&second).find(|(a, b)| a != b);
        assert_eq!(difference, None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
        assert!(!first.is_empty());
    }
}

/// Runs `usual` seeds on every core, and asserts that each of `expected` happened in some of them.
/// `test` picks out the calling test on the command line.
pub fn run_seeds<F: Future<Output = ()>>(
    test: &str,
    usual: u64,
    expected: &[&str],
    scenario: fn(Arc<Run>) -> F,
) {
    let seeds = match setting("SEGUE_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..setting("SEGUE_SEEDS").unwrap_or(usual),
    };
    let next = AtomicU64::new(seeds.start);
    let seen = Mutex::new(BTreeSet::new());
    let failures = Mutex::new(Vec::new());
    let work = || {
        while failures.lock().is_empty() {
            let seed = next.fetch_add(1, SeqCst);
            if seed >= seeds.end {
                break;
            }
            match catch_unwind(move || trace(seed, scenario)) {
                Ok(events) => seen.lock().extend(events.iter().map(|event| event.1)),
                Err(panic) => {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text = text.or(panic.downcast_ref::<&str>().copied());
                    failures
                        .lock()
                        .push((seed, text.unwrap_or("a panic").to_owned()));
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    if let Some((seed, text)) = failures.into_inner().into_iter().min() {
        panic!(
            "seed {seed}: {text}\nreplay it with: SEGUE_SEED={seed} cargo test --test it {test}"
        );
    }
    if seeds.end - seeds.start >= usual {
        let seen = seen.into_inner();
        let unseen: Vec<_> = expected
            .iter()
            .filter(|what| !seen.iter().any(|other| other == *what))
            .collect();
        assert!(unseen.is_empty(), "in no seed did these happen: {unseen:?}");
    }
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")),
    )
}
