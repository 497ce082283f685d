//! `segue status`: who owns each topic, whether it is encrypted, and when it was last written.

use segue::format::Uuid;
use segue::owners::{self, TopicStatus};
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
        let rows = Vec::from_iter(topics.iter().map(Row::of));
        if self.json {
            print_json(&Report { topics: rows })?;
        } else if rows.is_empty() {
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
            print(table(headings, rows.iter().map(Row::cells)))?;
        }
        let problems = Vec::from_iter(topics.iter().filter_map(|topic| topic.problem.as_ref()));
        problems.iter().for_each(|problem| console.error(problem));
        if problems.is_empty() {
            return Ok(());
        }
        let failure = Failure::Failed(format!(
            "{} cannot be read",
            count(problems.len(), "owner record")
        ));
        Err(failure.advise("`segue owner --set CLUSTER_ID --topic NAME` writes a new one"))
    }
}

#[derive(Serialize)]
struct Report<'a> {
    topics: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    topic: &'a str,
    topic_id: Uuid,
    owner: Option<&'a str>,
    owner_seen: Option<i64>,
    encrypted: bool,
    deleted: Option<i64>,
    newest_write: Option<i64>,
}

impl<'a> Row<'a> {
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
