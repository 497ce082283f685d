//! The process that takes one measurement.
//!
//! It reads its job as a line of JSON and writes [`Message`]s, one a line. Any other line that it
//! writes is passed on to the user.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{env, io};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use rustix::time::{ClockId, clock_gettime};
use segue::Segue;
use segue::prefetch::PrefetchOptions;
use segue::storage::{Bucket, StoreOptions};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Result;
use super::run::{Run, resident};
use super::s3::Stats;
use super::stage::{BUCKET, REGION};

/// The variable that is set in a child.
pub const MARK: &str = "SEGUE_BENCH_CHILD";

/// The variable that names the private key of an encrypted bucket, and that key's id.
pub const KEY_FILE: &str = "SEGUE_BENCH_KEY";
pub const KEY_ID: &str = "bench";

/// Fixed, so that figures from machines with more cores stay comparable.
const WORKERS: usize = 2;

static HEDGES: LazyLock<Arc<AtomicU64>> = LazyLock::new(Arc::default);

/// From a child to its parent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Asks for the server's [`Stats`].
    Stats,
    /// The result.
    Done(Box<Run>),
}

impl Message {
    fn send(&self) -> Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}

fn receive<T: DeserializeOwned>() -> Result<T> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// Whether this process was started to take a measurement.
pub fn is_child() -> bool {
    env::var_os(MARK).is_some()
}

/// Takes the job, runs it as a task and hands back the result.
pub fn serve<J, F>(measure: impl FnOnce(J) -> F) -> Result<()>
where
    J: DeserializeOwned,
    F: Future<Output = Result<Run>> + Send + 'static,
{
    metrics::set_global_recorder(HedgeCounter).map_err(|_| "a recorder is already installed")?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKERS)
        .enable_all()
        .build()?;
    let task = runtime.spawn(measure(receive()?));
    let outcome = runtime.block_on(task);
    runtime.shutdown_background();
    Message::Done(Box::new(outcome??)).send()
}

/// The server's URL, once it is certain that a client will talk to nothing else.
pub fn endpoint() -> Result<String> {
    let metadata = env::var("AWS_EC2_METADATA_DISABLED");
    assert_eq!(
        metadata.as_deref(),
        Ok("true"),
        "instance metadata must be off"
    );
    let endpoint = env::var("AWS_ENDPOINT_URL")?;
    assert!(
        url::Url::parse(&endpoint)?.host_str() == Some("127.0.0.1"),
        "{endpoint} is not on loopback"
    );
    Ok(endpoint)
}

/// The usual stack over the server. It has made no request yet.
pub async fn open(options: PrefetchOptions) -> Result<Segue> {
    let store = StoreOptions::default().endpoint(endpoint()?).region(REGION);
    #[cfg(feature = "encryption")]
    let store = match env::var_os(KEY_FILE) {
        Some(file) => store.key(segue::storage::EncryptionKey::from_file(KEY_ID, file)?),
        None => store,
    };
    let url = format!("s3://{BUCKET}");
    let bucket = Bucket::open(&url, &store).await?;
    Ok(Segue::new(bucket, &options)?)
}

/// Every counter at the start of the part that is measured.
#[derive(Debug)]
pub struct Meter {
    server: Stats,
    hedges: u64,
    cpu: Duration,
    began: Instant,
}

impl Meter {
    /// Starts the clock.
    pub fn start() -> Result<Self> {
        Ok(Self {
            server: server_stats()?,
            hedges: HEDGES.load(Ordering::Relaxed),
            cpu: cpu_time()?,
            began: Instant::now(),
        })
    }

    /// The time since the start.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Stops the clock.
    pub fn stop(self, delivered: u64, samples: Vec<f64>) -> Result<Run> {
        Ok(Run {
            delivered,
            seconds: self.elapsed().as_secs_f64(),
            cpu_seconds: (cpu_time()? - self.cpu).as_secs_f64(),
            hedges: HEDGES.load(Ordering::Relaxed) - self.hedges,
            server: server_stats()? - self.server,
            peak_rss: resident("self", "VmHWM")?,
            samples,
        })
    }
}

fn server_stats() -> Result<Stats> {
    Message::Stats.send()?;
    receive()
}

fn cpu_time() -> Result<Duration> {
    Ok(Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?)
}

/// Counts hedges under every label and drops all other metrics, which would cost time and memory.
struct HedgeCounter;

impl Recorder for HedgeCounter {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        if key.name() == segue::metrics::HEDGES {
            Counter::from_arc(Arc::<AtomicU64>::clone(&HEDGES))
        } else {
            Counter::noop()
        }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
