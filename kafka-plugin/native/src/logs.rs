//! `tracing` events as lines in a bounded queue, which a Java thread hands to slf4j.
//!
//! A slow appender therefore costs lines, which are counted, and never holds up a download.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The plugin's own events. Java turns a target into a logger's name, here `segue.kafka`.
pub(crate) const TARGET: &str = "segue::kafka";

/// Room for every connection to fail a few times at once, in well under a MiB.
const CAPACITY: usize = 1024;

/// The longest wait for a line, and so the longest that a change of level goes unnoticed.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
static QUEUED: Condvar = Condvar::new();
static DEBUG: AtomicBool = AtomicBool::new(false);

/// Sends events and panics to the queue.
pub(crate) fn install() {
    if tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ToQueue)).is_ok()
    {
        std::panic::set_hook(Box::new(|panic| tracing::error!(target: TARGET, "{panic}")));
    }
}

/// Waits briefly for a line, which is `LEVEL TARGET MESSAGE`. `debug` says whether that level is
/// wanted from now on.
pub(crate) fn next_line(debug: bool) -> Option<String> {
    DEBUG.store(debug, Relaxed);
    let mut queue = QUEUE.lock();
    queue.pop().or_else(|| {
        QUEUED.wait_for(&mut queue, POLL_TIMEOUT);
        queue.pop()
    })
}

struct Queue {
    lines: VecDeque<String>,
    dropped: u64,
}

impl Queue {
    const fn new() -> Self {
        Self {
            lines: VecDeque::new(),
            dropped: 0,
        }
    }

    fn push(&mut self, line: String) {
        if self.lines.len() < CAPACITY {
            self.lines.push_back(line);
        } else {
            self.dropped += 1;
        }
    }

    fn pop(&mut self) -> Option<String> {
        self.lines.pop_front().or_else(|| {
            let dropped = mem::take(&mut self.dropped);
            (dropped > 0)
                .then(|| format!("WARN {TARGET} the log fell behind and lost {dropped} lines"))
        })
    }
}

struct ToQueue;

impl<S: Subscriber> Layer<S> for ToQueue {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.is_event() && *metadata.level() <= finest_level(metadata, true) {
            Interest::sometimes()
        } else {
            Interest::never()
        }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= finest_level(metadata, DEBUG.load(Relaxed))
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = format!("{} {}", event.metadata().level(), event.metadata().target());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        QUEUE.lock().push(line);
        QUEUED.notify_one();
    }
}

/// Dependencies are heard only from warnings up: below that they log every request's headers.
fn finest_level(metadata: &Metadata<'_>, debug: bool) -> Level {
    match (metadata.target().starts_with("segue"), debug) {
        (true, true) => Level::DEBUG,
        (true, false) => Level::INFO,
        (false, _) => Level::WARN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_lines_and_then_says_how_many() {
        let mut queue = Queue::new();
        for number in 0..CAPACITY + 3 {
            queue.push(number.to_string());
        }
        let lines: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(lines.len(), CAPACITY + 1);
        assert_eq!(lines[0], "0");
        assert!(lines[CAPACITY].ends_with("lost 3 lines"));
    }

    #[test]
    fn an_event_becomes_a_line_unless_it_is_too_fine() {
        tracing::subscriber::with_default(tracing_subscriber::registry().with(ToQueue), || {
            tracing::info!(target: "hyper", "a dependency's chatter");
            tracing::debug!(target: "segue::storage", "not asked for");
            tracing::warn!(target: "segue::storage", attempt = 3, "still retrying");
        });
        let line = next_line(false);
        assert_eq!(
            line.as_deref(),
            Some("WARN segue::storage still retrying attempt=3")
        );
    }
}
