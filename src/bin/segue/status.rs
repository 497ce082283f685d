//! `segue status`: who owns each topic and when it was last written, and which times a backup can be restored to.

use segue::backup::{Backup, BackupStatus, BrokerStatus};
use segue::format::Uuid;
use segue::owners::{self, TopicStatus};
use segue::storage::Bucket;
use serde::Serialize;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::{print, print_json};
use crate::store::StoreArgs;
use crate::text::{count, or_unknown, printable, table, time};

const EXAMPLES: &str = "\
Examples:
  segue status s3://archive/kafka
  segue status s3://archive/kafka --json | jq '.topics[] | select(.encrypted | not) | .topic'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    #[command(flatten)]
    store: StoreArgs,

    /// Write a JSON object in place of the table
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self, console: &Console) -> Outcome {
        let bucket = self.store.open().await?;
        let topics = owners::status(&bucket).await?;
        let rows = Vec::from_iter(topics.iter().map(TopicRow::of));
        let (backups, unread) = read_backups(&bucket).await;
        if self.json {
            print_json(&Report {
                topics: rows,
                backups: &backups,
            })?;
        } else if rows.is_empty() && backups.is_empty() {
            console.note(format_args!("{bucket} has no topics"));
        } else {
            let headings = [
                "TOPIC",
                "TOPIC ID",
                "OWNER",
                "OWNER SEEN",
                "ENCRYPTED",
                "NEWEST WRITE",
            ];
            let topics =
                (!rows.is_empty()).then(|| table(headings, rows.iter().map(TopicRow::cells)));
            let parts = topics
                .into_iter()
                .chain(backups.iter().map(BackupRow::text));
            print(Vec::from_iter(parts).join("\n"))?;
        }
        let problems = Vec::from_iter(topics.iter().filter_map(|topic| topic.problem.as_ref()));
        for problem in problems.iter().copied().chain(&unread) {
            console.error(problem);
        }
        if problems.is_empty() && unread.is_empty() {
            return Ok(());
        } else if problems.is_empty() {
            return Err(Failure::Failed(
                "part of the backup cannot be read".to_owned(),
            ));
        }
        let failure = Failure::Failed(format!("{} cannot be read", count(problems.len(), "topic")));
        Err(failure
            .advise("`segue owner --set CLUSTER_ID --topic NAME` replaces a damaged owner record"))
    }
}

/// Also returns an error for each part that cannot be read.
async fn read_backups(bucket: &Bucket) -> (Vec<BackupRow>, Vec<segue::Error>) {
    let mut rows = Vec::new();
    let mut unread = Vec::new();
    let all = Backup::all(bucket).await.map_err(|e| unread.push(e));
    for backup in all.unwrap_or_default() {
        if let Ok(Some(status)) = backup.status().await.map_err(|e| unread.push(e)) {
            rows.push(BackupRow::of(&backup, &status));
            unread.extend(status.problems);
        }
    }
    (rows, unread)
}

#[derive(Serialize)]
struct Report<'a> {
    topics: Vec<TopicRow<'a>>,
    backups: &'a [BackupRow],
}

#[derive(Serialize)]
struct TopicRow<'a> {
    topic: &'a str,
    topic_id: Uuid,
    owner: Option<&'a str>,
    owner_seen: Option<i64>,
    encrypted: bool,
    deleted: Option<i64>,
    newest_write: Option<i64>,
}

impl<'a> TopicRow<'a> {
    fn of(status: &'a TopicStatus) -> Self {
        Self {
            topic: &status.topic,
            topic_id: status.topic_id,
            owner: status.owner.as_deref(),
            owner_seen: status.owner_seen,
            encrypted: status.encrypted,
            deleted: status.deleted,
            newest_write: status.newest_write,
        }
    }

    fn cells(&self) -> [String; 6] {
        let deleted = self.deleted.map_or("", |_| " (deleted)");
        [
            printable(self.topic.as_bytes()) + deleted,
            self.topic_id.to_string(),
            or_unknown(self.owner.map(|id| printable(id.as_bytes()))),
            or_unknown(self.owner_seen.map(time)),
            if self.encrypted { "yes" } else { "no" }.to_owned(),
            or_unknown(self.newest_write.map(time)),
        ]
    }
}

#[derive(Serialize)]
struct BackupRow {
    id: Uuid,
    cluster_id: Option<String>,
    from: i64,
    to: i64,
    brokers: Vec<BrokerStatus>,
    missed: Vec<MissedRow>,
}

#[derive(Serialize)]
struct MissedRow {
    topic: String,
    partition: i32,
    start_offset: i64,
    next_offset: i64,
}

impl BackupRow {
    fn of(backup: &Backup, status: &BackupStatus) -> Self {
        let missed = status.missed.iter().map(|(partition, offsets)| MissedRow {
            topic: partition.topic().to_owned(),
            partition: partition.partition(),
            start_offset: offsets.start,
            next_offset: offsets.end,
        });
        Self {
            id: backup.id(),
            cluster_id: backup.cluster_id().map(str::to_owned),
            from: *status.window.start(),
            to: *status.window.end(),
            brokers: status.brokers.clone(),
            missed: missed.collect(),
        }
    }

    fn text(&self) -> String {
        let cluster = or_unknown(self.cluster_id.as_ref().map(|id| printable(id.as_bytes())));
        let id = self.id;
        let from = time(self.from);
        let to = time(self.to);
        let cells = |broker: &BrokerStatus| {
            let lag = (broker.last_cut - broker.complete_to).max(0) as f64 / 1000.0;
            [
                broker.node_id.to_string(),
                time(broker.last_cut),
                format!("{lag:.1} s"),
            ]
        };
        let mut text = format!(
            "The backup {id} of the cluster {cluster} can be restored to any time from {from} to {to}.\n"
        );
        text += &table(
            ["BROKER", "LAST CUT", "LAG"],
            self.brokers.iter().map(cells),
        );
        for missed in &self.missed {
            let topic = &missed.topic;
            let partition = missed.partition;
            let first = missed.start_offset;
            let last = missed.next_offset - 1;
            text += &format!(
                "{topic}-{partition}: offsets {first} to {last} were deleted before they were backed up\n"
            );
        }
        text
    }
}
