//! The arguments that several subcommands share, and the opening of what they name.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use segue::format::Uuid;
use segue::log::{LocalLog, LogSource, RemoteLog, TieredLog};
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use segue::replication::State;
use segue::storage::{Bucket, StoreOptions, TopicIdPartition, TopicPartition};
use segue::{ErrorKind, Segue};

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::values;

/// How many partitions an error names: about two lines of them.
const SUGGESTIONS: usize = 10;

#[derive(clap::Args)]
pub struct DeadlineFlag {
    /// How long to retry the store without progress before failing
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "30s",
        help_heading = "Store"
    )]
    #[arg(value_parser = humantime::parse_duration)]
    deadline: Duration,
}

impl DeadlineFlag {
    pub fn options(&self) -> StoreOptions {
        StoreOptions::default().deadline(self.deadline)
    }
}

#[derive(clap::Args)]
pub struct StoreFlags {
    /// Text before every segment's key, as key.prefix in Aiven's plugin; no / is added
    #[arg(long, value_name = "TEXT", help_heading = "Store")]
    key_prefix: Option<String>,

    #[command(flatten)]
    pub deadline: DeadlineFlag,
}

impl StoreFlags {
    pub fn options(&self) -> StoreOptions {
        let prefix = self.key_prefix.clone().unwrap_or_default();
        self.deadline.options().key_prefix(prefix)
    }

    pub async fn open(&self, store: &str) -> Outcome<Bucket> {
        let bucket = Bucket::open(store, &self.options()).await;
        bucket.map_err(Failure::of_arguments)
    }
}

#[derive(clap::Args)]
pub struct StoreArgs {
    /// s3://bucket[/prefix], a file:// URL or a folder
    #[arg(value_name = "STORE")]
    pub store: String,

    #[command(flatten)]
    pub flags: StoreFlags,
}

impl StoreArgs {
    pub async fn open(&self) -> Outcome<Bucket> {
        self.flags.open(&self.store).await
    }
}

#[derive(clap::Args)]
pub struct MemoryFlag {
    /// The memory for downloads, read-ahead and cache together
    #[arg(
        long,
        value_name = "SIZE",
        default_value = "256MiB",
        help_heading = "Store"
    )]
    #[arg(value_parser = values::size)]
    memory: u64,
}

impl MemoryFlag {
    pub fn stack(&self, bucket: Bucket, mode: PrefetchMode) -> Outcome<Segue> {
        let options = PrefetchOptions::default().memory(self.memory).mode(mode);
        Segue::new(bucket, &options).map_err(Failure::of_arguments)
    }
}

#[derive(clap::Args)]
pub struct PrefetchFlags {
    /// How far to read ahead: across segment borders, within a segment, or not at all
    #[arg(
        long,
        value_name = "MODE",
        default_value = "across",
        help_heading = "Store"
    )]
    #[arg(value_parser = values::prefetch_mode(), ignore_case = true)]
    prefetch: PrefetchMode,

    #[command(flatten)]
    memory: MemoryFlag,
}

impl PrefetchFlags {
    pub fn stack(&self, bucket: Bucket) -> Outcome<Segue> {
        self.memory.stack(bucket, self.prefetch)
    }
}

#[derive(clap::Args)]
pub struct TopicIdFlag {
    /// Which topic of that name, if it was deleted and made again; `segue ls` shows the ids
    #[arg(
        long,
        value_name = "ID",
        allow_hyphen_values = true,
        requires = "partition"
    )]
    topic_id: Option<Uuid>,
}

impl TopicIdFlag {
    pub async fn find(&self, bucket: &Bucket, name: &TopicPartition) -> Outcome<TopicIdPartition> {
        let Some(id) = self.topic_id else {
            return find_by_name(bucket, name).await;
        };
        let ids = ids_of(bucket, name).await?;
        if ids.contains(&id) {
            return Ok(name.clone().with_id(id));
        }
        let failure = Failure::Failed(format!("{bucket} has no {name} with topic id {id}"));
        Err(match ids.is_empty() {
            true => with_suggestions(failure, bucket, name).await,
            false => failure.advise(format_args!("it has the ids {ids:?}")),
        })
    }

    /// The partition that is named, or else all of them.
    pub async fn select(
        &self,
        bucket: &Bucket,
        name: Option<&TopicPartition>,
    ) -> Outcome<Vec<TopicIdPartition>> {
        match name {
            Some(name) => Ok(vec![self.find(bucket, name).await?]),
            None => Ok(bucket.partitions(None).await?),
        }
    }
}

#[derive(clap::Args)]
pub struct PartitionArgs {
    /// The partition, such as orders-0
    #[arg(value_name = "TOPIC-PARTITION")]
    pub partition: TopicPartition,

    #[command(flatten)]
    id: TopicIdFlag,
}

impl PartitionArgs {
    pub async fn open(&self, segue: &Segue) -> Outcome<RemoteLog> {
        let partition = self.id.find(segue.bucket(), &self.partition).await?;
        open_log(segue, partition).await
    }

    /// The whole log, which is the tiered one joined to the folder `local` if there is one; and
    /// the tiered log alone.
    pub async fn open_with_local(
        &self,
        segue: &Segue,
        local: Option<&Path>,
        console: &Console,
    ) -> Outcome<(Arc<dyn LogSource>, RemoteLog)> {
        let Some(path) = local else {
            let cold = self.open(segue).await?;
            return Ok((Arc::new(cold.clone()), cold));
        };
        let hot = LocalLog::open(path).await?;
        let partition = hot.partition().clone();
        let (name, id) = (&self.partition, partition.topic_id());
        if partition.name() != name || self.id.topic_id.is_some_and(|wanted| wanted != id) {
            return Err(Failure::Usage(format!(
                "{} holds {partition} with topic id {id}; give --local the folder of the partition \
                 that you named",
                path.display()
            )));
        }
        let ids = ids_of(segue.bucket(), name).await?;
        if !ids.is_empty() && !ids.contains(&id) {
            console.warn(format_args!(
                "{} has {name} only under the topic ids {ids:?}, and the folder's is {id}; only \
                 the folder is read",
                segue.bucket()
            ));
        }
        let cold = open_log(segue, partition).await?;
        let whole = TieredLog::new(Arc::new(hot), cold.clone())?;
        Ok((Arc::new(whole), cold))
    }
}

#[derive(clap::Args)]
pub struct ClusterFlag {
    /// Whose cursors and policies; clusters that share a state share only its global policies
    #[arg(long, value_name = "NAME", default_value = "default")]
    #[arg(value_parser = values::name)]
    cluster: String,
}

impl ClusterFlag {
    pub async fn open(&self, state: &str, options: &StoreOptions) -> segue::Result<State> {
        State::open(state, options)
            .await?
            .with_cluster(&self.cluster)
    }
}

#[derive(clap::Args)]
pub struct CursorFlag {
    /// The cursor's name; each destination of a partition needs its own in a shared state
    #[arg(long = "cursor", value_name = "NAME", default_value = "default")]
    #[arg(value_parser = values::name)]
    pub name: String,
}

#[derive(clap::Args)]
pub struct StateFlags {
    /// Where cursors and policies are kept: s3://bucket[/prefix], a file:// URL or a folder
    #[arg(long, value_name = "STORE")]
    pub state: String,

    #[command(flatten)]
    cluster: ClusterFlag,
}

impl StateFlags {
    pub async fn open(&self, options: &StoreOptions) -> Outcome<State> {
        let state = self.cluster.open(&self.state, options).await;
        state.map_err(Failure::of_arguments)
    }
}

/// Opening a log reads all its manifests, so one that is damaged blocks the whole partition.
pub async fn open_log(segue: &Segue, partition: TopicIdPartition) -> Outcome<RemoteLog> {
    let log = segue.log_by_id(partition).await;
    log.map_err(|error| match error.kind() {
        ErrorKind::Corrupt => Failure::of_damage(error),
        _ => error.into(),
    })
}

/// Why a partition should not be changed, if a broker tiered it. The broker lists its segments in
/// its own metadata and never looks at the bucket, so it would miss what is added and trip over
/// what is deleted.
pub async fn objection_to_change(log: &RemoteLog) -> Outcome<Option<String>> {
    let segments = log.segments().await?;
    let brokers = segments.iter().find(|segment| segment.broker_id() != -1);
    Ok(brokers.map(|segment| {
        format!(
            "{} was tiered by broker {}, which would not learn of the change; use --force only if \
             no broker uses these segments any more",
            log.partition(),
            segment.broker_id()
        )
    }))
}

async fn ids_of(bucket: &Bucket, name: &TopicPartition) -> Outcome<Vec<Uuid>> {
    let found = bucket.partitions(Some(name.topic())).await?;
    let named = found.iter().filter(|partition| partition.name() == name);
    Ok(named.map(TopicIdPartition::topic_id).collect())
}

async fn find_by_name(bucket: &Bucket, name: &TopicPartition) -> Outcome<TopicIdPartition> {
    let error = match bucket.find_partition(name).await {
        Ok(partition) => return Ok(partition),
        Err(error) => error,
    };
    Err(match error.kind() {
        ErrorKind::NotFound => with_suggestions(error.into(), bucket, name).await,
        ErrorKind::InvalidInput => Failure::from(error).advise("give it to --topic-id"),
        _ => error.into(),
    })
}

/// Adds the partitions that do exist, those of the same topic first.
async fn with_suggestions(failure: Failure, bucket: &Bucket, wanted: &TopicPartition) -> Failure {
    let Ok(mut found) = bucket.partitions(None).await else {
        return failure;
    };
    found.dedup_by(|a, b| a.name() == b.name());
    found.sort_by_key(|partition| partition.topic() != wanted.topic());
    let names = found.iter().take(SUGGESTIONS).map(ToString::to_string);
    let names = names.collect::<Vec<_>>().join(", ");
    failure.advise(match found.len().saturating_sub(SUGGESTIONS) {
        0 if found.is_empty() => "it has none at all, so check its name and --key-prefix".into(),
        0 => format!("it has {names}"),
        more => format!("it has {names} and {more} more, which `segue ls` lists"),
    })
}
