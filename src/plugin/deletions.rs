//! Deletes the objects of deleted topics, in the background and across restarts.
//!
//! Kafka deletes a topic's segments on its metadata thread, stops at the first failure and never tries again. So the
//! deletion is first noted in a file beside the broker's partitions. It is then noted in the topic's owner record,
//! which keeps it out of any restore, and lets any broker finish it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::backup::duration;
use super::{BrokerContext, REST, TICK};
use crate::backup::window::Window;
use crate::storage::{LEASE, Owner, TopicKey};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, disk};

/// Before the topic's id, in the name of the file. Its content is the topic's name.
const NOTE: &str = "segue-deleted-";

/// How often the bucket is searched for deletions that a lost broker left unfinished.
const SWEEP: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct Deletions {
    context: Arc<BrokerContext>,
    /// That of the backup, which keeps a deleted topic.
    window: Option<Window>,
    log_dirs: Mutex<Vec<PathBuf>>,
    /// Each with its file.
    noted: Mutex<BTreeMap<TopicKey, PathBuf>>,
}

impl Deletions {
    pub(super) fn new(context: Arc<BrokerContext>, window: Option<Window>) -> Self {
        Self {
            context,
            window,
            log_dirs: Mutex::default(),
            noted: Mutex::default(),
        }
    }

    /// Reads the notes in directories that it has not seen before. It blocks.
    pub(super) fn observe(&self, log_dirs: &[PathBuf]) {
        let known = std::mem::replace(&mut *self.log_dirs.lock(), log_dirs.to_vec());
        let new = log_dirs.iter().filter(|dir| !known.contains(dir));
        let read = |entry: fs::DirEntry| {
            let id = entry
                .file_name()
                .to_str()?
                .strip_prefix(NOTE)?
                .parse()
                .ok()?;
            let name = fs::read_to_string(entry.path()).ok()?.into();
            let topic = TopicKey { name, id };
            topic.partition(0).is_ok().then(|| (topic, entry.path()))
        };
        let entries = new.flat_map(fs::read_dir).flatten().flatten();
        self.noted.lock().extend(entries.filter_map(read));
    }

    /// Returns false if no disk took the note.
    pub(super) async fn begin(&self, topic: &TopicKey) -> bool {
        if self.noted.lock().contains_key(topic) {
            return true;
        }
        let log_dirs = self.log_dirs.lock().clone();
        for dir in log_dirs {
            let file = dir.join(format!("{NOTE}{}", topic.id));
            let name = topic.name.clone();
            let write = move || {
                disk::replace(&file, &file.with_extension("draft"), name.as_bytes()).map(|()| file)
            };
            if let Ok(file) = blocking(write).await {
                self.noted.lock().insert(topic.clone(), file);
                return true;
            }
        }
        false
    }

    pub(super) async fn run(self: Arc<Self>) -> Result<()> {
        let mut sweep_at = Instant::now();
        let interval = self
            .window
            .map_or(SWEEP, |window| duration(window.expiry_interval()));
        loop {
            sleep(TICK).await;
            if self.context.cluster_id().is_none() || self.context.require_writable().is_err() {
                continue;
            }
            let mut outcome = self.finish_noted().await;
            if outcome.is_ok() && sweep_at <= Instant::now() {
                outcome = self
                    .sweep()
                    .await
                    .inspect(|()| sweep_at = Instant::now() + interval);
            }
            if let Err(error) = outcome {
                tracing::warn!(%error, "deleted topics are not cleared from the bucket yet");
                sleep(REST).await;
            }
        }
    }

    async fn finish_noted(&self) -> Result<()> {
        let noted = self.noted.lock().clone();
        let mut outcome = Ok(());
        // All are marked before any is cleared, which can take minutes.
        let mut marked = Vec::new();
        for (topic, file) in noted {
            match self.mark(&topic).await {
                Ok(owner) => marked.push((topic, file, owner.is_gone(self.context.now()))),
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    tracing::error!(%error, "a deleted topic's objects are kept");
                    marked.push((topic, file, false));
                }
                Err(error) if error.is_retryable() => return Err(error),
                Err(error) => outcome = Err(error),
            }
        }
        for (topic, file, is_gone) in marked {
            if is_gone {
                self.clear(&topic).await?;
            }
            self.noted.lock().remove(&topic);
            let remove = move || fs::remove_file(&file).map_err(|e| Error::io("remove", &file, e));
            outcome = outcome.and(blocking(remove).await);
        }
        outcome
    }

    async fn mark(&self, topic: &TopicKey) -> Result<Owner> {
        let cluster = self.context.cluster_id();
        let now = self.context.now();
        let mark = |owner: &mut Owner| {
            if owner.deleted_at.is_none() {
                owner.deleted_at = Some(now);
                owner.kept_until = self.window.map(|window| now + window.retention());
            }
            owner.claim(cluster.as_deref())
        };
        let owners = self.context.segue.bucket().owners();
        owners.update(topic, LEASE, mark).await
    }

    async fn sweep(&self) -> Result<()> {
        let bucket = self.context.segue.bucket();
        let stored = BTreeSet::from_iter(bucket.topics(None).await?);
        for (topic, owner) in bucket.owners().all(|t| stored.contains(t)).await? {
            // A restore may have brought it back while the others were cleared.
            let is_gone = |owner: Owner| owner.is_gone(self.context.now());
            if owner.is_ok_and(is_gone) && is_gone(bucket.owners().get(&topic).await?) {
                self.clear(&topic).await?;
            }
        }
        Ok(())
    }

    async fn clear(&self, topic: &TopicKey) -> Result<()> {
        let bucket = self.context.segue.bucket();
        for partition in bucket.partitions_of(topic).await? {
            bucket.delete_partition(&partition).await?;
        }
        Ok(())
    }
}
