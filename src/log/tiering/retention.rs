//! How much of a partition the bucket keeps, and the calls that delete the rest.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::Inventory;
use super::branch::Branch;
use super::expiry::{Expiry, plan_expiry};
use super::runner::Runner;
use crate::format::EpochHistory;
use crate::log::catalog::Depth;
use crate::log::{RemoteLog, Snapshot};
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};
use crate::time::now;
use crate::{Error, Result};

/// Which part of a log to delete. Only whole segments are deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// The offsets below this one.
    BelowOffset(i64),
    /// The segments from the log start up to the first that has a record at or after this time, in
    /// milliseconds since the Unix epoch. A segment with no timestamps, or with one that lay in the
    /// future, counts from when it was tiered.
    OlderThan(i64),
}

/// What the bucket keeps of a partition. The default keeps everything, and a [`Retention`] converts into one.
///
/// Only whole segments are deleted, oldest first, as soon as any limit allows it. Whatever the limits, it keeps
/// what a cursor in the log's own store has yet to read.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RetentionPolicy {
    pub(super) below_offset: Option<i64>,
    before_time: Option<i64>,
    age: Option<Duration>,
    pub(super) bytes: Option<u64>,
    cursors: Vec<Cursors>,
    ignores_cursors: bool,
}

impl RetentionPolicy {
    /// Deletes a segment once its newest record is this old.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.age = Some(age);
        self
    }

    /// Deletes a segment if the newer ones in the bucket have at least this many bytes.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.bytes = Some(bytes);
        self
    }

    /// Also waits for the cursors of a [`State`](crate::replication::State) that is kept in another store.
    pub fn wait_for_cursors(mut self, state: impl Into<Cursors>) -> Self {
        self.cursors.push(state.into());
        self
    }

    /// Whether to delete what cursors have yet to read. They then fail as
    /// [`BelowStart`](crate::ErrorKind::BelowStart).
    pub fn ignore_cursors(mut self, ignore: bool) -> Self {
        self.ignores_cursors = ignore;
        self
    }

    pub(crate) fn keeps_all(&self) -> bool {
        self.below_offset.is_none()
            && self.before_time.is_none()
            && self.age.is_none()
            && self.bytes.is_none()
    }

    /// The time before which records have expired.
    pub(super) fn older_than(&self, now: i64) -> Option<i64> {
        let age = self
            .age
            .map(|age| i64::try_from(age.as_millis()).unwrap_or(i64::MAX));
        let by_age = age.map(|age| now.saturating_sub(age).saturating_add(1));
        by_age.max(self.before_time)
    }
}

impl From<Retention> for RetentionPolicy {
    fn from(rule: Retention) -> Self {
        let mut policy = Self::default();
        match rule {
            Retention::BelowOffset(offset) => policy.below_offset = Some(offset),
            Retention::OlderThan(time) => policy.before_time = Some(time),
        }
        policy
    }
}

/// Readers that retention waits for. A [`State`](crate::replication::State) converts into it.
#[derive(Clone)]
pub struct Cursors(pub(crate) Arc<ListHolds>);

type ListHolds = dyn Fn(TopicIdPartition) -> BoxFuture<'static, Result<Vec<Hold>>> + Send + Sync;

impl fmt::Debug for Cursors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cursors")
    }
}

/// How far a reader has come, and on which branch.
#[derive(Debug, Clone)]
pub(crate) struct Hold {
    pub(crate) name: String,
    pub(crate) offset: i64,
    pub(crate) history: EpochHistory,
}

/// The segments that retention has deleted, or would. It derefs to them.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Expired {
    /// Oldest first.
    pub segments: Vec<RemoteLogSegmentMetadata>,
    /// Names the cursor without which more would have gone, and the offset that it waits at.
    pub held_by: Option<String>,
    /// From a dry run: why nothing would be deleted after all.
    pub refusal: Option<Error>,
}

impl Expired {
    fn of(expiry: Expiry) -> Self {
        Self {
            segments: expiry.garbage.segments,
            held_by: expiry.held_by,
            refusal: None,
        }
    }
}

impl Deref for Expired {
    type Target = Vec<RemoteLogSegmentMetadata>;

    fn deref(&self) -> &Self::Target {
        &self.segments
    }
}

impl RemoteLog {
    /// The segments that [`apply_retention`](Self::apply_retention) would delete. Nothing is changed.
    pub async fn expired_segments(&self, policy: impl Into<RetentionPolicy>) -> Result<Expired> {
        let (branch, expiry) = self.fresh_expiry(&policy.into()).await?;
        let mut expired = Expired::of(expiry);
        let runner = Runner::new(self, &branch);
        expired.refusal = runner.check_broker(None).err();
        if expired.refusal.is_none() && !expired.segments.is_empty() {
            expired.refusal = runner.check_owner(None).await.err();
        }
        Ok(expired)
    }

    /// Raises the log start, and deletes the segments below it. If it is interrupted, the log is whole from
    /// some later start, and a second call finishes the job.
    ///
    /// # Errors
    ///
    /// [`Diverged`](crate::ErrorKind::Diverged) if the [host's history](Self::set_history) is older than the
    /// bucket's, and [`Conflict`](crate::ErrorKind::Conflict) if a broker tiered the partition.
    pub async fn apply_retention(&self, policy: impl Into<RetentionPolicy>) -> Result<Expired> {
        self.apply_retention_with(policy, |_, _| {}).await
    }

    /// As [`apply_retention`](Self::apply_retention). `progress` is given the segments that have been
    /// deleted and the segments in all.
    pub async fn apply_retention_with(
        &self,
        policy: impl Into<RetentionPolicy>,
        progress: impl FnMut(u64, u64) + Send,
    ) -> Result<Expired> {
        let (branch, expiry) = self.fresh_expiry(&policy.into()).await?;
        let runner = Runner::new(self, &branch);
        runner.check_broker(None)?;
        if is_due(&branch, &expiry) {
            runner.check_owner(None).await?;
            let mut bounds = branch.snapshot.bounds();
            bounds.start = expiry.start;
            runner.expire(bounds, &expiry.garbage, progress).await?;
        }
        Ok(Expired::of(expiry))
    }

    /// By what is known with no request: whether `policy` has anything to delete, and else when it may.
    pub(crate) async fn retention_due(
        &self,
        policy: &RetentionPolicy,
    ) -> Result<(bool, Option<Duration>)> {
        let branch = self.branch(self.known_snapshot().await?)?;
        let expiry = plan_expiry(policy, &branch.snapshot, &[], now());
        Ok((is_due(&branch, &expiry), expiry.next))
    }

    /// The bucket under the host's history, which must be current.
    pub(super) fn branch(&self, stored: Snapshot) -> Result<Branch> {
        let history = self.host_history().unwrap_or_default();
        let branch = Branch::of(&Inventory::of_history(&history), &stored)?;
        branch.require_current().map(|()| branch)
    }

    /// If anything has expired, that is decided again from the cursors and a whole listing.
    fn fresh_expiry<'a>(
        &'a self,
        policy: &'a RetentionPolicy,
    ) -> BoxFuture<'a, Result<(Branch, Expiry)>> {
        Box::pin(async move {
            let branch = self.branch(self.fresh_snapshot(Depth::NEWEST).await?)?;
            let expiry = plan_expiry(policy, &branch.snapshot, &[], now());
            if !is_due(&branch, &expiry) {
                return Ok((branch, expiry));
            }
            let mut holds = Vec::new();
            let all = policy.cursors.iter().chain(&self.guards.cursors);
            for cursors in all.filter(|_| !policy.ignores_cursors) {
                holds.extend((cursors.0)(branch.snapshot.partition().clone()).await?);
            }
            let branch = self.branch(self.fresh_snapshot(Depth::WHOLE).await?)?;
            let expiry = plan_expiry(policy, &branch.snapshot, &holds, now());
            Ok((branch, expiry))
        })
    }
}

fn is_due(branch: &Branch, expiry: &Expiry) -> bool {
    expiry.start > branch.snapshot.offsets().start || !expiry.garbage.is_empty()
}
