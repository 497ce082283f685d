//! `segue verify`: reads everything, and reports what is wrong.
//!
//! Each partition's findings are written as soon as it is done, since a large store takes hours.

use std::time::Duration;

use futures::{StreamExt, stream};
use segue::ErrorKind::{Corrupt, Missing, NotFound};
use segue::format::Uuid;
use segue::log::Verification;
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Segue};
use serde::Serialize;

use crate::console::Console;
use crate::failure::{Failure, Outcome, REPAIR};
use crate::output::{print, print_json};
use crate::select::Selection;
use crate::store::{PrefetchFlags, StoreArgs, objection_to_change};
use crate::text::{count, printable, size};

/// Partitions read at once. They share one memory budget.
const CONCURRENT: usize = 8;

const EXAMPLES: &str = "\
Examples:
  segue verify s3://archive/kafka
  segue verify ./store orders-0
  segue verify s3://archive/kafka --topic orders --json
  segue verify s3://archive/kafka --delete-orphans 1d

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
struct Checked<'a> {
    partition: &'a TopicIdPartition,
    found: Verification,
    deleted: Vec<(String, u64)>,
}

impl Verify {
    pub async fn run(self, console: &Console) -> Outcome {
        let segue = self.prefetch.stack(self.store.open().await?)?;
        let bucket = segue.bucket();
        let partitions = self.selection.resolve(bucket).await?;
        let checks = stream::iter(&partitions).map(|p| self.check(&segue, p, console));
        let mut checks = checks.buffered(CONCURRENT);
        let (mut all, mut printed) = (Vec::new(), Ok(()));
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
            printed = print_json(&Vec::from_iter(all.iter().map(Checked::row)));
        }

        let problems = all.iter().flat_map(|checked| &checked.found.problems);
        let problems: Vec<ErrorKind> = problems.map(segue::Error::kind).collect();
        if problems.is_empty() {
            return match all.iter().all(Checked::is_absent) {
                true => Err(self.selection.nothing_found(bucket)),
                false => printed,
            };
        }
        // Even if the pipe has closed: what was found must not pass for success.
        let found = count(problems.len(), "problem");
        let failure = Failure::Failed(format!("found {found} in {bucket}"));
        // What is only of an unknown version, or over a limit, may be sound and must not be replaced.
        let damaged = |kind: &ErrorKind| matches!(kind, Corrupt | Missing | NotFound);
        Err(match problems.iter().any(damaged) {
            true => failure.advise(REPAIR),
            false => failure,
        })
    }

    async fn check<'a>(
        &self,
        segue: &Segue,
        partition: &'a TopicIdPartition,
        console: &Console,
    ) -> Outcome<Checked<'a>> {
        let found = segue
            .verify(partition, console.byte_progress(partition))
            .await;
        let mut found = found.map_err(|error| error.context(partition))?;
        let mut deleted = Vec::new();
        if let Some(age) = self.delete_orphans.filter(|_| !found.orphans.is_empty()) {
            let objection = match (found.problems.is_empty(), self.force) {
                (false, _) => Some(format!(
                    "{partition} has problems, which they may help to repair"
                )),
                (_, true) => None,
                _ => objection_to_change(&segue.log_by_id(partition.clone()).await?).await?,
            };
            match objection {
                Some(objection) => console.warn(format_args!("orphans were kept: {objection}")),
                None => deleted = segue.delete_orphans(partition, age).await?,
            }
            deleted.sort_unstable();
            found
                .orphans
                .retain(|orphan| deleted.binary_search(orphan).is_err());
        }
        Ok(Checked {
            partition,
            found,
            deleted,
        })
    }
}

#[derive(Serialize)]
struct Row<'a> {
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
    orphans: Vec<Object<'a>>,
    deleted_orphans: Vec<Object<'a>>,
}

#[derive(Serialize)]
struct Problem {
    kind: String,
    message: String,
    start_offset: Option<i64>,
    next_offset: Option<i64>,
}

#[derive(Serialize)]
struct Object<'a> {
    key: &'a str,
    bytes: u64,
}

fn objects(found: &[(String, u64)]) -> Vec<Object<'_>> {
    let objects = found
        .iter()
        .map(|(key, bytes)| Object { key, bytes: *bytes });
    objects.collect()
}

impl Checked<'_> {
    /// Whether only an empty folder remains. An empty log that was tiered has a non-zero offset.
    fn is_absent(&self) -> bool {
        let found = &self.found;
        found.segments == 0
            && self.deleted.is_empty()
            && found.offsets.as_ref().is_none_or(|o| o.end == 0)
    }

    fn row(&self) -> Row<'_> {
        let (partition, found) = (self.partition, &self.found);
        let problem = |error: &segue::Error| Problem {
            kind: format!("{:?}", error.kind()),
            message: error.to_string(),
            start_offset: error.offsets().map(|offsets| offsets.start),
            next_offset: error.offsets().map(|offsets| offsets.end),
        };
        Row {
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
            orphans: objects(&found.orphans),
            deleted_orphans: objects(&self.deleted),
        }
    }

    fn report(&self) -> String {
        let (partition, found) = (self.partition, &self.found);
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
        for (label, objects) in [("orphan", &found.orphans), ("deleted", &self.deleted)] {
            let objects = objects.iter();
            lines
                .extend(objects.map(|(key, bytes)| format!("  {label}: {key} ({})", size(*bytes))));
        }
        let lines = lines.iter().map(|line| printable(line.as_bytes()) + "\n");
        lines.collect()
    }
}
