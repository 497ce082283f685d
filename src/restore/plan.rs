//! What a restore will do, and the doing of it.

use std::fmt;
use std::time::Duration;

use super::directory::Directory;
use super::origin::Origin;
use super::partition::RestoredPartition;
use super::takeover::Takeover;
use super::writer::DirectoryWriter;
use crate::backup::metadata::kind;
use crate::format::Uuid;
use crate::{Error, Result};

/// What a restore will do. Nothing is written before [`apply`](Self::apply).
#[must_use]
pub struct Plan {
    /// Every partition that the new cluster gets, by topic and number, without Kafka's internal ones.
    pub partitions: Vec<RestoredPartition>,
    /// What had to be assumed, changed or left out, for a person to read.
    pub warnings: Vec<String>,
    /// The node ids that the partitions are spread over.
    pub brokers: Vec<i32>,
    /// The id that the directories get in place of the formatted one. It is derived from the whole plan, so
    /// Kafka refuses a node or a directory that was left out, or restored differently.
    pub cluster_id: Uuid,
    /// What `rlmm.config.remote.log.metadata.topic.num.partitions` must be on every broker.
    pub metadata_partitions: i32,
    /// What comes from a backup. `None` if only tiered segments are restored.
    pub backup: Option<RestoredBackup>,
    /// The steps that are left once the cluster runs, if any. Each directory gets them as the file [`SCRIPT`](super::SCRIPT).
    pub script: Option<String>,
    pub(super) refusal: Option<Error>,
    pub(super) writer: DirectoryWriter,
    /// `None` for a read-only cluster.
    pub(super) takeover: Option<Takeover>,
}

/// What comes back from a backup, beside the partitions. Times are in milliseconds since the Unix epoch.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RestoredBackup {
    /// That of the last cut.
    pub time: i64,
    /// A transaction that was committed after this is aborted.
    pub transactions_to: i64,
    /// By transactional id, how many such transactions the backup knows of.
    pub rolled_back: Vec<(String, usize)>,
    /// The lost cluster's `rsm.config.backup.window`.
    pub window: Duration,
    /// The consumer groups that have offsets.
    pub groups: usize,
    /// The ACLs.
    pub acls: usize,
    /// The quotas.
    pub quotas: usize,
    /// The SCRAM credentials.
    pub users: usize,
}

impl RestoredBackup {
    pub(super) fn new(origin: &Origin, groups: usize) -> Self {
        let count = |kind| origin.metadata.records(kind).count();
        Self {
            time: origin.point.time,
            transactions_to: origin.decided_by,
            rolled_back: origin.verdicts.rolled_back.clone().into_iter().collect(),
            window: Duration::from_millis(origin.window().millis.unsigned_abs()),
            groups,
            acls: count(kind::ACL),
            quotas: count(kind::QUOTA),
            users: count(kind::USER),
        }
    }
}

impl Plan {
    /// Fails as [`Missing`](crate::ErrorKind::Missing) if there are holes that were not
    /// [accepted](super::Restore::accept_holes).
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
    /// [`Conflict`](crate::ErrorKind::Conflict) if another restore is writing a directory, or if the old cluster is running,
    /// unless it is to be [replaced](super::Restore::take_over); [`NotReady`](crate::ErrorKind::NotReady) if the bucket has
    /// changed, so that a new plan is needed; [`Missing`](crate::ErrorKind::Missing) for damage that only the download shows.
    pub async fn apply(self) -> Result<()> {
        self.apply_with(|_, _| {}).await
    }

    /// As [`apply`](Self::apply). `progress` is given the bytes that are done, and about those in all.
    pub async fn apply_with(self, progress: impl Fn(u64, u64) + Send + Sync) -> Result<()> {
        self.check()?;
        let locks = self.writer.directories.iter().map(Directory::lock);
        let _held = locks.collect::<Result<Vec<_>>>()?;
        let cluster_id = self.cluster_id.to_string();
        self.writer
            .write(&cluster_id, self.script, self.takeover, &progress)
            .await
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Plan({}, {} partitions)",
            self.cluster_id,
            self.partitions.len()
        )
    }
}
