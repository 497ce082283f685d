//! `segue verify`: reads everything, and reports what is wrong.
//!
//! Each partition's findings are written as soon as it is done, since a large store takes hours.

use std::ops::Range;
use std::time::Duration;

use futures::{StreamExt, stream};
use segue::backup::{Backup, BackupCheck};
use segue::format::Uuid;
use segue::log::Verification;
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Segue};
use serde::Serialize;

use crate::console::Console;
use crate::failure::{ACCEPT, Failure, Outcome, REPAIR};
use crate::output::{print, print_json};
use crate::select::Selection;
use crate::store::{PrefetchFlags, StoreArgs};
use crate::text::{count, printable, size};

/// Partitions read at once. They share one memory budget.
const CONCURRENT: usize = 8;

const EXAMPLES: &str = "\
Examples:
  segue verify s3://archive/kafka
  segue verify ./store orders-0
  segue verify s3://archive/kafka --topic orders --json
  segue verify s3://archive/kafka --delete-orphans 1d
  segue verify s3://archive/kafka orders-0 --accept-holes

It exits 1 if it finds a problem, or nothing to verify. Orphaned objects are listed, but do no harm
and are no problem.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Verify {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    selection: Selection,

    /// Write a JSON array in place of the report
    #[arg(long)]
    json: bool,

    /// Record the lost offsets as accepted, so that readers skip them; nothing is deleted
    #[arg(long)]
    accept_holes: bool,

    /// Delete the data and indexes that have no manifest and are older than this, such as 1d
    #[arg(long, value_name = "OLDER_THAN", value_parser = humantime::parse_duration)]
    delete_orphans: Option<Duration>,

    /// Delete orphans from a partition even if a broker tiered it
    #[arg(long, requires = "delete_orphans")]
    force: bool,

    #[command(flatten)]
    prefetch: PrefetchFlags,
}

/// The result for one partition.
struct VerifiedPartition<'a> {
    partition: &'a TopicIdPartition,
    found: Verification,
    deleted: Vec<(String, u64)>,
}

impl Verify {
    pub async fn run(self, console: &Console) -> Outcome {
        let segue = self
            .prefetch
            .stack(self.store.open().await?)?
            .force(self.force);
        let bucket = segue.bucket();
        let partitions = self.selection.resolve(bucket).await?;
        let checks = stream::iter(&partitions).map(|p| self.check(&segue, p, console));
        let mut checks = checks.buffered(CONCURRENT);
        let mut all = Vec::new();
        let mut printed = Ok(());
        while printed.is_ok()
            && let Some(checked) = checks.next().await
        {
            let checked = checked?;
            if !self.json {
                printed = print(checked.report());
            }
            all.push(checked);
        }
        if self.json {
            printed = print_json(&Vec::from_iter(all.iter().map(VerifiedPartition::row)));
        }

        let is_whole_store = self.selection.partition.is_none() && self.selection.topic.is_none();
        let mut backups = Vec::new();
        if is_whole_store && printed.is_ok() {
            for backup in Backup::all(bucket).await? {
                let check = backup.verify(&segue).await?;
                if !self.json {
                    printed = print(backup_report(&backup, &check));
                }
                check.problems.iter().for_each(|error| console.error(error));
                backups.push(check);
            }
        }
        let of_backups: usize = backups.iter().map(|check| check.problems.len()).sum();

        let problems = all.iter().flat_map(|checked| &checked.found.problems);
        let problems = Vec::from_iter(problems);
        if problems.is_empty() && of_backups == 0 {
            return if all.iter().all(VerifiedPartition::is_absent) && backups.is_empty() {
                Err(self.selection.nothing_found(bucket))
            } else {
                printed
            };
        }
        // Even if the pipe has closed: what was found must not pass for success.
        let found = count(problems.len() + of_backups, "problem");
        let failure = Failure::Failed(format!("found {found} in {bucket}"));
        Err(if problems.iter().any(|error| error.is_loss()) {
            failure.advise(REPAIR).advise(ACCEPT)
        } else {
            failure
        })
    }

    async fn check<'a>(
        &self,
        segue: &Segue,
        partition: &'a TopicIdPartition,
        console: &Console,
    ) -> Outcome<VerifiedPartition<'a>> {
        let found = segue
            .verify(partition, console.byte_progress(partition))
            .await;
        let mut found = found.map_err(|error| error.context(partition))?;
        let was_sound = found.problems.is_empty();
        if self.accept_holes && !found.holes.is_empty() {
            accept_holes(segue, partition, &mut found).await?;
        }
        let mut deleted = Vec::new();
        if let Some(age) = self.delete_orphans.filter(|_| !found.orphans.is_empty()) {
            if was_sound {
                match segue.delete_orphans(partition, age).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => {
                        console.warn(format_args!("orphans were kept: {error}"))
                    }
                    outcome => deleted = outcome?,
                }
            } else {
                console.warn(format_args!(
                    "orphans were kept: {partition} has problems, which they may help to repair"
                ));
            }
            deleted.sort_unstable();
            found
                .orphans
                .retain(|orphan| deleted.binary_search(orphan).is_err());
        }
        Ok(VerifiedPartition {
            partition,
            found,
            deleted,
        })
    }
}

fn backup_report(backup: &Backup, check: &BackupCheck) -> String {
    let packs = count(check.packs, "pack");
    let bytes = size(check.bytes);
    let verdict = match check.problems.len() {
        0 => "ok".to_owned(),
        problems => count(problems, "problem"),
    };
    format!("backup {}: {verdict}; read {packs}, {bytes}\n", backup.id())
}

/// What is accepted is no longer among the problems.
async fn accept_holes(
    segue: &Segue,
    partition: &TopicIdPartition,
    found: &mut Verification,
) -> Outcome {
    let log = segue.log_by_id(partition.clone()).await?;
    for hole in found.holes.drain(..) {
        log.accept_hole(hole.clone()).await?;
        found.problems.retain(|error| {
            !error
                .offsets()
                .is_some_and(|lost| lost.contains(&hole.start))
        });
        found.accepted.push(hole);
    }
    found.accepted.sort_unstable_by_key(|hole| hole.start);
    Ok(())
}

#[derive(Serialize)]
struct VerifiedRow<'a> {
    topic: &'a str,
    partition: i32,
    topic_id: Uuid,
    start_offset: Option<i64>,
    next_offset: Option<i64>,
    segments: usize,
    batches: u64,
    records: u64,
    bytes: u64,
    deleted_meanwhile: usize,
    problems: Vec<Problem>,
    accepted_holes: Vec<HoleRow>,
    orphans: Vec<ObjectRow<'a>>,
    deleted_orphans: Vec<ObjectRow<'a>>,
}

#[derive(Serialize)]
struct Problem {
    kind: String,
    message: String,
    start_offset: Option<i64>,
    next_offset: Option<i64>,
}

#[derive(Serialize)]
struct HoleRow {
    start_offset: i64,
    next_offset: i64,
}

#[derive(Serialize)]
struct ObjectRow<'a> {
    key: &'a str,
    bytes: u64,
}

fn objects(found: &[(String, u64)]) -> Vec<ObjectRow<'_>> {
    let objects = found
        .iter()
        .map(|(key, bytes)| ObjectRow { key, bytes: *bytes });
    objects.collect()
}

impl VerifiedPartition<'_> {
    /// Whether only an empty folder remains. An empty log that was tiered has a non-zero offset.
    fn is_absent(&self) -> bool {
        let found = &self.found;
        found.segments == 0
            && self.deleted.is_empty()
            && found.offsets.as_ref().is_none_or(|o| o.end == 0)
    }

    fn row(&self) -> VerifiedRow<'_> {
        let partition = self.partition;
        let found = &self.found;
        let problem = |error: &segue::Error| Problem {
            kind: format!("{:?}", error.kind()),
            message: error.to_string(),
            start_offset: error.offsets().map(|offsets| offsets.start),
            next_offset: error.offsets().map(|offsets| offsets.end),
        };
        let offsets = |hole: &Range<i64>| HoleRow {
            start_offset: hole.start,
            next_offset: hole.end,
        };
        VerifiedRow {
            topic: partition.topic(),
            partition: partition.partition(),
            topic_id: partition.topic_id(),
            start_offset: found.offsets.as_ref().map(|offsets| offsets.start),
            next_offset: found.offsets.as_ref().map(|offsets| offsets.end),
            segments: found.segments,
            batches: found.batches,
            records: found.records,
            bytes: found.bytes,
            deleted_meanwhile: found.deleted_meanwhile,
            problems: found.problems.iter().map(problem).collect(),
            accepted_holes: found.accepted.iter().map(offsets).collect(),
            orphans: objects(&found.orphans),
            deleted_orphans: objects(&self.deleted),
        }
    }

    fn report(&self) -> String {
        let partition = self.partition;
        let found = &self.found;
        let verdict = match found.problems.len() {
            0 if self.is_absent() => "no segments".to_owned(),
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
        if found.deleted_meanwhile > 0 {
            let segments = count(found.deleted_meanwhile, "segment");
            lines.push(format!(
                "  note: someone else deleted or replaced {segments} meanwhile"
            ));
        }
        lines.extend(
            found
                .problems
                .iter()
                .map(|error| format!("  problem: {error}")),
        );
        for Range { start, end } in &found.accepted {
            lines.push(format!(
                "  accepted: offsets {start} to {} are lost",
                end - 1
            ));
        }
        for (label, objects) in [("orphan", &found.orphans), ("deleted", &self.deleted)] {
            let objects = objects.iter();
            lines
                .extend(objects.map(|(key, bytes)| format!("  {label}: {key} ({})", size(*bytes))));
        }
        let lines = lines.iter().map(|line| printable(line.as_bytes()) + "\n");
        lines.collect()
    }
}
