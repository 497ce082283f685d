//! `segue restore`: prepares a new Kafka cluster to serve a lost one's bucket.

use std::path::PathBuf;

use segue::ErrorKind;
use segue::format::Uuid;
use segue::prefetch::PrefetchMode;
use segue::restore::{self, Plan, RestoredPartition};
use segue::storage::Bucket;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::output::print;
use crate::store::{MemoryFlag, StoreArgs};
use crate::text::{count, or_unknown, printable, table, time};
use crate::values;

const EXAMPLES: &str = "\
Examples:
  segue restore s3://archive/kafka --log-dir /var/lib/kafka --topics topics.txt --dry-run
  segue restore s3://archive/kafka --log-dir /var/lib/kafka --topics topics.txt --brokers 1,2,3

Format the folders with kafka-storage.sh first, and start nothing. Run it as Kafka's user, on every
node, controllers too. It makes the new cluster the topics' owner, and can be run again.";

/// The first plan stops the old cluster's writes, so the second should stand.
const PLANS: usize = 3;

const NOT_RESTORED: &str = "\
Not restored: records that were not tiered yet, consumer groups' offsets, transactional ids, ACLs, \
users and quotas.\n";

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

    /// The saved output of `kafka-topics.sh --describe`, for partition counts and settings
    #[arg(long, value_name = "FILE")]
    topics: Option<PathBuf>,

    /// Only this topic; repeat it for more
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    topic: Vec<String>,

    /// Which topic of a name, if it was deleted and made again; repeat it for more
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    topic_id: Vec<Uuid>,

    /// The partitions of __remote_log_metadata [default: as in --topics, or 50]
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
        Err(failure.advise("stop the old cluster, or revoke its credentials"))
    }

    /// Returns false if the store changed meanwhile.
    async fn restore(&self, console: &Console) -> Outcome<bool> {
        let plan = self.options().await?.plan().await?;
        plan.warnings
            .iter()
            .for_each(|warning| console.warn(warning));
        let report = describe(&plan.partitions);
        if let Err(refusal) = plan.check() {
            print(report).or_else(Failure::unless_pipe_closed)?;
            let advice = "repair the store, or accept the loss with --accept-holes";
            return Err(Failure::from(refusal).advise(advice));
        }
        let report = report + &self.next_steps(&plan)?;
        let partitions = count(plan.partitions.len(), "partition");
        let brokers = Vec::from_iter(plan.brokers.iter().map(i32::to_string)).join(", ");
        if !self.dry_run {
            match plan.apply().await {
                Err(error) if error.kind() == ErrorKind::NotReady => return Ok(false),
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
            .accept_holes(self.accept_holes);
        restore = self.log_dir.iter().fold(restore, |r, dir| r.log_dir(dir));
        restore = (self.metadata_log_dir.iter()).fold(restore, |r, dir| r.metadata_log_dir(dir));
        restore = self.topic.iter().fold(restore, |r, name| r.topic(name));
        restore = self.topic_id.iter().fold(restore, |r, id| r.topic_id(*id));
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

    fn next_steps(&self, plan: &Plan) -> Outcome<String> {
        let id = plan.cluster_id;
        let mut text = format!(
            "\n{NOT_RESTORED}Topics keep everything until you set retention.ms or retention.bytes.\n\
             The cluster id is now {id}. Kafka refuses a node that does not get this one.\n\n\
             Every broker needs tiered storage with segue's plugin, and these settings:\n  \
             rlmm.config.remote.log.metadata.topic.num.partitions={}\n",
            plan.metadata_partitions
        );
        for (name, value) in self.plugin_settings()? {
            text += &format!("  rsm.config.{}={}\n", property(&name), property(&value));
        }
        Ok(text)
    }

    /// A broker has another working directory, so its paths are absolute.
    fn plugin_settings(&self) -> Outcome<Vec<(String, String)>> {
        let absolute = |path: &str| -> Outcome<String> {
            let path = std::path::absolute(path).map_err(|e| Failure::io("find a path", &e))?;
            Ok(path.display().to_string())
        };
        let (store, flags, mut settings) = (&self.store.store, &self.store.flags, Vec::new());
        let mut set = |name: &str, value: String| settings.push((name.to_owned(), value));
        set(
            "store",
            if store.contains("://") {
                store.clone()
            } else {
                absolute(store)?
            },
        );
        if let Some(prefix) = &flags.key_prefix {
            set("key.prefix", prefix.clone());
        }
        if self.read_only {
            set("read.only", true.to_string());
        }
        let keys = Vec::from_iter(flags.keys.iter().filter_map(|key| key.split_once('=')));
        for (id, file) in &keys {
            set(
                &format!("encryption.key.pairs.{id}.private.key.file"),
                absolute(file)?,
            );
        }
        if let Some((id, _)) = keys.last() {
            set("encryption.key.pair.id", (*id).to_owned());
            set("encryption.enabled", true.to_string());
        }
        Ok(settings)
    }
}

/// `text` as Java's properties have it. Kafka reads them as Latin-1.
fn property(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii_graphic() && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}

/// A table, and under it a line for each hole, dead branch and aborted transaction.
fn describe(partitions: &[RestoredPartition]) -> String {
    let row = |restored: &RestoredPartition| {
        let offsets = Some(&restored.offsets).filter(|offsets| !offsets.is_empty());
        [
            restored.partition.to_string(),
            or_unknown(offsets.map(|offsets| offsets.start)),
            or_unknown(offsets.map(|offsets| offsets.end - 1)),
            restored.segments.to_string(),
            time(restored.max_timestamp),
        ]
    };
    let headings = ["PARTITION", "FIRST", "LAST", "SEGMENTS", "NEWEST RECORD"];
    let mut text = table(headings, partitions.iter().map(row));
    for restored in partitions {
        let holes = restored.holes.iter().map(|hole| format!("hole: {hole}"));
        let dead = restored.dead_branches.iter().map(|dead| {
            format!(
                "dead branch: a deposed leader's offsets {} to {} are not served",
                dead.start,
                dead.end - 1
            )
        });
        let aborted = restored.aborted.iter().map(|open| {
            format!(
                "aborted: the transaction of producer {} that was open from offset {}",
                open.producer_id, open.first_offset
            )
        });
        for line in holes.chain(dead).chain(aborted) {
            text += &format!("{}: {}\n", restored.partition, printable(line.as_bytes()));
        }
    }
    text
}
