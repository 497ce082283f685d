//! `segue upload`: tiers partition folders.
//!
//! Partitions are independent, so several go at once and one's failure is not another's. Folders of
//! the same partition, such as two replicas', are uploaded in sequence: each must see what the last
//! one tiered.

mod follow;
mod job;
mod transforms;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};
use segue::log::PartitionFolder;
use segue::object_store::memory::InMemory;
use segue::prefetch::PrefetchOptions;
use segue::storage::{Bucket, JobQueue, TopicIdPartition};
use segue::{Error, ErrorKind, Segue};
use url::Url;

use self::follow::Follower;
use self::job::JobFlags;
use self::transforms::TransformFlags;
use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::signal::Stop;
use crate::store::StoreFlags;
use crate::text::count;
use crate::values;

/// Partitions in progress at once, each with up to eight files open. This hides one partition's
/// scan behind another's upload, and bounds files, threads and memory however many have data to
/// tier.
const CONCURRENT: usize = 4;

const EXAMPLES: &str = "\
Examples:
  segue upload /var/lib/kafka/orders-0 s3://archive/kafka
  segue upload /var/lib/kafka s3://archive/kafka --follow --upload-rate 50MiB
  segue upload orders-0 orders-1 ./store --include-active
  segue upload orders-0 ./store --repair --dry-run

It never writes to a partition folder. What is tiered already is compared and skipped, so it is safe
to repeat.";

const USAGE: &str = "segue upload [OPTIONS] <PARTITION_DIR>... <STORE>";

type Folders = BTreeMap<TopicIdPartition, Vec<PartitionFolder>>;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = USAGE)]
pub struct Upload {
    /// A partition's folder, or a broker's log directory for all its live partitions. After the
    /// last comes the STORE: an s3://, gs://, az:// or file:// URL, or a folder
    // One list, because clap would take a lone argument for the STORE.
    #[arg(value_name = "PARTITION_DIR", required = true)]
    paths: Vec<PathBuf>,

    #[command(flatten)]
    flags: StoreFlags,

    #[command(flatten)]
    transforms: TransformFlags,

    /// Keep on, tiering segments as they close and partitions as they appear, until Ctrl-C; it looks each second
    #[arg(short, long, conflicts_with_all = ["include_active", "dry_run", "repair"])]
    follow: bool,

    #[command(flatten)]
    job: JobFlags,

    /// The most bytes a second for all uploads together, such as 50MiB
    #[arg(long, value_name = "SIZE", value_parser = values::rate, help_heading = "Store")]
    upload_rate: Option<u64>,
}

impl Upload {
    pub async fn run(self, console: &Console, stop: &Stop) -> Outcome {
        let (dirs, store) = self.dirs_and_store()?;
        let (folders, mut errors) = stop.cancels(async { Ok(discover(dirs).await) }).await?;
        // A log directory that is followed may have no partition yet.
        let waits = |error: &Error| self.follow && error.kind() == ErrorKind::InvalidInput;
        let fatal = errors.pop_if(|error| folders.is_empty() && !waits(error));
        errors
            .iter()
            .filter(|_| !self.follow)
            .for_each(|error| console.error(error));
        fatal.map_or(Ok(()), Err)?;
        let bucket = stop.cancels(self.open_store(store, &folders)).await?;
        let uploads = self.upload_all(&bucket, dirs, &folders, console);
        let failed = stop.cancels(uploads).await;
        if stop.check().is_err() {
            console.note("stopping: aborting open uploads; run it again to finish the job");
        }
        bucket.wait_for_aborts().await;
        match errors.len() + failed? {
            0 => Ok(()),
            failed => Err(Failure::Failed(format!(
                "{} could not be tiered in full; a second run skips what is done",
                count(failed, "folder")
            ))),
        }
    }

    fn dirs_and_store(&self) -> Outcome<(&[PathBuf], &str)> {
        let problem = match self.paths.split_last() {
            Some((store, dirs)) if !dirs.is_empty() => match store.to_str() {
                Some(store) => return Ok((dirs, store)),
                None => "STORE is not UTF-8",
            },
            _ => "STORE is missing",
        };
        Err(Failure::Usage(format!("{problem}; usage: {USAGE}")))
    }

    async fn open_store(&self, store: &str, folders: &Folders) -> Outcome<Bucket> {
        if let Some(path) = existing_part(store) {
            // `segue upload logs/*` with no STORE makes the last partition the store.
            let own = PartitionFolder::discover(&path).await.unwrap_or_default();
            let own = own.iter().filter(|folder| folder.path() == path);
            let mut sources = folders.values().flatten().chain(own);
            if let Some(source) = sources.find(|folder| path.starts_with(folder.path())) {
                return Err(Failure::Usage(format!(
                    "the store {store} is inside the partition folder {}, which segue never \
                     writes to; give another STORE as the last argument",
                    source.path().display()
                )));
            }
        }
        let keys = self.flags.keys()?;
        let options = self.flags.options(&keys).create(!self.job.dry_run);
        let options = options.upload_rate(self.upload_rate.unwrap_or(0));
        let options = self.transforms.apply(options, &keys)?;
        let bucket = match Bucket::open(store, &options).await {
            // A dry run does not make the folder, which would be empty.
            Err(error) if error.kind() == ErrorKind::StoreNotFound && self.job.dry_run => {
                Bucket::from_store(Arc::new(InMemory::new()), &options)
            }
            bucket => bucket,
        };
        bucket.map_err(Failure::of_arguments)
    }

    /// Returns how many folders failed.
    async fn upload_all(
        &self,
        bucket: &Bucket,
        dirs: &[PathBuf],
        folders: &Folders,
        console: &Console,
    ) -> Outcome<usize> {
        let segue = Segue::new(bucket.clone(), &PrefetchOptions::default())?.force(self.job.force);
        let queue = JobQueue::new(bucket, CONCURRENT);
        if self.follow {
            return Follower::new(&segue, self.job, queue, console)
                .run(dirs)
                .await
                .map(|()| 0);
        }
        // Listing first also makes a store that is out of reach one error, not one a partition.
        let partitions = Vec::from_iter(folders.keys());
        let topics = partitions.chunk_by(|a, b| a.topic() == b.topic());
        let checks = stream::iter(topics).map(|topic| warn_of_other_ids(bucket, topic, console));
        checks.buffered(CONCURRENT).try_collect::<()>().await?;

        let groups = folders
            .values()
            .map(|group| queue.run(self.upload_in_sequence(&segue, group, console)));
        let failed: Vec<usize> = FuturesUnordered::from_iter(groups).collect().await;
        Ok(failed.iter().sum())
    }

    async fn upload_in_sequence(
        &self,
        segue: &Segue,
        folders: &[PartitionFolder],
        console: &Console,
    ) -> usize {
        let mut failed = 0;
        let mut losses = Vec::new();
        for folder in folders {
            match Box::pin(self.upload(segue, folder, &mut losses, console)).await {
                Ok(()) => {}
                Err(failure) => {
                    failure.report(console);
                    failed += 1;
                }
            }
        }
        if let Some(folder) = folders.first() {
            job::losses(folder.partition(), losses.iter().cloned())
                .iter()
                .for_each(|loss| console.error(loss));
        }
        failed.max(usize::from(!losses.is_empty()))
    }

    /// Brings `losses` up to date. The folder may have what an earlier one lacked, and its report has every hole that is left
    /// within the tiered log.
    async fn upload(
        &self,
        segue: &Segue,
        folder: &PartitionFolder,
        losses: &mut Vec<segue::Error>,
        console: &Console,
    ) -> Outcome {
        let partition = folder.partition();
        let tiering = self.job.open(segue, partition).await?;
        let report = job::upload(&tiering, folder, console).await?;
        for warning in &report.warnings {
            console.warn(format_args!("{partition}: {warning}"));
        }
        self.job.describe(partition, &report, console)?;
        if !losses.is_empty() {
            let end = segue
                .log_by_id(partition.clone())
                .await?
                .view()
                .await?
                .high_watermark;
            // A dry run has left the store as it was.
            let end = report
                .uploaded
                .iter()
                .fold(end, |end, new| end.max(new.end_offset() + 1));
            // Nothing says how far a damaged active file reached.
            let is_left =
                |lost: Range<i64>| lost.start >= end || (lost.end > end && lost.end < i64::MAX);
            losses.retain(|loss| loss.offsets().is_some_and(is_left));
        }
        losses.extend(report.problems());
        Ok(())
    }
}

/// The folders by partition, and an error for each that cannot be read.
async fn discover(dirs: &[PathBuf]) -> (Folders, Vec<Error>) {
    let mut folders = Folders::new();
    let mut errors = Vec::new();
    for dir in dirs {
        let found = PartitionFolder::discover_each(dir).await;
        for folder in found.unwrap_or_else(|error| vec![Err(error)]) {
            match folder {
                Ok(folder) => folders
                    .entry(folder.partition().clone())
                    .or_default()
                    .push(folder),
                Err(error) => errors.push(error),
            }
        }
    }
    (folders, errors)
}

/// The real path of a store's folder, as far as that exists. A bucket has none.
fn existing_part(store: &str) -> Option<PathBuf> {
    let path = if store.contains("://") {
        Url::parse(store)
            .ok()
            .filter(|url| url.scheme() == "file")?
            .to_file_path()
            .ok()?
    } else {
        std::path::absolute(store).ok()?
    };
    let mut real = path.ancestors().map(Path::canonicalize);
    real.find_map(Result::ok)
}

/// `partitions` are all of one topic.
async fn warn_of_other_ids(
    bucket: &Bucket,
    partitions: &[&TopicIdPartition],
    console: &Console,
) -> Outcome {
    let stored = bucket
        .partitions(partitions.first().map(|p| p.topic()))
        .await?;
    for new in partitions
        .iter()
        .filter(|new| stored.binary_search(new).is_err())
    {
        // Whether a log from before the topic had an id is this one, only the upload can tell.
        let is_other = |old: &&TopicIdPartition| old.name() == new.name() && old.has_topic_id();
        if let Some(old) = stored.iter().find(is_other) {
            console.warn(format_args!(
                "{new}: the folder has topic id {}, and the store has {}; they are kept apart, \
                 and readers choose with --topic-id",
                new.topic_id(),
                old.topic_id()
            ));
        }
    }
    Ok(())
}
