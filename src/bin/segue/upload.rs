//! `segue upload`: tiers partition folders.
//!
//! Partitions are independent, so several go at once and one's failure is not another's. Folders of
//! the same partition, such as two replicas', take turns: each must see what the last one tiered.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::{StreamExt, stream};
use segue::Segue;
use segue::log::{PartitionFolder, Tiering, UploadReport};
use segue::prefetch::PrefetchOptions;
use segue::storage::{Bucket, RemoteLogSegmentMetadata, TopicIdPartition};
use url::Url;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::signal::Stop;
use crate::store::{StoreFlags, objection_to_change, open_log};
use crate::text::{count, size};
use crate::values;

/// Partitions in progress at once. A large segment goes up in parallel parts anyway; this hides the
/// round trips of small ones, and one partition's scan behind another's upload.
const CONCURRENT: usize = 4;

const EXAMPLES: &str = "\
Examples:
  segue upload /var/lib/kafka/orders-0 s3://archive/kafka
  segue upload /var/lib/kafka s3://archive/kafka --upload-rate 50MiB
  segue upload orders-0 orders-1 ./store --include-active

It never writes to a partition folder. What is tiered already is skipped, so it is safe to repeat.";

const USAGE: &str = "segue upload [OPTIONS] <PARTITION_DIR>... <STORE>";

type Folders = BTreeMap<TopicIdPartition, Vec<PartitionFolder>>;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = USAGE)]
pub struct Upload {
    /// A partition's folder, or a broker's log directory for all its live partitions. After the
    /// last comes the STORE: s3://bucket[/prefix], a file:// URL or a folder
    // One list, because clap would take a lone argument for the STORE.
    #[arg(value_name = "PARTITION_DIR", required = true)]
    paths: Vec<PathBuf>,

    #[command(flatten)]
    flags: StoreFlags,

    /// Upload the active segment too, as far as it has whole batches
    #[arg(long)]
    include_active: bool,

    /// The most bytes a second for all uploads together, such as 50MiB
    #[arg(long, value_name = "SIZE", value_parser = values::rate, help_heading = "Store")]
    upload_rate: Option<u64>,

    /// Add to a partition even if a broker tiered it
    #[arg(long)]
    force: bool,
}

impl Upload {
    pub async fn run(self, console: &Console, stop: &Stop) -> Outcome {
        let (dirs, store) = self.dirs_and_store()?;
        let (folders, unread) = stop.cancels(Self::discover(dirs, console)).await?;
        let bucket = stop.cancels(self.open_store(store, &folders)).await?;
        let uploads = self.upload_all(&bucket, &folders, console);
        let failed = stop.cancels(uploads).await;
        if stop.check().is_err() {
            console.note("stopping: aborting open uploads; run it again to finish the job");
        }
        bucket.wait_for_aborts().await;
        match unread + failed? {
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

    /// The folders by partition, and how many arguments could not be read.
    async fn discover(dirs: &[PathBuf], console: &Console) -> Outcome<(Folders, usize)> {
        let (mut folders, mut errors) = (Folders::new(), Vec::new());
        for dir in dirs {
            match PartitionFolder::discover(dir).await {
                Ok(found) => found.into_iter().for_each(|folder| {
                    let group = folders.entry(folder.partition().clone()).or_default();
                    group.push(folder);
                }),
                Err(error) => errors.push(error),
            }
        }
        let fatal = errors.pop_if(|_| folders.is_empty());
        errors.iter().for_each(|error| console.error(error));
        match fatal {
            Some(error) => Err(error.into()),
            None => Ok((folders, errors.len())),
        }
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
        let options = self.flags.options().create(true);
        let options = options.upload_rate(self.upload_rate.unwrap_or(0));
        let bucket = Bucket::open(store, &options).await;
        bucket.map_err(Failure::of_arguments)
    }

    /// Returns how many folders failed.
    async fn upload_all(
        &self,
        bucket: &Bucket,
        folders: &Folders,
        console: &Console,
    ) -> Outcome<usize> {
        // Listing first also makes a store that is out of reach one error, not one a partition.
        warn_of_other_ids(&bucket.partitions(None).await?, folders, console);
        let segue = Segue::new(bucket.clone(), &PrefetchOptions::default())?;
        let groups = stream::iter(folders.values());
        let groups = groups.map(|group| self.upload_in_turn(&segue, group, console));
        let failed: Vec<usize> = groups.buffer_unordered(CONCURRENT).collect().await;
        Ok(failed.iter().sum())
    }

    async fn upload_in_turn(
        &self,
        segue: &Segue,
        folders: &[PartitionFolder],
        console: &Console,
    ) -> usize {
        let mut failed = 0;
        for folder in folders {
            match self.upload(segue, folder, console).await {
                Ok(report) => describe(folder.partition(), &report, console),
                Err(failure) => {
                    failure.report(console);
                    failed += 1;
                }
            }
        }
        failed
    }

    async fn upload(
        &self,
        segue: &Segue,
        folder: &PartitionFolder,
        console: &Console,
    ) -> Outcome<UploadReport> {
        let log = open_log(segue, folder.partition().clone()).await?;
        if !self.force
            && let Some(objection) = objection_to_change(&log).await?
        {
            return Err(Failure::Failed(objection));
        }
        let tiering = Tiering::new(&log)
            .include_active(self.include_active)
            .on_progress(console.byte_progress(folder.partition()));
        let report = tiering.upload(folder).await;
        Ok(report.map_err(|error| error.context(folder.partition()))?)
    }
}

/// The real path of a store's folder, as far as that exists. A bucket has none.
fn existing_part(store: &str) -> Option<PathBuf> {
    let path = match store.contains("://") {
        true => Url::parse(store)
            .ok()
            .filter(|url| url.scheme() == "file")?
            .to_file_path()
            .ok()?,
        false => std::path::absolute(store).ok()?,
    };
    let mut real = path.ancestors().map(Path::canonicalize);
    real.find_map(Result::ok)
}

fn warn_of_other_ids(stored: &[TopicIdPartition], folders: &Folders, console: &Console) {
    for new in folders
        .keys()
        .filter(|new| stored.binary_search(new).is_err())
    {
        if let Some(old) = stored.iter().find(|old| old.name() == new.name()) {
            console.warn(format_args!(
                "{new}: the folder has topic id {}, and the store has {}; they are kept apart, \
                 and readers choose with --topic-id",
                new.topic_id(),
                old.topic_id()
            ));
        }
    }
}

fn describe(partition: &TopicIdPartition, report: &UploadReport, console: &Console) {
    for warning in &report.warnings {
        console.warn(format_args!("{partition}: {warning}"));
    }
    let bytes = report.uploaded.iter().map(RemoteLogSegmentMetadata::size);
    let active = match report.active_left_out {
        true => "; the active segment was left out (--include-active uploads it)",
        false => "",
    };
    console.note(format_args!(
        "{partition}: uploaded {} ({}), {} already tiered{active}",
        count(report.uploaded.len(), "segment"),
        size(bytes.sum()),
        report.already_tiered
    ));
}
