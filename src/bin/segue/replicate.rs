//! `segue replicate`: rebuilds a partition folder from a store, and keeps it current.
//!
//! By default the cursor lives inside the folder that it describes. Beside it, a broker would
//! refuse it as a stray in its log directory; and the store may be one that must only be read.
//!
//! The folder is checked before the state is written to, so one that is refused leaves no new
//! cursor and fences no running replicator.

use std::path::PathBuf;

use segue::replication::{
    Beginning, FolderSink, OnFork, Progress, ReadBuffer, Replicator, StartAt, State,
};
use segue::storage::TopicIdPartition;
use segue::{Error, ErrorKind};
use tokio::sync::watch;

use crate::console::{Console, Unit};
use crate::failure::{Failure, Outcome};
use crate::select::PartitionArgs;
use crate::signal::Stop;
use crate::store::{ClusterFlag, CursorFlag, PrefetchFlags, StoreArgs};
use crate::text::{count, size};
use crate::values;

const EXAMPLES: &str = "\
Examples:
  segue replicate s3://archive/kafka orders-0 --to standby/orders-0 --start-at earliest
  segue replicate ./store orders-0 --to standby/orders-0 --local /var/lib/kafka/orders-0 --follow
  segue replicate ./store orders-0 --to standby/orders-0 --state ./state --cursor standby

It can be stopped or killed at any moment; the next run goes on from the cursor.";

#[derive(Clone, Copy, clap::ValueEnum)]
enum AtFork {
    /// Change nothing, and exit with 3
    Stop,
    /// Cut the dead branch from the folder, and go on from the fork
    Rewind,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Replicate {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    partition: PartitionArgs,

    /// The partition folder to write: a new or empty one, or one that this cursor wrote
    #[arg(long, value_name = "DIR")]
    to: String,

    /// A broker's folder of this partition, for what is not tiered yet; it is only read
    #[arg(long, value_name = "DIR")]
    local: Option<PathBuf>,

    /// Where the cursor and the start policies are kept; by default, in the folder of --to, under
    /// segue-state/
    #[arg(long, value_name = "STORE")]
    state: Option<String>,

    #[command(flatten)]
    cursor: CursorFlag,

    #[command(flatten)]
    cluster: ClusterFlag,

    /// The namespace whose start policy applies
    #[arg(long, value_name = "NS")]
    namespace: Option<String>,

    /// Where a new cursor starts; by default, where the policies say, or else at latest
    #[arg(long, value_name = "START", value_parser = values::start_at(), ignore_case = true)]
    start_at: Option<StartAt>,

    /// What to do if the folder turns out to hold a dead branch
    #[arg(
        long,
        value_name = "ACTION",
        value_enum,
        default_value = "stop",
        ignore_case = true
    )]
    on_fork: AtFork,

    /// Keep on after catching up, until Ctrl-C
    #[arg(short, long)]
    follow: bool,

    /// The size at which the folder's segments roll [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    segment_bytes: Option<u64>,

    #[command(flatten)]
    prefetch: PrefetchFlags,
}

impl Replicate {
    pub async fn run(self, console: &Console, stop: &Stop) -> Outcome {
        if self.to.is_empty() || self.to.contains("://") {
            let problem = "--to takes the path of a local folder, such as standby/orders-0";
            return Err(Failure::Usage(problem.to_owned()));
        }
        let mut sink = FolderSink::new(&self.to);
        if let Some(bytes) = self.segment_bytes {
            sink = sink.with_segment_bytes(bytes);
        }
        let (replicator, state) = stop.cancels(self.open(&sink, console)).await?;
        let partition = replicator.cursor().partition.clone();
        let created = matches!(replicator.beginning(), Beginning::Created { .. });
        self.announce(&partition, replicator.beginning(), console);

        let shown = show(replicator.progress(), &partition, console);
        let stopping = async {
            stop.requested().await;
            console.note("stopping: saving the cursor");
        };
        let (outcome, ()) = futures::join!(replicator.run_until(&sink, stopping), shown);
        match outcome {
            Ok(progress) => {
                console.note(format_args!(
                    "{partition}: wrote {} ({}) to {}; the cursor is at {}",
                    count(progress.batches, "batch"),
                    size(progress.bytes),
                    self.to,
                    progress.saved
                ));
                stop.check()
            }
            Err(error) => {
                // A folder that passed the check can still turn out not to be writable.
                if created && error.kind() == ErrorKind::Io && sink.check(None).await.is_ok() {
                    let removed = state.remove_cursor(partition.name(), &self.cursor.name);
                    if let Err(error) = removed.await {
                        console.warn(error.context("the new cursor could not be removed"));
                    }
                }
                Err(self.explain(error))
            }
        }
    }

    async fn open(&self, sink: &FolderSink, console: &Console) -> Outcome<(Replicator, State)> {
        let segue = self.prefetch.stack(self.store.open().await?)?;
        let local = self.local.as_deref();
        let (log, _) = self
            .partition
            .open_with_local(&segue, local, console)
            .await?;
        let state = self.open_state(log.partition(), sink).await;
        let state = state.map_err(Failure::of_arguments)?;

        let buffer = ReadBuffer::new(log);
        let mut builder = Replicator::builder(buffer, state.clone(), &self.cursor.name)
            .follow(self.follow)
            .on_fork(match self.on_fork {
                AtFork::Stop => OnFork::Stop,
                AtFork::Rewind => OnFork::Rewind,
            });
        if let Some(namespace) = &self.namespace {
            builder = builder.namespace(namespace);
        }
        if let Some(start_at) = self.start_at {
            builder = builder.start_at(start_at);
        }
        let replicator = builder.open().await.map_err(|error| self.explain(error))?;
        Ok((replicator, state))
    }

    /// Opens the state, once the folder is known to suit the cursor that is in it, or a new one.
    async fn open_state(
        &self,
        partition: &TopicIdPartition,
        sink: &FolderSink,
    ) -> segue::Result<State> {
        let location = self.state.as_ref().unwrap_or(&self.to);
        let options = self.store.flags.client.options();
        match self.cluster.open(location, &options).await {
            Err(error) if error.kind() == ErrorKind::StoreNotFound => {
                sink.check(None).await?;
                self.cluster.open(location, &options.create(true)).await
            }
            state => {
                let state = state?;
                let saved = state.cursor(partition, &self.cursor.name).await?;
                sink.check(saved.as_ref()).await?;
                Ok(state)
            }
        }
    }

    fn announce(&self, partition: &TopicIdPartition, beginning: &Beginning, console: &Console) {
        let name = &self.cursor.name;
        match beginning {
            Beginning::Resumed { position, .. } => {
                let unused = match self.start_at {
                    Some(_) => " (--start-at applies only to a new cursor)",
                    None => "",
                };
                console.note(format_args!(
                    "{partition}: the cursor {name} resumes at {position}{unused}"
                ));
            }
            Beginning::Created {
                position,
                start_at,
                policy,
                skipped,
                ..
            } => {
                let reason = match (policy, self.start_at) {
                    (Some(scope), _) => format!("the policy for the {scope}"),
                    (None, Some(_)) => "--start-at".to_owned(),
                    (None, None) => "default".to_owned(),
                };
                console.note(format_args!(
                    "{partition}: the new cursor {name} starts at {position}: {start_at}, by \
                     {reason}"
                ));
                if !skipped.is_empty() {
                    console.warn(format_args!(
                        "{partition}: starting at latest skipped offsets {} to {}; to get them, {}",
                        skipped.start,
                        skipped.end - 1,
                        self.start_over()
                    ));
                }
            }
            _ => {}
        }
    }

    fn start_over(&self) -> String {
        let cursor = match self.state {
            Some(_) => " and a new --cursor",
            None => "",
        };
        format!("replicate into an empty folder with --start-at earliest{cursor}")
    }

    fn explain(&self, error: Error) -> Failure {
        let advice = match error.kind() {
            ErrorKind::Diverged => return explain_fork(&error),
            ErrorKind::BelowStart => format!("for what is left, {}", self.start_over()),
            ErrorKind::BeyondEnd => {
                "the source is behind the cursor, so add --local, or wait with --follow".to_owned()
            }
            _ => return error.into(),
        };
        Failure::from(error).advise(advice)
    }
}

/// Replaces the library's advice to rewind with the flag. There is no such advice if the fork is
/// out of reach.
fn explain_fork(error: &Error) -> Failure {
    Failure::Fork(error.to_string().replace(
        "rewind to discard them",
        "to discard them, run it again with --on-fork rewind",
    ))
}

/// Shows the progress and each rewind, until the run ends.
async fn show(
    mut progress: watch::Receiver<Progress>,
    partition: &TopicIdPartition,
    console: &Console,
) {
    let bar = console.bar(partition, Unit::Offsets);
    let mut first = i64::MAX;
    let mut rewinds = 0;
    while progress.changed().await.is_ok() {
        let now = progress.borrow_and_update().clone();
        for dead in now.rewinds.iter().skip(rewinds) {
            console.warn(format_args!(
                "{partition}: rewound to the fork at offset {}, and discarded offsets {} to {}",
                dead.start,
                dead.start,
                dead.end - 1
            ));
        }
        (first, rewinds) = (first.min(now.delivered.offset), now.rewinds.len());
        bar.set_length(now.high_watermark.abs_diff(first));
        bar.set_position(now.delivered.offset.abs_diff(first));
    }
}
