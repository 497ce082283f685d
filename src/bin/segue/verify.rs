//! `segue verify`: reads everything, and reports what is wrong.
//!
//! Each partition's findings are written as soon as it is done, since a large store takes hours.

use segue::ErrorKind::{Corrupt, Missing, NotFound};
use segue::log::Verification;
use segue::storage::{TopicIdPartition, TopicPartition};

use crate::console::Console;
use crate::failure::{Failure, Outcome, REPAIR};
use crate::output::print;
use crate::store::{PrefetchFlags, StoreArgs, TopicIdFlag};
use crate::text::{count, printable, size};

const EXAMPLES: &str = "\
Examples:
  segue verify s3://archive/kafka
  segue verify ./store orders-0

It exits 1 if it finds a problem. Orphaned objects are listed, but do no harm and are no problem.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Verify {
    #[command(flatten)]
    store: StoreArgs,

    /// Verify only this partition
    #[arg(value_name = "TOPIC-PARTITION")]
    partition: Option<TopicPartition>,

    #[command(flatten)]
    id: TopicIdFlag,

    #[command(flatten)]
    prefetch: PrefetchFlags,
}

impl Verify {
    pub async fn run(self, console: &Console) -> Outcome {
        let segue = self.prefetch.stack(self.store.open().await?)?;
        let bucket = segue.bucket();
        let partitions = self.id.select(bucket, self.partition.as_ref()).await?;
        if partitions.is_empty() {
            console.warn(format_args!("{bucket} has no partitions to verify"));
        }
        let (mut problems, mut segments, mut printed) = (Vec::new(), 0, Ok(()));
        for partition in &partitions {
            let progress = console.byte_progress(partition);
            let found = segue.verify(partition, progress).await;
            let found = found.map_err(|error| error.context(partition))?;
            problems.extend(found.problems.iter().map(segue::Error::kind));
            segments += found.segments;
            printed = print(report(partition, &found));
            if printed.is_err() {
                break;
            }
        }
        if problems.is_empty() {
            return match &self.partition {
                Some(name) if segments == 0 => Err(Failure::no_segments(bucket, name)),
                _ => printed,
            };
        }
        // Even if the pipe has closed: what was found must not pass for success.
        let found = count(problems.len(), "problem");
        let failure = Failure::Failed(format!("found {found} in {bucket}"));
        // What is only of an unknown version, or over a limit, may be sound and must not be deleted.
        let damaged = problems
            .iter()
            .any(|kind| matches!(kind, Corrupt | Missing | NotFound));
        Err(match damaged {
            true => failure.advise(REPAIR),
            false => failure,
        })
    }
}

fn report(partition: &TopicIdPartition, found: &Verification) -> String {
    let verdict = match found.problems.len() {
        0 if found.segments == 0 => "no segments".to_owned(),
        0 => "ok".to_owned(),
        problems => count(problems, "problem"),
    };
    let summary = format!(
        "{partition}: {verdict}; read {}, {}, {} (counting transaction markers), {}",
        count(found.segments, "segment"),
        count(found.batches, "batch"),
        count(found.records, "record"),
        size(found.bytes)
    );
    let mut lines = vec![summary];
    for problem in &found.problems {
        lines.push(format!("  problem: {problem}"));
    }
    for (key, bytes) in &found.orphans {
        lines.push(format!("  orphan: {key} ({})", size(*bytes)));
    }
    let lines = lines.iter().map(|line| printable(line.as_bytes()) + "\n");
    lines.collect()
}
