//! A `metrics` recorder that keeps every series as plain numbers, for JMX to read.
//!
//! A histogram is a count, a sum and cumulative buckets, from which a monitor can work out any period.
//! metrics-util's registry would replace only the three maps: its own histograms keep every sample.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use metrics::atomics::AtomicU64;
use metrics::{
    Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit, counter, gauge, histogram,
};
use parking_lot::Mutex;

/// In seconds: a read from memory, from a near store, from S3, and Kafka's default deadline.
const BOUNDS: [f64; 4] = [0.001, 0.01, 0.1, 0.5];

static REGISTRY: Registry = Registry::new();

/// Makes every series that the plugin can touch, so that a monitor sees a zero before the first event.
pub(crate) fn install() {
    use segue::metrics::*;
    if metrics::set_global_recorder(&REGISTRY).is_err() {
        return;
    }
    describe();
    for name in [HELD_BYTES, BACKUP_LAG] {
        gauge!(name).increment(0.0);
    }
    for name in [
        PREFETCHED_BYTES,
        USED_BYTES,
        WASTED_BYTES,
        REFUSED_WRITES,
        BACKUP_MISSED,
    ] {
        counter!(name).increment(0);
    }
    let labelled: [(_, _, &[_]); 4] = [
        (HEDGES, "what", &["data", "metadata"]),
        (REQUESTS, "operation", &["get", "put", "list", "delete"]),
        (REQUEST_FAILURES, "cause", &["throttled", "failed"]),
        (STORE_BYTES, "direction", &["down", "up"]),
    ];
    for (name, label, values) in labelled {
        for value in values {
            counter!(name, label => *value).increment(0);
        }
    }
    for (what, result) in ["data", "index"]
        .into_iter()
        .flat_map(|what| [(what, "hit"), (what, "miss")])
    {
        counter!(FETCHES, "what" => what, "result" => result).increment(0);
    }
    for place in ["border", "seek", "inside"] {
        let _ = histogram!(READ_WAIT, "place" => place);
    }
}

/// A line for each number: its metric, its labels as `name=value,…`, its part, its value and its meaning,
/// with tabs between. The part is `counter`, `gauge`, or a histogram's `count`, `sum` or `le_BOUND`.
pub(crate) fn report() -> String {
    REGISTRY.report()
}

/// By metric and labels.
type Series<T> = Mutex<BTreeMap<Key, Arc<T>>>;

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
        let mut add = |key: &Key, part: &str, value: f64| {
            let labels = key.labels().map(|l| format!("{}={}", l.key(), l.value()));
            let metric = key.name();
            let labels = Vec::from_iter(labels).join(",");
            let meaning = meanings.get(metric).map_or("", String::as_str);
            lines.push(format!("{metric}\t{labels}\t{part}\t{value}\t{meaning}"));
        };
        for (key, cell) in self.counters.lock().iter() {
            add(key, "counter", whole(cell));
        }
        for (key, cell) in self.gauges.lock().iter() {
            add(key, "gauge", float(cell));
        }
        for (key, buckets) in self.histograms.lock().iter() {
            // The count is read last, so that no bucket exceeds it.
            for (bucket, bound) in buckets.at_most.iter().zip(BOUNDS) {
                add(key, &format!("le_{bound}"), whole(bucket));
            }
            add(key, "sum", float(&buckets.sum));
            add(key, "count", whole(&buckets.count));
        }
        lines.join("\n")
    }
}

fn find<T: Default>(series: &Series<T>, key: &Key) -> Arc<T> {
    Arc::clone(series.lock().entry(key.clone()).or_default())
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
            "requests\toperation=get\tcounter\t5\tRequests made.",
            "held\t\tgauge\t1.5\t",
            "wait\t\tcount\t2\t",
            "wait\t\tsum\t2.25\t",
            "wait\t\tle_0.1\t0\t",
            "wait\t\tle_0.5\t1\t",
        ] {
            assert!(
                report.lines().any(|found| found == line),
                "{line} is not in {report}"
            );
        }
    }
}
