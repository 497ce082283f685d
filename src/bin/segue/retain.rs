//! `segue retain`: deletes the oldest segments of partitions.
//!
//! The list of deleted segments is written last, so that a closed pipe cannot end the job halfway.

use clap::ArgGroup;
use futures::{StreamExt, stream};
use segue::Segue;
use segue::log::Retention;
use segue::prefetch::PrefetchOptions;
use segue::storage::{RemoteLogSegmentMetadata, TopicIdPartition};

use crate::console::{Console, Unit};
use crate::failure::{Failure, Outcome};
use crate::output::print;
use crate::select::Selection;
use crate::store::{StoreArgs, objection_to_change};
use crate::text::{count, size, table, time};
use crate::values;

/// Partitions in progress at once. Each deletes many segments at a time.
const CONCURRENT: usize = 4;

const USAGE: &str = "segue retain [OPTIONS] <STORE> <TOPIC-PARTITION|--topic <NAME>> \
                     <--below <OFFSET>|--older-than <AGE|TIME>>";

const EXAMPLES: &str = "\
Examples:
  segue retain s3://archive/kafka orders-0 --older-than 30d --dry-run
  segue retain s3://archive/kafka --topic orders --older-than 2025-01-01
  segue retain ./store orders-0 --below 5000

Only whole segments are deleted. It does not wait for replication cursors.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group(ArgGroup::new("rule").required(true)))]
#[command(override_usage = USAGE)]
#[command(mut_group("named", |group| group.required(true)))]
pub struct Retain {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    selection: Selection,

    /// Delete the segments that lie wholly below this offset
    #[arg(long, value_name = "OFFSET", group = "rule", value_parser = values::offset())]
    #[arg(allow_negative_numbers = true)]
    below: Option<i64>,

    /// Delete segments up to the first with a record newer than this age (7d), date or time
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
        let partitions = self.selection.resolve(segue.bucket()).await?;
        if let Some(pair) = partitions
            .windows(2)
            .find(|p| p[0].topic_id() != p[1].topic_id())
        {
            let (topic, one, other) = (pair[0].topic(), pair[0].topic_id(), pair[1].topic_id());
            return Err(Failure::Failed(format!(
                "the topic {topic} has several ids, such as {one} and {other}; give one to --topic-id"
            )));
        }
        let runs = stream::iter(&partitions).map(|p| self.retain(&segue, p, retention, console));
        let mut outcomes: Vec<_> = runs.buffered(CONCURRENT).collect().await;
        if let [Err(_)] = outcomes[..] {
            return outcomes.remove(0).map(drop);
        }
        let mut failed = 0;
        for outcome in outcomes {
            match outcome {
                Ok((expired, summary)) => {
                    if !expired.is_empty() {
                        let headings = ["START", "END", "SIZE", "NEWEST RECORD", "ID"];
                        let printed = print(table(headings, expired.iter().map(cells)));
                        printed.or_else(Failure::unless_pipe_closed)?;
                    }
                    console.note(summary);
                }
                Err(failure) => {
                    failure.report(console);
                    failed += 1;
                }
            }
        }
        match failed {
            0 => Ok(()),
            _ => Err(Failure::Failed(format!(
                "{} failed",
                count(failed, "partition")
            ))),
        }
    }

    /// Returns the expired segments, and what became of them.
    async fn retain(
        &self,
        segue: &Segue,
        name: &TopicIdPartition,
        retention: Retention,
        console: &Console,
    ) -> Outcome<(Vec<RemoteLogSegmentMetadata>, String)> {
        let log = segue.log_by_id(name.clone()).await?;
        if !self.force
            && let Some(objection) = objection_to_change(&log).await?
        {
            match self.dry_run {
                true => console.warn(objection),
                false => return Err(Failure::Failed(objection)),
            }
        }
        let before = log.view().await?.start;
        let bar = console.bar(name, Unit::Segments);
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let expired = match self.dry_run {
            true => log.expired_segments(retention).await?,
            false => (log.apply_retention_with(retention, progress).await).map_err(|error| {
                Failure::from(error.context(name)).advise("run it again to finish")
            })?,
        };
        let bytes = expired.iter().map(RemoteLogSegmentMetadata::size).sum();
        let amount = format!("{} ({})", count(expired.len(), "segment"), size(bytes));
        let view = log.view().await?;
        let summary = match view.start {
            start if expired.is_empty() && start > before => {
                format!("no whole segment has expired; it now starts at {start}")
            }
            _ if expired.is_empty() => "no whole segment has expired".to_owned(),
            _ if self.dry_run => format!("would delete {amount}; this dry run deleted nothing"),
            start if start < view.high_watermark => {
                format!("deleted {amount}; it now starts at {start}")
            }
            _ => format!("deleted {amount}; it is now empty"),
        };
        Ok((expired, format!("{name}: {summary}")))
    }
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
