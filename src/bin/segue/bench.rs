//! `segue bench`: measures a replay of the user's own partition. It only reads.
//!
//! Each mode gets a new client and an empty cache, so that none gains from the one before it.

use std::time::Duration;

use segue::prefetch::PrefetchMode;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::measure::{MODES, Replay, report};
use crate::output::{print, print_json};
use crate::select::PartitionArgs;
use crate::store::{MemoryFlag, StoreArgs};
use crate::text::size;
use crate::values::{self, Place};

const EXAMPLES: &str = "\
Examples:
  segue bench s3://archive/kafka orders-0
  segue bench s3://archive/kafka orders-0 --prefetch within,across --bytes 4GiB
  segue bench s3://archive/kafka orders-0 --prefetch across --pause 0s --json

It reads in fetches of 1 MiB, as a Kafka consumer does. S3 bills the requests and the bytes.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Bench {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    partition: PartitionArgs,

    /// The modes to measure, with commas between them; by default, all three
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    #[arg(value_parser = values::prefetch_mode(), ignore_case = true)]
    prefetch: Vec<PrefetchMode>,

    /// How much to read in each mode, unless the log ends first
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = values::size)]
    bytes: u64,

    /// The reader's pause after each fetch; 0s reads flat out
    #[arg(long, value_name = "DURATION", default_value = "5ms")]
    #[arg(value_parser = humantime::parse_duration)]
    pause: Duration,

    /// Where to start: earliest, an offset, or the first record at or after a date or time
    #[arg(long, value_name = "PLACE", default_value = "earliest", value_parser = Place::parse)]
    #[arg(allow_negative_numbers = true)]
    from: Place,

    /// Write a JSON array in place of the table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    memory: MemoryFlag,
}

impl Bench {
    pub async fn run(self, console: &Console) -> Outcome {
        let replay = self.plan().await?;
        let modes = if self.prefetch.is_empty() {
            MODES.as_slice()
        } else {
            self.prefetch.as_slice()
        };
        let mut measurements = Vec::new();
        for &mode in modes {
            let segue = self.memory.stack(self.store.open().await?, mode)?;
            measurements.push(replay.measure(segue, mode, console, |_| Ok(())).await?);
        }
        if self.json {
            print_json(&measurements)?
        } else {
            print(report(&measurements))?
        }
        if let Some(first) = measurements.first()
            && first.border_waits.count == 0
        {
            console.note(format_args!(
                "the {} that were read crossed no border; raise --bytes, or start --from an \
                 offset near the end of a segment (`segue ls` lists them)",
                size(first.bytes)
            ));
        }
        Ok(())
    }

    async fn plan(&self) -> Outcome<Replay> {
        if self.bytes == 0 {
            return Err(Failure::Usage("--bytes must be more than 0".to_owned()));
        }
        let bucket = self.store.open().await?;
        let segue = self.memory.stack(bucket, PrefetchMode::Off)?;
        let log = self.partition.open(&segue).await?;
        let view = log.view().await?;
        let partition = log.partition().clone();
        let from = self.from.resolve(&log, &view, "--from").await?;
        if from == view.high_watermark {
            return Err(Failure::Failed(format!(
                "{partition} ends at offset {from}, so there is nothing to read from there"
            )));
        }
        Ok(Replay {
            partition,
            from,
            bytes: self.bytes,
            pause: self.pause,
        })
    }
}
