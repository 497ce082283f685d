//! A `metrics` recorder that keeps every series as plain numbers, for JMX to read.
//!
//! A series is named by its metric and its labels' values, joined with dots. A histogram is a
//! count, a sum and cumulative buckets, from which a monitor can work out any period.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use metrics::atomics::AtomicU64;
use metrics::{
    Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use parking_lot::Mutex;

/// In seconds: a read from memory, from a near store, from S3, and Kafka's default deadline.
const BOUNDS: [f64; 4] = [0.001, 0.01, 0.1, 0.5];

static REGISTRY: Registry = Registry::new();

pub(crate) fn install() {
    if metrics::set_global_recorder(&REGISTRY).is_ok() {
        segue::metrics::describe();
        metrics::gauge!(segue::metrics::HELD_BYTES).increment(0.0);
    }
}

/// A line for each number: its name, value and meaning, with tabs between.
pub(crate) fn report() -> String {
    REGISTRY.report()
}

type Series<T> = Mutex<BTreeMap<String, Arc<T>>>;

struct Registry {
    meanings: Mutex<BTreeMap<String, String>>,
    counters: Series<AtomicU64>,
    /// Each holds the bits of an `f64`.
    gauges: Series<AtomicU64>,
    histograms: Series<Buckets>,
}

#[derive(Default)]
struct Buckets {
    count: AtomicU64,
    /// The bits of an `f64`.
    sum: AtomicU64,
    at_most: [AtomicU64; BOUNDS.len()],
}

impl HistogramFn for Buckets {
    fn record(&self, value: f64) {
        self.count.fetch_add(1, Relaxed);
        GaugeFn::increment(&self.sum, value);
        for (bucket, bound) in self.at_most.iter().zip(BOUNDS) {
            bucket.fetch_add(u64::from(value <= bound), Relaxed);
        }
    }
}

impl Registry {
    const fn new() -> Self {
        Self {
            meanings: Mutex::new(BTreeMap::new()),
            counters: Mutex::new(BTreeMap::new()),
            gauges: Mutex::new(BTreeMap::new()),
            histograms: Mutex::new(BTreeMap::new()),
        }
    }

    fn describe(&self, name: &KeyName, meaning: &str) {
        self.meanings
            .lock()
            .insert(name.as_str().to_owned(), meaning.to_owned());
    }

    fn report(&self) -> String {
        let whole = |cell: &AtomicU64| cell.load(Relaxed) as f64;
        let float = |cell: &AtomicU64| f64::from_bits(cell.load(Relaxed));
        let meanings = self.meanings.lock();
        let mut lines = Vec::new();
        let mut add = |name: &str, value: f64| {
            let metric = name.split_once('.').map_or(name, |(metric, _)| metric);
            let meaning = meanings.get(metric).map_or("", String::as_str);
            lines.push(format!("{name}\t{value}\t{meaning}"));
        };
        for (name, cell) in self.counters.lock().iter() {
            add(name, whole(cell));
        }
        for (name, cell) in self.gauges.lock().iter() {
            add(name, float(cell));
        }
        for (name, buckets) in self.histograms.lock().iter() {
            add(&format!("{name}.count"), whole(&buckets.count));
            add(&format!("{name}.sum"), float(&buckets.sum));
            for (bucket, bound) in buckets.at_most.iter().zip(BOUNDS) {
                add(&format!("{name}.le_{bound}"), whole(bucket));
            }
        }
        lines.join("\n")
    }
}

fn find<T: Default>(series: &Series<T>, key: &Key) -> Arc<T> {
    let mut name = key.name().to_owned();
    for label in key.labels() {
        name.push('.');
        name.push_str(label.value());
    }
    Arc::clone(series.lock().entry(name).or_default())
}

impl Recorder for Registry {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, meaning: SharedString) {
        self.describe(&name, &meaning);
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, meaning: SharedString) {
        self.describe(&name, &meaning);
    }

    fn describe_histogram(&self, name: KeyName, _: Option<Unit>, meaning: SharedString) {
        self.describe(&name, &meaning);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        find(&self.counters, key).into()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        find(&self.gauges, key).into()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        find(&self.histograms, key).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_series_is_reported_under_its_labels() {
        let registry = Registry::new();
        metrics::with_local_recorder(&registry, || {
            metrics::describe_counter!("requests", "Requests made.");
            metrics::counter!("requests", "operation" => "get").increment(2);
            metrics::counter!("requests", "operation" => "get").increment(3);
            metrics::gauge!("held").increment(1.5);
            metrics::histogram!("wait").record(0.25);
            metrics::histogram!("wait").record(2.0);
        });
        let report = registry.report();
        for line in [
            "requests.get\t5\tRequests made.",
            "held\t1.5\t",
            "wait.count\t2\t",
            "wait.sum\t2.25\t",
            "wait.le_0.1\t0\t",
            "wait.le_0.5\t1\t",
        ] {
            assert!(
                report.lines().any(|found| found == line),
                "{line} is not in {report}"
            );
        }
    }
}
