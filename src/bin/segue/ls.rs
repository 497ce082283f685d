//! `segue ls`: lists partitions or segments.
//!
//! It works from a partition's snapshot, which reads every manifest. All that can be read is listed,
//! and the rest is reported after it.

use futures::{StreamExt, stream};
use segue::Segue;
use segue::format::{EpochHistory, Uuid};
use segue::log::LogView;
use segue::prefetch::PrefetchOptions;
use segue::storage::{RemoteLogSegmentMetadata, TopicIdPartition};
use serde::Serialize;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::{print, print_json};
use crate::select::Selection;
use crate::store::StoreArgs;
use crate::text::{count, or_unknown, size, table, time};

/// Partitions surveyed at once. Each reads its own manifests many at a time.
const CONCURRENT: usize = 32;

const EXAMPLES: &str = "\
Examples:
  segue ls s3://archive/kafka
  segue ls s3://archive/kafka orders-0
  segue ls s3://archive/kafka --topic orders
  segue ls ./store --json | jq 'map(.bytes) | add'

With a partition, it lists that partition's segments.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Ls {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    selection: Selection,

    /// Write a JSON array in place of the table
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub async fn run(self, console: &Console) -> Outcome {
        let bucket = self.store.open().await?;
        let partitions = self.selection.resolve(&bucket).await?;
        let segue = Segue::new(bucket.clone(), &PrefetchOptions::default())?;
        let surveys = stream::iter(partitions).map(|partition| Survey::of(&segue, partition));
        let mut surveys: Vec<Survey> = surveys.buffered(CONCURRENT).collect().await;
        // An empty folder remains after its last file is deleted, unlike a prefix in S3.
        surveys.retain(|survey| !survey.is_absent());

        if surveys.is_empty() && !self.json {
            console.note(match &self.selection.partition {
                Some(name) => format!("{bucket} has no segments of {name}"),
                None => format!("{bucket} has no partitions"),
            });
        } else if self.selection.partition.is_some() {
            self.print_segments(&surveys)?;
        } else {
            self.print_partitions(&surveys)?;
        }

        surveys.retain(|survey| !survey.errors.is_empty());
        for error in surveys.iter().flat_map(|survey| &survey.errors) {
            console.error(error);
        }
        match surveys.len() {
            0 => Ok(()),
            failed => Err(Failure::Failed(format!(
                "{} could not be listed in full",
                count(failed, "partition")
            ))),
        }
    }

    fn print_partitions(&self, surveys: &[Survey]) -> Outcome {
        let rows: Vec<_> = surveys.iter().map(PartitionRow::of).collect();
        if self.json {
            return print_json(&rows);
        }
        let headings = ["PARTITION", "TOPIC ID", "START", "NEXT", "SEGMENTS", "SIZE"];
        print(table(headings, rows.iter().map(PartitionRow::cells)))?;
        print(total(surveys))
    }

    fn print_segments(&self, surveys: &[Survey]) -> Outcome {
        let mut rows = Vec::new();
        for Survey { segments, view, .. } in surveys {
            rows.extend(segments.iter().map(|s| SegmentRow::of(s, view.as_ref())));
        }
        if self.json {
            return print_json(&rows);
        }
        let headings = [
            "START",
            "END",
            "SIZE",
            "EPOCHS",
            "NEWEST RECORD",
            "ID",
            "BRANCH",
            "ENCRYPTED",
        ];
        print(table(headings, rows.iter().map(SegmentRow::cells)))?;
        print(total(surveys))
    }
}

fn total(surveys: &[Survey]) -> String {
    let segments = || surveys.iter().flat_map(|survey| &survey.segments);
    format!(
        "total: {}, {}, {}\n",
        count(surveys.len(), "partition"),
        count(segments().count(), "segment"),
        size(segments().map(RemoteLogSegmentMetadata::size).sum())
    )
}

/// What could be learned of a partition.
struct Survey {
    partition: TopicIdPartition,
    segments: Vec<RemoteLogSegmentMetadata>,
    /// `None` if any of it is unreadable, since the offsets and the live branch would be guesses.
    view: Option<LogView>,
    errors: Vec<String>,
}

impl Survey {
    async fn of(segue: &Segue, partition: TopicIdPartition) -> Self {
        let mut survey = Self {
            partition,
            segments: Vec::new(),
            view: None,
            errors: Vec::new(),
        };
        if let Err(error) = survey.fill(segue).await {
            let error = error.context(&survey.partition);
            survey.errors.push(error.to_string());
        }
        survey
    }

    async fn fill(&mut self, segue: &Segue) -> segue::Result<()> {
        let snapshot = segue.snapshot(&self.partition).await?;
        self.errors = snapshot.unreadable().map(ToString::to_string).collect();
        self.segments = snapshot.segments().cloned().collect();
        if self.errors.is_empty() {
            self.view = Some(snapshot.view()?.clone());
        }
        Ok(())
    }

    fn is_absent(&self) -> bool {
        let ends = self.view.as_ref().map(|view| view.high_watermark);
        self.segments.is_empty() && ends == Some(0)
    }
}

#[derive(Serialize)]
struct PartitionRow<'a> {
    topic: &'a str,
    partition: i32,
    topic_id: Uuid,
    start_offset: Option<i64>,
    next_offset: Option<i64>,
    segments: usize,
    bytes: u64,
    errors: &'a [String],
}

impl<'a> PartitionRow<'a> {
    fn of(survey: &'a Survey) -> Self {
        let partition = &survey.partition;
        let segments = &survey.segments;
        Self {
            topic: partition.topic(),
            partition: partition.partition(),
            topic_id: partition.topic_id(),
            start_offset: survey.view.as_ref().map(|view| view.start),
            next_offset: survey.view.as_ref().map(|view| view.high_watermark),
            segments: segments.len(),
            bytes: segments.iter().map(RemoteLogSegmentMetadata::size).sum(),
            errors: &survey.errors,
        }
    }

    fn cells(&self) -> [String; 6] {
        [
            format!("{}-{}", self.topic, self.partition),
            self.topic_id.to_string(),
            or_unknown(self.start_offset),
            or_unknown(self.next_offset),
            self.segments.to_string(),
            size(self.bytes),
        ]
    }
}

#[derive(Serialize)]
struct SegmentRow<'a> {
    id: Uuid,
    start_offset: i64,
    end_offset: i64,
    bytes: u64,
    max_timestamp: i64,
    leader_epochs: &'a EpochHistory,
    broker_id: i32,
    branch: Option<&'static str>,
    encrypted: bool,
}

impl<'a> SegmentRow<'a> {
    fn of(segment: &'a RemoteLogSegmentMetadata, view: Option<&LogView>) -> Self {
        Self {
            id: segment.id(),
            start_offset: segment.start_offset(),
            end_offset: segment.end_offset(),
            bytes: segment.size(),
            max_timestamp: segment.max_timestamp(),
            leader_epochs: segment.leader_epochs(),
            broker_id: segment.broker_id(),
            branch: view.map(|view| branch(segment, view)),
            encrypted: segment.is_encrypted(),
        }
    }

    fn cells(&self) -> [String; 8] {
        let epochs = self.leader_epochs.entries().iter();
        let epochs: Vec<_> = epochs.map(|(epoch, _)| epoch.to_string()).collect();
        [
            self.start_offset.to_string(),
            self.end_offset.to_string(),
            size(self.bytes),
            epochs.join(","),
            time(self.max_timestamp),
            self.id.to_string(),
            or_unknown(self.branch),
            if self.encrypted { "yes" } else { "no" }.to_owned(),
        ]
    }
}

/// Branches never rejoin after a fork, so a segment's two ends say how much of it is live.
fn branch(segment: &RemoteLogSegmentMetadata, view: &LogView) -> &'static str {
    let live = |offset| view.history.epoch_at(offset) == segment.leader_epochs().epoch_at(offset);
    let first = segment.start_offset().max(view.start);
    let last = segment.end_offset();
    if last < view.start {
        "expired"
    } else if !live(first) {
        "dead"
    } else if live(last) {
        "live"
    } else {
        "dead-tail"
    }
}
