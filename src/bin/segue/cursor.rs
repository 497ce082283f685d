//! `segue cursor`: lists, resets and removes replication cursors.
//!
//! A cursor knows nothing of its log, so lag and the place of a reset come from a store. Unless
//! another is named, that is the one which holds the state.

use std::path::PathBuf;

use segue::format::Uuid;
use segue::log::LogView;
use segue::prefetch::PrefetchOptions;
use segue::replication::SavedCursor;
use segue::storage::{TopicIdPartition, TopicPartition};
use segue::{ErrorKind, Segue};
use serde::Serialize;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::{print, print_json};
use crate::select::PartitionArgs;
use crate::store::{ClientFlags, CursorFlag, StateFlags, StoreFlags};
use crate::text::{count, or_unknown, table};
use crate::values::Place;

const EXAMPLES: &str = "\
Examples:
  segue cursor ls --state ./state --store s3://archive/kafka
  segue cursor reset orders-0 --to earliest --state ./state --store s3://archive/kafka
  segue cursor rm orders-0 --cursor standby --state ./state

If `segue replicate` was given no --state, its state is the folder of --to.";

const LS_EXAMPLES: &str = "\
Examples:
  segue cursor ls --state s3://archive/kafka
  segue cursor ls orders-0 --state standby/orders-0 --store ./store --json";

const RESET_EXAMPLES: &str = "\
Examples:
  segue cursor reset orders-0 --to earliest --state s3://archive/kafka
  segue cursor reset orders-0 --to 5000 --cursor standby --state ./state --store ./store

A replicator that is using the cursor stops, and the next one needs an empty folder.";

const RM_EXAMPLES: &str = "\
Examples:
  segue cursor rm orders-0 --state ./state
  segue cursor rm orders-0 --cursor standby --state s3://archive/kafka

A replicator that is using the cursor stops. The folder that it wrote is left as it is.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Cursors {
    #[command(subcommand)]
    action: CursorAction,
}

#[derive(clap::Subcommand)]
enum CursorAction {
    /// List the cursors, with their lag behind the tiered log
    Ls(List),
    /// Start a cursor afresh at a place in the log, even a damaged one or one that does not exist
    Reset(Reset),
    /// Remove a cursor
    Rm(Remove),
}

impl Cursors {
    pub async fn run(self, console: &Console) -> Outcome {
        match self.action {
            CursorAction::Ls(command) => command.run(console).await,
            CursorAction::Reset(command) => command.run(console).await,
            CursorAction::Rm(command) => command.run(console).await,
        }
    }
}

#[derive(clap::Args)]
struct Stores {
    #[command(flatten)]
    state: StateFlags,

    /// The store that has the segments; by default, the same as --state
    #[arg(long, value_name = "STORE")]
    store: Option<String>,

    #[command(flatten)]
    flags: StoreFlags,
}

impl Stores {
    async fn segments(&self) -> Outcome<Segue> {
        let store = self.store.as_ref().unwrap_or(&self.state.state);
        let bucket = self.flags.open(store).await?;
        Ok(Segue::new(bucket, &PrefetchOptions::default())?)
    }
}

#[derive(clap::Args)]
#[command(after_help = LS_EXAMPLES)]
struct List {
    /// List only this partition's cursors
    #[arg(value_name = "TOPIC-PARTITION")]
    partition: Option<TopicPartition>,

    /// Write a JSON array in place of the table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    stores: Stores,
}

impl List {
    async fn run(self, console: &Console) -> Outcome {
        let options = self.stores.flags.client.options();
        let state = self.stores.state.open(&options).await?;
        let cursors = state.cursors(self.partition.as_ref()).await?;
        let segue = self.stores.segments().await?;
        let mut rows = Vec::new();
        let mut failed = 0_usize;
        for group in cursors.chunk_by(|a, b| a.partition == b.partition) {
            let view = match tiered_view(&segue, &group[0].partition).await {
                Ok(view) => view,
                Err(error) => {
                    console.error(error);
                    failed += 1;
                    None
                }
            };
            rows.extend(
                group
                    .iter()
                    .map(|cursor| CursorRow::of(cursor, view.as_ref())),
            );
        }

        if self.json {
            print_json(&rows)?;
        } else if rows.is_empty() {
            console.note("there are no cursors");
        } else {
            let headings = ["PARTITION", "CURSOR", "OFFSET", "EPOCH", "LAG", "STATUS"];
            print(table(headings, rows.iter().map(CursorRow::cells)))?;
        }
        if failed > 0 {
            let failed = count(failed, "partition");
            return Err(Failure::Failed(format!("the lag on {failed} is not known")));
        }
        if self.stores.store.is_none() && rows.iter().any(|row| row.next_offset.is_none()) {
            console.note("to see every lag, name the store that has the segments with --store");
        }
        Ok(())
    }
}

/// `None` if the store has nothing of the partition.
async fn tiered_view(
    segue: &Segue,
    partition: &TopicIdPartition,
) -> segue::Result<Option<LogView>> {
    let view = segue.log_by_id(partition.clone()).await?.view().await?;
    Ok((view.high_watermark > 0).then_some(view))
}

#[derive(Serialize)]
struct CursorRow<'a> {
    topic: &'a str,
    partition: i32,
    topic_id: Uuid,
    cursor: &'a str,
    offset: i64,
    epoch: Option<i32>,
    /// The offset after the last that is tiered.
    next_offset: Option<i64>,
    lag: Option<i64>,
    status: &'static str,
}

impl<'a> CursorRow<'a> {
    fn of(cursor: &'a SavedCursor, view: Option<&LogView>) -> Self {
        let partition = &cursor.partition;
        let position = cursor.position;
        let checked = view.map(|view| view.check(position).map_err(|error| error.kind()));
        let next_offset = view.map(|view| view.high_watermark);
        let lag = next_offset.map(|next| next.saturating_sub(position.offset).max(0));
        Self {
            topic: partition.topic(),
            partition: partition.partition(),
            topic_id: partition.topic_id(),
            cursor: &cursor.name,
            offset: position.offset,
            epoch: position.epoch,
            next_offset,
            // Offsets on two branches cannot be compared.
            lag: lag.filter(|_| checked != Some(Err(ErrorKind::Diverged))),
            status: match checked {
                Some(Ok(())) => "ok",
                Some(Err(ErrorKind::Diverged)) => "diverged",
                Some(Err(ErrorKind::BelowStart)) => "below-start",
                Some(Err(ErrorKind::BeyondEnd)) => "ahead",
                _ => "unknown",
            },
        }
    }

    fn cells(&self) -> [String; 6] {
        [
            format!("{}-{}", self.topic, self.partition),
            self.cursor.to_owned(),
            self.offset.to_string(),
            or_unknown(self.epoch),
            or_unknown(self.lag),
            self.status.to_owned(),
        ]
    }
}

#[derive(clap::Args)]
#[command(after_help = RESET_EXAMPLES)]
struct Reset {
    #[command(flatten)]
    partition: PartitionArgs,

    /// earliest, latest, an offset, or the first tiered record at or after a date or time
    #[arg(long, value_name = "PLACE", value_parser = Place::parse)]
    #[arg(allow_negative_numbers = true)]
    to: Place,

    #[command(flatten)]
    cursor: CursorFlag,

    /// A broker's folder of this partition, for what is not tiered yet
    #[arg(long, value_name = "DIR")]
    local: Option<PathBuf>,

    #[command(flatten)]
    stores: Stores,
}

impl Reset {
    async fn run(self, console: &Console) -> Outcome {
        let segue = self.stores.segments().await?;
        let local = self.local.as_deref();
        let opened = self.partition.open_with_local(&segue, local, console).await;
        let (log, cold) = opened.map_err(|failure| match self.stores.store {
            None if local.is_none() => failure.advise("--store names where the segments are"),
            _ => failure,
        })?;
        let partition = log.partition();
        let view = log.view().await?;
        let offset = self.to.resolve(&cold, &view, "--to").await?;
        let name = &self.cursor.name;
        let position = view.history.position_at(offset);

        let options = self.stores.flags.client.options().create(true);
        let state = self.stores.state.open(&options).await?;
        let reset = state.reset_cursor(partition, name, position, &view.history);
        reset.await.map_err(Failure::of_arguments)?;
        console.note(format_args!(
            "{partition}: the cursor {name} is now at {position}; replicate into an empty folder"
        ));
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(after_help = RM_EXAMPLES)]
struct Remove {
    /// The partition, such as orders-0
    #[arg(value_name = "TOPIC-PARTITION")]
    partition: TopicPartition,

    #[command(flatten)]
    cursor: CursorFlag,

    #[command(flatten)]
    state: StateFlags,

    #[command(flatten)]
    client: ClientFlags,
}

impl Remove {
    async fn run(self, console: &Console) -> Outcome {
        let partition = &self.partition;
        let name = &self.cursor.name;
        let state = self.state.open(&self.client.options()).await?;
        let removed = state.remove_cursor(partition, name).await;
        if !removed.map_err(Failure::of_arguments)? {
            return Err(Failure::Failed(format!(
                "{partition} has no cursor {name}; `segue cursor ls` lists them, and --cursor \
                 names one"
            )));
        }
        console.note(format_args!("{partition}: removed the cursor {name}"));
        Ok(())
    }
}
