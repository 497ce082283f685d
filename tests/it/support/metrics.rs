//! Captures the metrics and logs of one thread, which on a current-thread runtime are all of one
//! test's.

use std::io;
use std::sync::{Arc, LazyLock};

use metrics::{Key, LocalRecorderGuard};
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};
use parking_lot::Mutex;
use tracing::subscriber::{DefaultGuard, NoSubscriber};
use tracing::{Dispatch, Level};

/// Records this thread's metrics until it is dropped.
///
/// Each query covers the series of that name that have all the given labels.
pub struct Metrics {
    snapshotter: Snapshotter,
    /// A snapshot resets the recorder, so all of them are kept.
    changes: Vec<(Key, DebugValue)>,
    _installed: LocalRecorderGuard<'static>,
}

impl Metrics {
    pub fn capture() -> Self {
        // The guard borrows the recorder, so the two cannot be fields of one value.
        let recorder: &'static DebuggingRecorder = Box::leak(Box::new(DebuggingRecorder::new()));
        Self {
            snapshotter: recorder.snapshotter(),
            changes: Vec::new(),
            _installed: metrics::set_default_local_recorder(recorder),
        }
    }

    pub fn counter(&mut self, name: &str, labels: &[(&str, &str)]) -> u64 {
        let counts = self
            .changes(name, labels)
            .into_iter()
            .map(|change| match change {
                DebugValue::Counter(count) => *count,
                _ => panic!("{name} is not a counter"),
            });
        counts.sum()
    }

    /// The value of a gauge that is only added to and taken from, never set.
    pub fn gauge(&mut self, name: &str) -> f64 {
        let steps = self
            .changes(name, &[])
            .into_iter()
            .map(|change| match change {
                DebugValue::Gauge(step) => step.0,
                _ => panic!("{name} is not a gauge"),
            });
        steps.sum()
    }

    pub fn histogram(&mut self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let samples = self
            .changes(name, labels)
            .into_iter()
            .flat_map(|change| match change {
                DebugValue::Histogram(samples) => samples,
                _ => panic!("{name} is not a histogram"),
            });
        samples.map(|sample| sample.0).collect()
    }

    fn changes(&mut self, name: &str, labels: &[(&str, &str)]) -> Vec<&DebugValue> {
        for (key, _, _, value) in self.snapshotter.snapshot().into_vec() {
            self.changes.push((key.into_parts().1, value));
        }
        let wanted = |key: &Key| {
            let has = |pair: &(&str, &str)| key.labels().any(|l| (l.key(), l.value()) == *pair);
            key.name() == name && labels.iter().all(has)
        };
        let changes = self.changes.iter().filter(|(key, _)| wanted(key));
        changes.map(|(_, value)| value).collect()
    }
}

/// Records this thread's log, from the debug level up, until it is dropped.
pub struct Logs {
    text: Text,
    _installed: DefaultGuard,
}

impl Logs {
    pub fn capture() -> Self {
        // While there is only one subscriber, tracing lets the first thread that reaches an event
        // decide for all whether it is wanted, and that may be the thread of another test.
        static SECOND: LazyLock<Dispatch> =
            LazyLock::new(|| Dispatch::new(NoSubscriber::default()));
        LazyLock::force(&SECOND);

        let text = Text::default();
        let writer = text.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(Level::DEBUG)
            .with_ansi(false)
            .without_time()
            .with_writer(move || writer.clone())
            .finish();
        Self {
            text,
            _installed: tracing::subscriber::set_default(subscriber),
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.text.0.lock()).into_owned()
    }

    /// The lines that are warnings or errors.
    pub fn complaints(&self) -> Vec<String> {
        let text = self.text();
        let is_loud =
            |line: &&str| matches!(line.split_whitespace().next(), Some("WARN" | "ERROR"));
        text.lines().filter(is_loud).map(str::to_owned).collect()
    }
}

#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl io::Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
