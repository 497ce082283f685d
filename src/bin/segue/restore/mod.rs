//! `segue restore`: prepares a new Kafka cluster to serve a lost one's bucket.

mod report;
mod settings;

use std::path::PathBuf;

use segue::ErrorKind;
use segue::format::Uuid;
use segue::prefetch::PrefetchMode;
use segue::restore;
use segue::storage::Bucket;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::print;
use crate::store::{MemoryFlag, StoreArgs};
use crate::text::count;
use crate::values;

const EXAMPLES: &str = "\
Examples:
  segue restore s3://archive/kafka --log-dir /var/lib/kafka --brokers 1,2,3
  segue restore s3://archive/kafka --log-dir /var/lib/kafka --until 2026-01-31T12:00:00Z --read-only
  segue restore s3://archive/kafka --log-dir /var/lib/kafka --topics topics.txt --dry-run

Format the folders with kafka-storage.sh first, and start nothing. Run it as Kafka's user, on every
node, controllers too. It makes the new cluster the topics' owner, and can be run again.";

/// The first plan stops the old cluster's writes. One more allows for what was under way then.
const PLANS: usize = 3;

const ON_LOSS: &str = "repair the store, or accept the loss with --accept-holes";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Restore {
    #[command(flatten)]
    store: StoreArgs,

    /// A formatted folder that was never started; give all of a node's log.dirs
    #[arg(long, value_name = "DIR", num_args = 1.., required_unless_present = "metadata_log_dir")]
    log_dir: Vec<PathBuf>,

    /// One that holds no partitions: a separate controller's, or a metadata.log.dir of its own
    #[arg(long, value_name = "DIR", num_args = 1..)]
    metadata_log_dir: Vec<PathBuf>,

    /// The node ids of all brokers, when this run has only some nodes' folders
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    brokers: Vec<i32>,

    /// The cluster as it was at this time [default: the backup's last cut]
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    until: Option<i64>,

    /// Which backup, if several clusters share the store; `segue status` lists them
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    backup: Option<Uuid>,

    /// Restore only the tiered segments, and ignore a backup that stopped long ago
    #[arg(long, conflicts_with_all = ["until", "backup"])]
    no_backup: bool,

    /// With no backup: the saved output of `kafka-topics.sh --describe`, for partition counts and settings
    #[arg(long, value_name = "FILE")]
    topics: Option<PathBuf>,

    /// Only this topic; repeat it for more
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    topic: Vec<String>,

    /// Which topic of a name, if it was deleted and made again; repeat it for more
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    topic_id: Vec<Uuid>,

    /// The partitions of __remote_log_metadata [default: as in the backup or --topics, or 50]
    #[arg(long, value_name = "COUNT")]
    metadata_partitions: Option<i32>,

    /// Restore partitions that have lost offsets; consumers skip those
    #[arg(long)]
    accept_holes: bool,

    /// Make a cluster that never writes the store, for a drill or a read replica beside a live one
    #[arg(long)]
    read_only: bool,

    /// Take the topics over even if their cluster is running, and do not wait to find out
    #[arg(long, conflicts_with = "read_only")]
    take_over: bool,

    /// Report what would be restored, and write nothing
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    memory: MemoryFlag,
}

impl Restore {
    pub async fn run(self, console: &Console) -> Outcome {
        for _ in 0..PLANS {
            if self.restore(console).await? {
                return Ok(());
            }
        }
        let failure = Failure::Failed(format!("{} keeps changing", self.store.store));
        Err(failure.advise(if self.read_only || self.dry_run {
            "run it again"
        } else {
            "stop the old cluster, or revoke its credentials"
        }))
    }

    /// Returns false if the store changed meanwhile.
    async fn restore(&self, console: &Console) -> Outcome<bool> {
        let plan = match self.options().await?.plan().await {
            Err(error) if error.kind() == ErrorKind::NotReady => return Ok(false),
            plan => plan?,
        };
        plan.warnings
            .iter()
            .for_each(|warning| console.warn(warning));
        let report = report::partitions(&plan);
        if let Err(refusal) = plan.check() {
            print(report).or_else(Failure::unless_pipe_closed)?;
            return Err(Failure::from(refusal).advise(ON_LOSS));
        }
        let report =
            report + &report::rest(&plan) + &settings::lines(&plan, &self.store, self.read_only)?;
        let partitions = count(plan.partitions.len(), "partition");
        let brokers = Vec::from_iter(plan.brokers.iter().map(i32::to_string)).join(", ");
        if !self.dry_run {
            match plan.apply_with(console.byte_progress(&"restoring")).await {
                Err(error) if error.kind() == ErrorKind::NotReady => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Missing => {
                    return Err(Failure::from(error).advise(ON_LOSS));
                }
                applied => applied?,
            }
        }
        print(report)?;
        let verb = if self.dry_run {
            "would restore"
        } else {
            "restored"
        };
        console.note(format_args!(
            "{verb} {partitions}, on the brokers {brokers}"
        ));
        Ok(true)
    }

    async fn options(&self) -> Outcome<restore::Restore> {
        let flags = &self.store.flags;
        let options = flags
            .options(&flags.keys()?)
            .read_only(self.read_only || self.dry_run);
        let bucket = Bucket::open(&self.store.store, &options).await;
        let bucket = bucket.map_err(Failure::of_arguments)?;
        let segue = self.memory.stack(bucket, PrefetchMode::Across)?;
        let mut restore = restore::Restore::new(&segue)
            .brokers(self.brokers.iter().copied())
            .read_only(self.read_only)
            .take_over(self.take_over)
            .no_backup(self.no_backup)
            .accept_holes(self.accept_holes);
        restore = self.log_dir.iter().fold(restore, |r, dir| r.log_dir(dir));
        restore = (self.metadata_log_dir.iter()).fold(restore, |r, dir| r.metadata_log_dir(dir));
        restore = self.topic.iter().fold(restore, |r, name| r.topic(name));
        restore = self.topic_id.iter().fold(restore, |r, id| r.topic_id(*id));
        if let Some(time) = self.until {
            restore = restore.until(time);
        }
        if let Some(id) = self.backup {
            restore = restore.backup(id);
        }
        if let Some(count) = self.metadata_partitions {
            restore = restore.metadata_partitions(count);
        }
        let Some(file) = &self.topics else {
            return Ok(restore);
        };
        let bytes = tokio::fs::read(file).await;
        let bytes = bytes.map_err(|e| Failure::io(format_args!("read {}", file.display()), &e))?;
        let described = restore.topics(&encoding_rs::UTF_8.decode(&bytes).0);
        Ok(described.map_err(|error| error.context(file.display()))?)
    }
}
