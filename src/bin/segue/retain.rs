//! `segue retain`: deletes the oldest segments of partitions.
//!
//! The list of deleted segments is written last, so that a closed pipe cannot end the job halfway.

use clap::ArgGroup;
use futures::{StreamExt, stream};
use segue::log::{Retention, RetentionPolicy};
use segue::prefetch::PrefetchOptions;
use segue::storage::{RemoteLogSegmentMetadata, TopicIdPartition};
use segue::{ErrorKind, Segue};

use crate::console::{Console, Unit};
use crate::failure::{Failure, Outcome};
use crate::output::print;
use crate::select::Selection;
use crate::store::StoreArgs;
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

Only whole segments are deleted. What a cursor in the same store has yet to read is kept.";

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

    /// Delete even what a cursor has yet to read, and from a partition that a broker tiered
    #[arg(long)]
    force: bool,
}

impl Retain {
    pub async fn run(self, console: &Console) -> Outcome {
        let retention = self.below.map(Retention::BelowOffset);
        let retention = retention.or(self.older_than.map(Retention::OlderThan));
        let retention =
            retention.ok_or_else(|| Failure::Usage("give --below or --older-than".to_owned()))?;
        let policy = RetentionPolicy::from(retention).ignore_cursors(self.force);
        let segue =
            Segue::new(self.store.open().await?, &PrefetchOptions::default())?.force(self.force);
        let partitions = self.selection.resolve(segue.bucket()).await?;
        if let Some(pair) = partitions
            .windows(2)
            .find(|p| p[0].topic_id() != p[1].topic_id())
        {
            let topic = pair[0].topic();
            let one = pair[0].topic_id();
            let other = pair[1].topic_id();
            return Err(Failure::Failed(format!(
                "the topic {topic} has several ids, such as {one} and {other}; give one to --topic-id"
            )));
        }
        let runs =
            stream::iter(&partitions).map(|p| self.retain(&segue, p, policy.clone(), console));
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
        policy: RetentionPolicy,
        console: &Console,
    ) -> Outcome<(Vec<RemoteLogSegmentMetadata>, String)> {
        let log = segue.log_by_id(name.clone()).await?;
        let before = log.view().await?.start;
        let bar = console.bar(name, Unit::Segments);
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let expired = if self.dry_run {
            log.expired_segments(policy).await?
        } else {
            log.apply_retention_with(policy, progress)
                .await
                .map_err(|error| match error.kind() {
                    ErrorKind::Conflict => Failure::from(error),
                    _ => Failure::from(error.context(name)).advise("run it again to finish"),
                })?
        };
        if let Some(refusal) = &expired.refusal {
            console.warn(refusal);
        }
        if let Some(cursor) = &expired.held_by {
            console.warn(format_args!(
                "{name}: more has expired, but {cursor}; delete that cursor, or give --force"
            ));
        }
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
        Ok((expired.segments, format!("{name}: {summary}")))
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
