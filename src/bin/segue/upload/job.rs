//! The tiering of one partition, and its report.

use segue::Segue;
use segue::log::{PartitionFolder, Tiering, UploadReport};
use segue::storage::{RemoteLogSegmentMetadata, TopicIdPartition};

use crate::console::Console;
use crate::failure::{ACCEPT, Failure, Outcome};
use crate::output::print;
use crate::text::{count, size};

#[derive(clap::Args, Clone, Copy)]
pub struct JobFlags {
    /// Upload the active segment too, as far as it has whole batches below the high watermark
    #[arg(long)]
    include_active: bool,

    /// List what would be uploaded and deleted, and write nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Read back what is tiered of the folders' offsets, and upload again what is damaged
    #[arg(long)]
    repair: bool,

    /// Take a file that ends before the next begins for compacted, though nothing else shows that
    #[arg(long)]
    compacted: bool,

    /// Whether the broker's log-start-offset-checkpoint moves the bucket's log start. By default it
    /// does only if DeleteRecords, and not a leader's retention, must have written it
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    follow_deletes: Option<bool>,

    /// Add to a partition even if a broker tiered it
    #[arg(long)]
    pub force: bool,
}

impl JobFlags {
    pub async fn open(self, segue: &Segue, partition: &TopicIdPartition) -> Outcome<Tiering> {
        let mut tiering = Tiering::new(&segue.log_by_id(partition.clone()).await?)
            .include_active(self.include_active)
            .dry_run(self.dry_run)
            .repair(self.repair)
            .compacted(self.compacted);
        if let Some(follow) = self.follow_deletes {
            tiering = tiering.follow_deletes(follow);
        }
        Ok(tiering)
    }

    /// Says what an upload did.
    pub fn describe(
        self,
        partition: &TopicIdPartition,
        report: &UploadReport,
        console: &Console,
    ) -> Outcome {
        let amount = |segments: &[RemoteLogSegmentMetadata]| {
            let bytes = segments.iter().map(RemoteLogSegmentMetadata::size).sum();
            format!("{} ({})", count(segments.len(), "segment"), size(bytes))
        };
        let (uploaded, replaced) = if self.dry_run {
            ("would upload", "would replace")
        } else {
            ("uploaded", "replaced")
        };
        let mut summary = format!("{partition}: {uploaded} {}", amount(&report.uploaded));
        if !report.replaced.is_empty() {
            summary += &format!(", {replaced} {}", amount(&report.replaced));
        }
        summary += &format!(", {} already tiered", report.already_tiered);
        if let Some(offset) = report.uncommitted_from {
            summary += &format!(
                "; offsets from {offset} on were left out: they reach past the high watermark"
            );
        } else if report.active_left_out {
            summary += "; the active segment was left out (--include-active uploads it)";
        }
        let lists = [("upload", &report.uploaded), ("delete", &report.replaced)];
        for (action, segments) in lists.into_iter().filter(|_| self.dry_run) {
            for segment in segments {
                let first = segment.start_offset();
                let last = segment.end_offset();
                let bytes = size(segment.size());
                let line = format!("{partition}: {action} offsets {first} to {last} ({bytes})\n");
                print(line).or_else(Failure::unless_pipe_closed)?;
            }
        }
        console.note(summary);
        Ok(())
    }
}

/// A message for each loss or damage that an upload found. The last says what can be done.
pub fn losses(
    partition: &TopicIdPartition,
    problems: impl Iterator<Item = segue::Error>,
) -> Vec<String> {
    let mut messages = Vec::from_iter(problems.map(|error| error.context(partition).to_string()));
    if let Some(last) = messages.last_mut() {
        *last += &format!(
            "; upload another replica's folder, with --include-active if need be; {ACCEPT}"
        );
    }
    messages
}

/// Uploads `folder` under a progress bar.
pub async fn upload(
    tiering: &Tiering,
    folder: &PartitionFolder,
    console: &Console,
) -> Outcome<UploadReport> {
    let tiering = tiering
        .clone()
        .on_progress(console.byte_progress(folder.partition()));
    let report = tiering.upload_with_report(folder).await;
    Ok(report.map_err(|error| error.context(folder.partition()))?)
}
