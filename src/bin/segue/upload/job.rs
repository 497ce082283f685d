//! The tiering of one partition, and its report.

use segue::Segue;
use segue::log::{PartitionFolder, RemoteLog, Tiering, UploadReport};
use segue::storage::{RemoteLogSegmentMetadata, TopicIdPartition};

use crate::console::Console;
use crate::failure::{Failure, Outcome, REPAIR};
use crate::output::print;
use crate::store::objection_to_change;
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
    force: bool,
}

impl JobFlags {
    /// Opens the log of `partition`, unless a broker tiered it.
    pub async fn open(
        self,
        segue: &Segue,
        partition: &TopicIdPartition,
        console: &Console,
    ) -> Outcome<Tiering> {
        let log = segue.log_by_id(partition.clone()).await?;
        if !self.force
            && let Some(objection) = objection_to_change(&log).await?
        {
            match self.dry_run {
                true => console.warn(objection),
                false => return Err(Failure::Failed(objection)),
            }
        }
        Ok(self.tiering(&log))
    }

    fn tiering(self, log: &RemoteLog) -> Tiering {
        let tiering = Tiering::new(log)
            .include_active(self.include_active)
            .dry_run(self.dry_run)
            .repair(self.repair)
            .compacted(self.compacted);
        self.follow_deletes
            .into_iter()
            .fold(tiering, Tiering::follow_deletes)
    }

    /// Says what an upload did, and fails if it found the bucket damaged.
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
        let (uploaded, replaced) = match self.dry_run {
            true => ("would upload", "would replace"),
            false => ("uploaded", "replaced"),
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
                let (first, last, bytes) = (
                    segment.start_offset(),
                    segment.end_offset(),
                    size(segment.size()),
                );
                let line = format!("{partition}: {action} offsets {first} to {last} ({bytes})\n");
                print(line).or_else(Failure::unless_pipe_closed)?;
            }
        }
        console.note(summary);
        let damaged = count(report.damaged.len(), "tiered segment");
        match (report.damaged.len(), self.repair) {
            (0, _) => Ok(()),
            (_, false) => Err(
                Failure::Failed(format!("{partition}: {damaged} cannot be read")).advise(REPAIR),
            ),
            (_, true) => Err(Failure::Failed(format!(
                "{partition}: {damaged} cannot be repaired from this folder; try another replica's, or \
                 --include-active"
            ))),
        }
    }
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
    let report = tiering.upload(folder).await;
    Ok(report.map_err(|error| error.context(folder.partition()))?)
}
