//! `segue demo`: the whole read path at work, with nothing to set up.
//!
//! Only the store's latency is simulated. The log is real, it is tiered and read by the code that
//! every other subcommand uses, and each figure is measured in this run.

mod records;
mod simulated;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use segue::Segue;
use segue::log::{PartitionFolder, Tiering};
use segue::prefetch::PrefetchOptions;
use segue::storage::{Bucket, StoreOptions, TopicIdPartition};

use self::simulated::SimulatedS3;
use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::measure::{MODES, Replay, report};
use crate::output::print;
use crate::text::{count, size};

/// A consumer that takes this long over each MiB reads at up to 200 MiB/s: faster than one
/// connection, and slow enough for prefetch to get ahead.
const PAUSE: Duration = Duration::from_millis(5);

const EXAMPLES: &str = "\
Examples:
  segue demo
  segue demo --segments 40

It works in a temporary folder, which it removes. `segue bench` measures a real store.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Demo {
    /// How many segments of about 12 MiB the log has
    #[arg(long, value_name = "N", default_value_t = 12)]
    #[arg(value_parser = clap::value_parser!(u16).range(2..=1000))]
    segments: u16,
}

impl Demo {
    pub async fn run(self, console: &Console) -> Outcome {
        let temporary = tempfile::Builder::new().prefix("segue-demo-").tempdir();
        let temporary = temporary.map_err(|e| Failure::io("create a temporary folder", &e))?;
        let source = temporary.path().join("demo-0");
        let store = temporary.path().join("store");

        let segments = count(self.segments, "segment");
        console.note(format_args!("writing and tiering a log of {segments}"));
        let written = records::write_log(&source, self.segments).await?;
        let replay = Replay {
            partition: tier(&source, &store, console).await?,
            from: 0,
            bytes: u64::MAX,
            pause: PAUSE,
        };

        let store = Arc::new(SimulatedS3::over(&store)?);
        let mut measurements = Vec::new();
        let mut bytes = 0;
        for mode in MODES {
            console.note(format_args!("replaying it with prefetch {mode}"));
            let bucket = Bucket::from_store(store.clone(), &StoreOptions::default())?;
            let segue = Segue::new(bucket, &PrefetchOptions::default().mode(mode))?;
            let mut checker = records::Checker::default();
            let measured = replay.measure(segue, mode, console, |batch| checker.check(batch));
            let measured = measured.await?;
            checker.finish(written)?;
            bytes = measured.bytes;
            measurements.push(measured);
        }
        print(format!(
            "\nRead {} in {segments}, in fetches of 1 MiB with a pause of {PAUSE:?} after each.\n\
             All {written} records were checked in each mode.\n{}\n\n{}",
            size(bytes),
            simulated::description(),
            report(&measurements)
        ))
    }
}

async fn tier(source: &Path, store: &Path, console: &Console) -> Outcome<TopicIdPartition> {
    let options = StoreOptions::default().create(true);
    let bucket = Bucket::open(&store.to_string_lossy(), &options).await?;
    let segue = Segue::new(bucket, &PrefetchOptions::default())?;
    let folder = PartitionFolder::open(source).await?;
    let log = segue.log_by_id(folder.partition().clone()).await?;
    let tiering = Tiering::new(&log).include_active(true);
    let tiering = tiering.on_progress(console.byte_progress(folder.partition()));
    tiering.upload(&folder).await?;
    Ok(folder.partition().clone())
}
