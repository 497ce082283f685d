//! Brings a lost Kafka cluster back from its bucket.
//!
//! A [`Restore`] prepares the formatted, never started directories of a new KRaft cluster. With a [backup](crate::backup), the
//! whole cluster comes back, as it was at its last cut or at a [chosen time](Restore::until). Without one, the tiered records
//! do. Tiered segments stay where they are, and the new cluster becomes the topics' [owner](crate::owners).
//!
//! ```no_run
//! use segue::Segue;
//! use segue::restore::Restore;
//!
//! # async fn run() -> segue::Result<()> {
//! let segue = Segue::open("s3://my-bucket/kafka").await?;
//! let plan = Restore::new(&segue).log_dir("/var/lib/kafka").plan().await?;
//! for restored in &plan.partitions {
//!     println!("{}: offsets {:?}", restored.partition, restored.offsets);
//! }
//! plan.apply().await
//! # }
//! ```
//!
//! It writes files that Kafka does not document, so it accepts only the versions that it was tested with.
//! Kafka deletes remote segments that do not fit its own logs, so every doubt is a refusal before anything is
//! written.

mod bootstrap;
mod chain;
mod cluster;
mod coordinators;
mod described;
mod directory;
mod download;
mod folder;
mod groups;
mod origin;
mod partition;
mod plan;
mod records;
mod script;
mod settings;
mod takeover;
mod topics;
mod transactions;
mod writer;

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::{StreamExt, TryStreamExt, stream};

use self::cluster::Cluster;
use self::described::MOST_PARTITIONS;
use self::directory::Directory;
use self::origin::{Choice, Origin};
use self::partition::Adopted;
pub use self::partition::RestoredPartition;
pub use self::plan::{Plan, RestoredBackup};
pub use self::script::SCRIPT;
use self::takeover::Takeover;
use self::topics::{INTERNAL, Topic, Wanted};
use self::writer::DirectoryWriter;
use crate::backup::REMOTE_LOG_METADATA;
use crate::format::Uuid;
use crate::storage::TopicIdPartition;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, Segue};

/// Partitions that are read at once: enough to keep the bucket's own limit on small reads busy.
const READS_AT_ONCE: usize = 64;

/// Kafka's default for `rlmm.config.remote.log.metadata.topic.num.partitions`.
const METADATA_PARTITIONS: i32 = 50;

/// What to restore, and where.
#[derive(Debug, Clone)]
#[must_use]
pub struct Restore {
    segue: Segue,
    /// Each with whether it holds logs.
    directories: Vec<(PathBuf, bool)>,
    brokers: BTreeSet<i32>,
    wanted: Wanted,
    choice: Choice,
    metadata_partitions: Option<i32>,
    accept_holes: bool,
    take_over: bool,
}

impl Restore {
    /// Restores every topic in the bucket of `segue`.
    pub fn new(segue: &Segue) -> Self {
        Self {
            segue: segue.clone(),
            directories: Vec::new(),
            brokers: BTreeSet::new(),
            wanted: Wanted::default(),
            choice: Choice::default(),
            metadata_partitions: None,
            accept_holes: false,
            take_over: false,
        }
    }

    /// Adds one of a broker's `log.dirs`. Give all of a node's directories to one run.
    pub fn log_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.directories.push((path.into(), true));
        self
    }

    /// Adds a directory that holds no partitions: a separate controller's, or a `metadata.log.dir` that is
    /// not among `log.dirs`.
    pub fn metadata_log_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.directories.push((path.into(), false));
        self
    }

    /// Names all of the new cluster's brokers, for a run that has the directories of only some nodes. The
    /// default is the nodes that have a [`log_dir`](Self::log_dir).
    pub fn brokers(mut self, ids: impl IntoIterator<Item = i32>) -> Self {
        self.brokers = ids.into_iter().collect();
        self
    }

    /// Restores the cluster as it was at this time, in milliseconds since the Unix epoch. The default is the backup's last cut.
    pub fn until(mut self, time: i64) -> Self {
        self.choice.until = Some(time);
        self
    }

    /// Chooses among the backups of clusters that share the bucket, by [id](crate::backup::Backup::id).
    pub fn backup(mut self, id: Uuid) -> Self {
        self.choice.backup = Some(id);
        self
    }

    /// Whether to restore only segments, as from a bucket with no backup. That is for a backup that stopped long ago.
    pub fn no_backup(mut self, ignore: bool) -> Self {
        self.choice.is_ignored = ignore;
        self
    }

    /// With no backup, takes ids, partition counts and settings from the output of `kafka-topics.sh --describe`. Topics that
    /// are there and not in the bucket are created empty.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), with its number, for a line that is cut or contradicts another.
    pub fn topics(mut self, description: &str) -> Result<Self> {
        self.wanted.described = described::parse(description)?;
        Ok(self)
    }

    /// Restores only the topics that are named so.
    pub fn topic(mut self, name: impl Into<String>) -> Self {
        self.wanted.names.insert(name.into());
        self
    }

    /// Chooses among the ids of a topic that was deleted and made again.
    pub fn topic_id(mut self, id: Uuid) -> Self {
        self.wanted.ids.insert(id);
        self
    }

    /// Whether the cluster is to run beside one that still writes the bucket. It then takes no topic over, and
    /// its brokers never write, whatever their settings.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.wanted.read_only = read_only;
        self
    }

    /// Whether to take the topics over even from a cluster that is running. The default is to refuse.
    pub fn take_over(mut self, take_over: bool) -> Self {
        self.take_over = take_over;
        self
    }

    /// Whether to restore partitions that have [holes](RestoredPartition::holes). The default is to refuse.
    pub fn accept_holes(mut self, accept: bool) -> Self {
        self.accept_holes = accept;
        self
    }

    /// The partitions of `__remote_log_metadata`. The default is the lost cluster's if that is known, or else 50.
    pub fn metadata_partitions(mut self, count: i32) -> Self {
        self.metadata_partitions = Some(count);
        self
    }

    /// Reads the directories and the bucket.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) for a directory that has been started;
    /// [`Unsupported`](ErrorKind::Unsupported) for a Kafka that was not tested;
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a time outside the backup's window, or for several backups or topic ids
    /// and no choice.
    pub async fn plan(&self) -> Result<Plan> {
        let given = self.directories.clone();
        let open = |(path, holds_logs): (PathBuf, bool)| Directory::open(&path, holds_logs);
        let directories: Vec<_> = blocking(move || given.into_iter().map(open).collect()).await?;
        let (formatted_id, brokers) = self.check_nodes(&directories)?;
        let bucket = self.segue.bucket();
        let scratch = &directories[0].path;
        let mut origin = Origin::load(&self.segue, self.choice, scratch).await?;
        let metadata_partitions = self.metadata_partitions_of(origin.as_ref())?;
        let (topics, mut warnings) = match &origin {
            Some(origin) => self.wanted.of_backup(bucket, origin, brokers.len()).await?,
            None => (self.wanted.choose(bucket, brokers.len()).await?, Vec::new()),
        };
        let mut adopted = self.adopt(&topics, origin.as_ref()).await?;
        let mut backup = None;
        let mut losses = Vec::new();
        if let Some(origin) = &mut origin {
            let groups = coordinators::rewrite(origin, &self.segue, &mut adopted, scratch).await?;
            backup = Some(RestoredBackup::new(origin, groups));
            warnings.extend(origin.left_out());
            losses.clone_from(&origin.problems);
        }
        for topic in &topics {
            warnings.extend(
                topic
                    .warnings
                    .iter()
                    .map(|warning| format!("{}: {warning}", topic.name)),
            );
        }
        warnings.extend(adopted.iter().filter_map(|adopted| adopted.warning.clone()));
        let (internal, partitions): (Vec<_>, Vec<_>) = adopted
            .iter()
            .map(|adopted| adopted.report.clone())
            .partition(|restored| INTERNAL.contains(&restored.partition.topic()));
        let holes = |all: &[RestoredPartition]| {
            Vec::from_iter(all.iter().flat_map(|p| {
                p.holes
                    .iter()
                    .map(|hole| hole.clone().context(&p.partition))
            }))
        };
        losses.extend(holes(&internal));
        warnings.extend(losses.iter().map(Error::to_string));
        losses.extend(holes(&partitions));
        let refusal = losses.first().filter(|_| !self.accept_holes).map(|first| {
            let message = format!("records are lost, so nothing is restored: {first}");
            Error::new(ErrorKind::Missing, message)
        });

        let takeover = Takeover::new(bucket, &adopted, self.take_over);
        let mut adopted = adopted.into_iter();
        let by_topic = topics
            .iter()
            .map(|t| (t, adopted.by_ref().take(t.partitions as usize).collect()));
        let cluster = Cluster::new(
            &formatted_id,
            brokers.clone(),
            metadata_partitions as usize,
            by_topic.collect(),
            origin.as_ref(),
        )?;
        warnings.extend(cluster.warnings.clone());
        Ok(Plan {
            cluster_id: cluster.derived_id(self.wanted.read_only)?,
            takeover: Some(takeover).filter(|_| !self.wanted.read_only),
            script: script::script(&topics, origin.is_some()),
            metadata_partitions,
            writer: DirectoryWriter {
                segue: self.segue.clone(),
                directories: directories.into(),
                accepts_holes: self.accept_holes,
                origin,
                cluster,
            },
            warnings,
            backup,
            refusal,
            partitions,
            brokers,
        })
    }

    fn metadata_partitions_of(&self, origin: Option<&Origin>) -> Result<i32> {
        let mut saved = origin
            .iter()
            .flat_map(|origin| origin.metadata.topics.values());
        let saved = saved
            .find(|topic| topic.name == REMOTE_LOG_METADATA)
            .map(|topic| topic.partitions);
        let described = self
            .wanted
            .described
            .get(REMOTE_LOG_METADATA)
            .map(|topic| topic.partitions);
        match self
            .metadata_partitions
            .or(saved)
            .or(described)
            .unwrap_or(METADATA_PARTITIONS)
        {
            count @ 1..=MOST_PARTITIONS => Ok(count),
            count => Err(Error::invalid(format!(
                "{REMOTE_LOG_METADATA} cannot have {count} partitions"
            ))),
        }
    }

    /// Every partition of `topics`, in order.
    async fn adopt(&self, topics: &[Topic], origin: Option<&Origin>) -> Result<Vec<Adopted>> {
        let count: i64 = topics.iter().map(|topic| i64::from(topic.partitions)).sum();
        if count > i64::from(MOST_PARTITIONS) {
            let message =
                format!("the topics have {count} partitions, and the limit is {MOST_PARTITIONS}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let places = topics.iter().enumerate();
        let places =
            places.flat_map(|(place, topic)| (0..topic.partitions).map(move |n| (place, n)));
        let adopt = |(place, number): (usize, i32)| async move {
            let topic = &topics[place];
            let partition = TopicIdPartition::new(topic.id, &topic.name, number)?;
            let adopted = partition::adopt(&self.segue, partition.clone(), topic, origin).await;
            adopted.map_err(|error| error.context(partition))
        };
        let reads = stream::iter(Vec::from_iter(places)).map(adopt);
        reads.buffered(READS_AT_ONCE).try_collect().await
    }

    /// Returns the cluster id that the directories were formatted with, and the brokers.
    fn check_nodes(&self, directories: &[Directory]) -> Result<(String, Vec<i32>)> {
        let first = directories
            .first()
            .ok_or_else(|| Error::invalid("no directory is given"))?;
        let mut seen = BTreeSet::new();
        for directory in directories {
            let path = directory.path.display();
            let node = directory.node;
            if !seen.insert(&directory.path) {
                return Err(Error::invalid(format!("{path} is given twice")));
            }
            if directory.cluster_id != first.cluster_id {
                let first = first.path.display();
                return Err(Error::invalid(format!(
                    "{path} and {first} are formatted for different clusters"
                )));
            }
            let has_logs = directories.iter().any(|d| d.node == node && d.holds_logs);
            if self.brokers.contains(&node) && !has_logs {
                return Err(Error::invalid(format!(
                    "node {node} is a broker, so give its log directories too"
                )));
            }
            if !self.brokers.is_empty()
                && !self.brokers.contains(&node)
                && directory.holds_logs
                && directory.bootstrap.is_none()
            {
                return Err(Error::invalid(format!(
                    "{path} is of node {node}, which is not among the brokers"
                )));
            }
        }
        let mut brokers = self.brokers.clone();
        if brokers.is_empty() {
            brokers.extend(directories.iter().filter(|d| d.holds_logs).map(|d| d.node));
            if brokers.is_empty() || directories.iter().all(|d| d.bootstrap.is_none()) {
                return Err(Error::invalid(
                    "these directories are not a whole cluster, which has a controller and a broker; give the \
                     others too, or name the brokers and restore each node",
                ));
            }
        }
        if let Some(id) = brokers.first().filter(|id| **id < 0) {
            return Err(Error::invalid(format!("{id} is not a node id")));
        }
        Ok((first.cluster_id.clone(), brokers.into_iter().collect()))
    }
}

/// Feeds `data` to the parsers of what an operator gives.
#[cfg(fuzzing)]
pub(crate) fn fuzz(data: &[u8]) {
    let _ = described::parse(&String::from_utf8_lossy(data));
    let _ = records::feature_level(data, "");
    let _ = bootstrap::Bootstrap::parse(bootstrap::CHECKPOINT, data.to_vec().into());
}
