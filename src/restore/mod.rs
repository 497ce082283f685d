//! Brings a lost Kafka cluster back from its bucket, with no segment copied.
//!
//! A [`Restore`] prepares the formatted, never started directories of a new KRaft cluster, so that Kafka
//! finds the old topics in them and serves their records from the bucket. It changes no segment, and makes the
//! new cluster the topics' [owner](crate::owners).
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
mod described;
mod directory;
mod folder;
mod partition;
mod records;
mod settings;
mod takeover;
mod topics;

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::{StreamExt, TryStreamExt, stream};

use self::cluster::Cluster;
use self::described::MOST_PARTITIONS;
use self::directory::Directory;
pub use self::partition::RestoredPartition;
use self::takeover::Takeover;
use self::topics::{REMOTE_LOG_METADATA, Wanted};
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
    metadata_partitions: Option<i32>,
    accept_holes: bool,
    take_over: bool,
}

/// What a restore will do. Nothing is written before [`apply`](Self::apply).
#[derive(Debug)]
#[must_use]
pub struct Plan {
    /// Every partition that the new cluster gets, by topic and number.
    pub partitions: Vec<RestoredPartition>,
    /// What had to be assumed or changed, for a person to read.
    pub warnings: Vec<String>,
    /// The node ids that the partitions are spread over.
    pub brokers: Vec<i32>,
    /// The id that the directories get in place of the formatted one. It is derived from the whole plan, so
    /// Kafka refuses a node or a directory that was left out, or restored differently.
    pub cluster_id: Uuid,
    /// What `rlmm.config.remote.log.metadata.topic.num.partitions` must be on every broker.
    pub metadata_partitions: i32,
    refusal: Option<Error>,
    cluster: Cluster,
    /// `None` for a read-only cluster.
    takeover: Option<Takeover>,
    directories: Vec<Directory>,
}

impl Restore {
    /// Restores every topic in the bucket of `segue`.
    pub fn new(segue: &Segue) -> Self {
        Self {
            segue: segue.clone(),
            directories: Vec::new(),
            brokers: BTreeSet::new(),
            wanted: Wanted::default(),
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

    /// Takes ids, partition counts and settings from the output of `kafka-topics.sh --describe`. Topics that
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

    /// The partitions of `__remote_log_metadata`. The default is as [described](Self::topics), or else 50.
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
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a topic with several ids and no choice.
    pub async fn plan(&self) -> Result<Plan> {
        let given = self.directories.clone();
        let open = |(path, holds_logs): (PathBuf, bool)| Directory::open(&path, holds_logs);
        let directories = blocking(move || given.into_iter().map(open).collect()).await?;
        let (formatted_id, brokers) = self.check_nodes(Vec::as_slice(&directories))?;
        let described = self.wanted.described.get(REMOTE_LOG_METADATA);
        let groups = self
            .metadata_partitions
            .or(described.map(|topic| topic.partitions));
        let groups = groups.unwrap_or(METADATA_PARTITIONS);
        if !(1..=MOST_PARTITIONS).contains(&groups) {
            return Err(Error::invalid(format!(
                "{REMOTE_LOG_METADATA} cannot have {groups} partitions"
            )));
        }

        let topics = self
            .wanted
            .choose(self.segue.bucket(), brokers.len())
            .await?;
        let count: i64 = topics.iter().map(|topic| i64::from(topic.partitions)).sum();
        if count > i64::from(MOST_PARTITIONS) {
            let message =
                format!("the topics have {count} partitions, and the limit is {MOST_PARTITIONS}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let places = topics.iter().enumerate();
        let places =
            places.flat_map(|(place, topic)| (0..topic.partitions).map(move |n| (place, n)));
        let all = &topics;
        let adopt = |(place, number): (usize, i32)| async move {
            let partition = TopicIdPartition::new(all[place].id, &all[place].name, number)?;
            let adopted = partition::adopt(&self.segue, partition.clone(), &all[place]).await;
            adopted.map_err(|error| error.context(partition))
        };
        let reads = stream::iter(Vec::from_iter(places))
            .map(adopt)
            .buffered(READS_AT_ONCE);
        let adopted: Vec<_> = reads.try_collect().await?;

        let mut warnings = Vec::new();
        for topic in &topics {
            warnings.extend(
                topic
                    .warnings
                    .iter()
                    .map(|warning| format!("{}: {warning}", topic.name)),
            );
        }
        warnings.extend(adopted.iter().filter_map(|adopted| adopted.warning.clone()));
        let partitions = Vec::from_iter(adopted.iter().map(|adopted| adopted.report.clone()));
        let takeover = Takeover::new(self.segue.bucket(), &adopted, self.take_over);
        let mut adopted = adopted.into_iter();
        let by_topic = topics
            .iter()
            .map(|t| (t, adopted.by_ref().take(t.partitions as usize).collect()));
        let cluster = Cluster::new(
            &formatted_id,
            brokers.clone(),
            groups as usize,
            by_topic.collect(),
        )?;
        let mut holes = partitions.iter().flat_map(|restored| &restored.holes);
        let refusal = holes.next().filter(|_| !self.accept_holes).map(|first| {
            let message = format!("records are lost, so nothing is restored: {first}");
            Error::new(ErrorKind::Missing, message)
        });
        Ok(Plan {
            cluster_id: cluster.derived_id(self.wanted.read_only)?,
            takeover: Some(takeover).filter(|_| !self.wanted.read_only),
            warnings,
            metadata_partitions: groups,
            refusal,
            partitions,
            brokers,
            cluster,
            directories,
        })
    }

    /// Returns the cluster id that the directories were formatted with, and the brokers.
    fn check_nodes(&self, directories: &[Directory]) -> Result<(String, Vec<i32>)> {
        let first = directories
            .first()
            .ok_or_else(|| Error::invalid("no directory is given"))?;
        let mut seen = BTreeSet::new();
        for directory in directories {
            let (path, node) = (directory.path.display(), directory.node);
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

impl Plan {
    /// Fails as [`Missing`](ErrorKind::Missing) if there are holes that were not
    /// [accepted](Restore::accept_holes).
    pub fn check(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    /// Takes the topics over and writes the directories, if [`check`](Self::check) allows. If it is interrupted,
    /// Kafka refuses to start in them, and another restore finishes the job.
    ///
    /// If the old cluster ran a moment ago, it first waits up to 75 s to be sure that it has stopped.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if another restore is writing a directory, or if the old cluster is running, unless it is to be
    /// [replaced](Restore::take_over); [`NotReady`](ErrorKind::NotReady) if the bucket has changed, so that a new
    /// plan is needed.
    pub async fn apply(self) -> Result<()> {
        self.check()?;
        let locks = self.directories.iter().map(Directory::lock);
        let _held = locks.collect::<Result<Vec<_>>>()?;
        if let Some(takeover) = &self.takeover {
            takeover.run(&self.cluster_id.to_string()).await?;
        }
        self.cluster.write(self.directories, self.cluster_id).await
    }
}

/// Feeds `data` to the parsers of what an operator gives.
#[cfg(fuzzing)]
pub(crate) fn fuzz(data: &[u8]) {
    let _ = described::parse(&String::from_utf8_lossy(data));
    let _ = records::feature_level(data, "");
    let _ = bootstrap::Bootstrap::parse(bootstrap::CHECKPOINT, data.to_vec().into());
}
