//! `segue upload --follow`: tiers segments as they close, and partitions as they appear.
//!
//! A partition with nothing new costs one folder listing and no request. One that fails is retried,
//! and delays no other. A warning is not repeated while its cause persists, but a loss is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use segue::Segue;
use segue::log::{PartitionFolder, Tiering};
use segue::storage::{JobQueue, TopicIdPartition};
use tokio::sync::Semaphore;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::job::{JobFlags, losses, upload};
use super::{CONCURRENT, discover, warn_of_other_ids};
use crate::console::Console;
use crate::failure::Outcome;

/// How often the folders are listed. A broker writes its high watermarks every five seconds.
const POLL: Duration = Duration::from_secs(1);

/// A failure is tried again after a pause that doubles from [`POLL`] up to this. A loss is looked
/// at, and reported, again after this long.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Follower<'a> {
    segue: &'a Segue,
    flags: JobFlags,
    console: &'a Console,
    queue: JobQueue,
    /// Permits for folder polls, each of which takes a thread.
    polls: Semaphore,
}

/// A partition between its uploads.
#[derive(Default)]
struct Followed {
    tiering: Option<Tiering>,
    /// After a failure: the last pause, and when it ends.
    pause: Option<(Duration, Instant)>,
    warned: BTreeSet<String>,
    /// If it has lost offsets: when to say so again.
    reminder: Option<Instant>,
}

impl<'a> Follower<'a> {
    pub fn new(segue: &'a Segue, flags: JobFlags, queue: JobQueue, console: &'a Console) -> Self {
        Self {
            segue,
            flags,
            console,
            queue,
            polls: Semaphore::new(CONCURRENT),
        }
    }

    /// Runs until it is dropped.
    pub async fn run(&self, dirs: &[PathBuf]) -> Outcome {
        let mut topics = BTreeSet::new();
        // A partition's value is `None` while its job runs.
        let mut partitions = BTreeMap::<TopicIdPartition, Option<Followed>>::new();
        let mut jobs = FuturesUnordered::new();
        let mut warned = BTreeSet::new();
        let ticks = futures::stream::unfold(interval(POLL), |mut ticks| async {
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks.tick().await;
            Some((discover(dirs).await, ticks))
        });
        let mut discoveries = std::pin::pin!(ticks);
        loop {
            tokio::select! {
                Some((partition, followed)) = jobs.next() => {
                    partitions.insert(partition, Some(followed));
                }
                Some((folders, errors)) = discoveries.next() => {
                    let errors = errors.iter().map(ToString::to_string).collect();
                    warn_once(&mut warned, errors, |error| self.console.warn(error));
                    partitions.retain(|partition, idle| idle.is_none() || folders.contains_key(partition));
                    for (partition, folders) in folders {
                        let entry = partitions.entry(partition.clone());
                        if let Some(followed) = entry.or_insert_with(|| Some(Followed::default())).take() {
                            let new_topic = topics.insert(partition.topic().to_owned());
                            jobs.push(self.poll_partition(partition, folders, followed, new_topic));
                        }
                    }
                }
            }
        }
    }

    async fn poll_partition(
        &self,
        partition: TopicIdPartition,
        folders: Vec<PartitionFolder>,
        mut followed: Followed,
        new_topic: bool,
    ) -> (TopicIdPartition, Followed) {
        if followed
            .pause
            .is_some_and(|(_, until)| Instant::now() < until)
        {
            return (partition, followed);
        }
        if new_topic {
            // If the store is down, the upload says so.
            let _ = self
                .queue
                .run(warn_of_other_ids(
                    self.segue.bucket(),
                    &[&partition],
                    self.console,
                ))
                .await;
        }
        let mut messages = BTreeSet::new();
        let outcome = self
            .upload_pending(&partition, &folders, &mut followed, &mut messages)
            .await;
        followed.pause = match &outcome {
            Ok(false) => return (partition, followed),
            Ok(true) => None,
            Err(failure) => {
                messages.insert(format!("{failure}; it will be tried again"));
                let pause = followed
                    .pause
                    .map_or(POLL, |(last, _)| LONGEST_PAUSE.min(2 * last));
                Some((pause, Instant::now() + pause))
            }
        };
        warn_once(&mut followed.warned, messages, |message| {
            self.console.warn(message)
        });
        (partition, followed)
    }

    /// Returns whether there was anything to do.
    async fn upload_pending(
        &self,
        partition: &TopicIdPartition,
        folders: &[PartitionFolder],
        followed: &mut Followed,
        messages: &mut BTreeSet<String>,
    ) -> Outcome<bool> {
        let tiering = match &mut followed.tiering {
            Some(tiering) => tiering,
            none => {
                none.insert(Box::pin(self.queue.run(self.flags.open(self.segue, partition))).await?)
            }
        };
        let is_due = followed.reminder.is_some_and(|due| Instant::now() >= due);
        let mut lost = None;
        for folder in folders {
            let poll = self.polls.acquire().await;
            if !is_due && !tiering.has_news(folder).await? {
                continue;
            }
            drop(poll);
            let mut report =
                Box::pin(self.queue.run(upload(tiering, folder, self.console))).await?;
            // A live folder always has an active segment, and often one that is not committed yet.
            (report.active_left_out, report.uncommitted_from) = (false, None);
            messages.extend(report.warnings.iter().map(|w| format!("{partition}: {w}")));
            if !(report.uploaded.is_empty() && report.replaced.is_empty()) {
                self.flags.describe(partition, &report, self.console)?;
            }
            lost = Some(losses(partition, report.problems()));
        }
        match &lost {
            Some(lost) if lost.is_empty() => followed.reminder = None,
            Some(lost) if is_due || followed.reminder.is_none() => {
                lost.iter().for_each(|loss| self.console.error(loss));
                followed.reminder = Some(Instant::now() + LONGEST_PAUSE);
            }
            _ => {}
        }
        Ok(lost.is_some())
    }
}

/// Reports the messages in `now` that are not in `before`.
fn warn_once(before: &mut BTreeSet<String>, now: BTreeSet<String>, warn: impl FnMut(&String)) {
    now.difference(before).for_each(warn);
    *before = now;
}
