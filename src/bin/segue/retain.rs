//! `segue retain`: deletes a partition's oldest segments.
//!
//! The list of what went is written last, so that a closed pipe cannot end the job halfway.

use clap::ArgGroup;
use segue::Segue;
use segue::log::{RemoteLog, Retention};
use segue::prefetch::PrefetchOptions;
use segue::storage::RemoteLogSegmentMetadata;

use crate::console::{Console, Unit};
use crate::failure::{Failure, Outcome};
use crate::output::print;
use crate::store::{PartitionArgs, StoreArgs, objection_to_change};
use crate::text::{count, size, table, time};
use crate::values;

const EXAMPLES: &str = "\
Examples:
  segue retain s3://archive/kafka orders-0 --older-than 30d --dry-run
  segue retain s3://archive/kafka orders-0 --older-than 2025-01-01T00:00:00Z
  segue retain ./store orders-0 --below 5000

Only whole segments are deleted, oldest first. It does not wait for replication cursors.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group(ArgGroup::new("rule").required(true)))]
pub struct Retain {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    partition: PartitionArgs,

    /// Delete the segments that lie wholly below this offset
    #[arg(long, value_name = "OFFSET", group = "rule", value_parser = values::offset())]
    #[arg(allow_negative_numbers = true)]
    below: Option<i64>,

    /// Delete segments up to the first with a record newer than this age (7d) or RFC 3339 time
    #[arg(long, value_name = "AGE|TIME", group = "rule", value_parser = values::time_or_age)]
    older_than: Option<i64>,

    /// List what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,

    /// Delete from a partition even if a broker tiered it
    #[arg(long)]
    force: bool,
}

impl Retain {
    pub async fn run(self, console: &Console) -> Outcome {
        let retention = self.below.map(Retention::BelowOffset);
        let retention = retention.or(self.older_than.map(Retention::OlderThan));
        let retention =
            retention.ok_or_else(|| Failure::Usage("give --below or --older-than".to_owned()))?;
        let segue = Segue::new(self.store.open().await?, &PrefetchOptions::default())?;
        let log = self.partition.open(&segue).await?;
        if !self.force
            && let Some(objection) = objection_to_change(&log).await?
        {
            match self.dry_run {
                true => console.warn(objection),
                false => return Err(Failure::Failed(objection)),
            }
        }

        let (name, expired) = (log.partition(), log.expired_segments(retention).await?);
        if expired.is_empty() {
            console.note(format_args!("{name}: no whole segment has expired"));
            return Ok(());
        }
        let bytes = expired.iter().map(RemoteLogSegmentMetadata::size).sum();
        let amount = format!("{} ({})", count(expired.len(), "segment"), size(bytes));
        let summary = if self.dry_run {
            format!("{name}: would delete {amount}; this dry run deleted nothing")
        } else {
            delete(&log, &expired, console).await?;
            let view = log.view().await?;
            match view.start < view.high_watermark {
                true => format!("{name}: deleted {amount}; it now starts at {}", view.start),
                false => format!("{name}: deleted {amount}; it is now empty"),
            }
        };
        let headings = ["START", "END", "SIZE", "NEWEST RECORD", "ID"];
        print(table(headings, expired.iter().map(cells)))?;
        console.note(summary);
        Ok(())
    }
}

async fn delete(
    log: &RemoteLog,
    expired: &[RemoteLogSegmentMetadata],
    console: &Console,
) -> Outcome {
    let bar = console.bar(log.partition(), Unit::Segments);
    bar.set_length(expired.len() as u64);
    for (done, segment) in expired.iter().enumerate() {
        log.delete_segment(segment).await.map_err(|error| {
            let all = count(expired.len(), "segment");
            Failure::from(error).advise(format!("{done} of {all} went, and a rerun goes on"))
        })?;
        bar.inc(1);
    }
    Ok(())
}

fn cells(segment: &RemoteLogSegmentMetadata) -> [String; 5] {
    [
        segment.start_offset().to_string(),
        segment.end_offset().to_string(),
        size(segment.size()),
        time(segment.max_timestamp()),
        segment.id().to_string(),
    ]
}
