//! The files of one partition, as each of its replicas starts with them.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use super::download::LogDownload;
use crate::backup::spool::Spool;
use crate::format::{
    Batch, EpochHistory, ProducerState, SegmentIndexer, encode_partition_metadata,
    encode_transaction_index,
};
use crate::log::kafka::{EPOCH_CHECKPOINT, PARTITION_METADATA, segment_file};
use crate::storage::TopicIdPartition;
use crate::task::blocking;
use crate::{Error, Result, Segue, disk};

/// A broker reads its last segments at its first start, so they are no larger than this, whatever the topic's setting.
const SEGMENT_BYTES: u64 = 256 << 20;

/// Small batches are written together.
const BUFFER: usize = 256 << 10;

/// A local log, which may continue one in the bucket.
#[derive(Debug, Clone)]
pub(super) struct RestoredFolder {
    pub(super) partition: TopicIdPartition,
    /// From the log start, which may be in the bucket.
    pub(super) history: EpochHistory,
    /// The topic's, if it has one.
    pub(super) segment_bytes: Option<u64>,
    /// Its backup compares only closed files with the bucket, so the active one must be empty.
    pub(super) is_compacted: bool,
    pub(super) content: Content,
}

#[derive(Debug, Clone)]
pub(super) enum Content {
    /// A log that the restore has made up, from the history's start.
    Batches(Vec<Batch>),
    Download(Box<LogDownload>),
}

/// The offsets of a folder that a broker keeps in its checkpoints.
#[derive(Debug, Clone)]
pub(super) struct WrittenFolder {
    pub(super) partition: TopicIdPartition,
    pub(super) start: i64,
    /// The base of its last segment.
    pub(super) active: i64,
    pub(super) end: i64,
}

impl RestoredFolder {
    /// A log of `batches`, which are of `epoch` and begin at `start`.
    pub(super) fn made_up(
        partition: TopicIdPartition,
        epoch: i32,
        start: i64,
        batches: Vec<Batch>,
    ) -> Result<Self> {
        Ok(Self {
            partition,
            history: EpochHistory::new([(epoch, start)])?,
            segment_bytes: None,
            is_compacted: false,
            content: Content::Batches(batches),
        })
    }

    pub(super) fn start(&self) -> i64 {
        self.history.start().unwrap_or(0)
    }

    pub(super) fn download(&self) -> Option<&LogDownload> {
        match &self.content {
            Content::Download(download) => Some(download),
            Content::Batches(_) => None,
        }
    }

    /// Bytes that differ between any two folders that would be written differently.
    pub(super) fn fingerprint(&self) -> Vec<u8> {
        let mut bytes = format!("{:?} {:?}", self.partition, self.history).into_bytes();
        match &self.content {
            Content::Batches(batches) => bytes.extend(batches.iter().flat_map(Batch::fingerprint)),
            Content::Download(download) => {
                let snapshot = &download.source.snapshot;
                let cleaned = snapshot
                    .spans(download.offsets.clone())
                    .filter(|span| span.segment.is_compacted());
                let cleaned = Vec::from_iter(cleaned.map(|span| span.segment.id()));
                bytes.extend(
                    format!("{:?} {} {cleaned:?}", download.offsets, download.time).bytes(),
                );
                bytes.extend(download.producers.encode());
            }
        }
        bytes
    }

    /// Makes it in each of the log directories `dirs`. `progress` is given the bytes of each page that is downloaded, and
    /// `on_loss` decides whether to go on past damage.
    pub(super) async fn write(
        &self,
        dirs: Vec<PathBuf>,
        segue: &Segue,
        spool: &Spool,
        progress: &(dyn Fn(u64) + Send + Sync),
        on_loss: &(dyn Fn(Error) -> Result<()> + Send + Sync),
    ) -> Result<WrittenFolder> {
        let mut log = SegmentWriter {
            folders: dirs
                .iter()
                .map(|dir| dir.join(self.partition.to_string()))
                .collect(),
            limit: self.segment_bytes.unwrap_or(u64::MAX).min(SEGMENT_BYTES),
            producers: self
                .download()
                .map(|d| d.producers.clone())
                .unwrap_or_default(),
            end: self
                .download()
                .map_or(self.start(), |download| download.offsets.start),
            active: None,
        };
        let files = [
            (
                PARTITION_METADATA,
                encode_partition_metadata(self.partition.topic_id()),
            ),
            (EPOCH_CHECKPOINT, self.history.encode()),
        ];
        let create = move || {
            for folder in &log.folders {
                fs::create_dir(folder).map_err(|error| disk::write_error(folder, error))?;
                files
                    .iter()
                    .try_for_each(|(name, bytes)| disk::write(&folder.join(name), bytes))?;
            }
            Ok(log)
        };
        log = blocking(create).await?;
        match &self.content {
            Content::Batches(batches) => log = log.appended(batches.clone()).await?,
            Content::Download(download) => {
                let mut pages = download.pages(segue, spool).await?;
                while let Some(page) = pages.next().await? {
                    pages.losses.drain(..).try_for_each(on_loss)?;
                    progress(page.iter().map(|batch| batch.size() as u64).sum());
                    log = log.appended(page).await?;
                }
            }
        }
        let partition = self.partition.clone();
        let start = self.start();
        let is_compacted = self.is_compacted;
        blocking(move || {
            if let Some(last) = log.active.take_if(|_| is_compacted) {
                last.close(&log.folders)?;
            }
            let active = log.active.take().map_or_else(|| log.open(log.end), Ok)?;
            let written = WrittenFolder {
                partition,
                start,
                active: active.base,
                end: log.end,
            };
            active.close(&log.folders)?;
            log.folders
                .iter()
                .try_for_each(|folder| disk::sync_dir(folder))?;
            Ok(written)
        })
        .await
    }
}

/// Writes the segments of a log to each of its folders. It blocks.
struct SegmentWriter {
    folders: Vec<PathBuf>,
    limit: u64,
    producers: ProducerState,
    end: i64,
    active: Option<ActiveSegment>,
}

struct ActiveSegment {
    base: i64,
    indexer: SegmentIndexer,
    files: Vec<(PathBuf, BufWriter<File>)>,
}

impl SegmentWriter {
    async fn appended(mut self, batches: Vec<Batch>) -> Result<Self> {
        blocking(move || {
            batches
                .iter()
                .try_for_each(|batch| self.append(batch))
                .map(|()| self)
        })
        .await
    }

    fn append(&mut self, batch: &Batch) -> Result<()> {
        // A log can start inside a batch.
        let first = self.end.min(batch.base_offset());
        let mut active = self.active.take().map_or_else(|| self.open(first), Ok)?;
        let size = active.indexer.size();
        if (size > 0 && size + batch.size() as u64 > self.limit)
            || batch.last_offset() - active.base > i32::MAX.into()
        {
            active.close(&self.folders)?;
            active = self.open(batch.base_offset())?;
        }
        active.indexer.append(batch, &mut self.producers)?;
        for (path, file) in &mut active.files {
            file.write_all(batch.bytes())
                .map_err(|error| disk::write_error(path, error))?;
        }
        (self.end, self.active) = (batch.next_offset(), Some(active));
        Ok(())
    }

    fn open(&self, base: i64) -> Result<ActiveSegment> {
        let mut files = Vec::new();
        for folder in &self.folders {
            if base > 0 {
                disk::write(
                    &segment_file(folder, base, "snapshot"),
                    &self.producers.encode(),
                )?;
            }
            let path = segment_file(folder, base, "log");
            let file = File::create(&path).map_err(|error| disk::write_error(&path, error))?;
            files.push((path, BufWriter::with_capacity(BUFFER, file)));
        }
        let indexer = SegmentIndexer::new(base);
        Ok(ActiveSegment {
            base,
            indexer,
            files,
        })
    }
}

impl ActiveSegment {
    fn close(self, folders: &[PathBuf]) -> Result<()> {
        for (path, mut file) in self.files {
            let synced = file.flush().and_then(|()| file.get_ref().sync_all());
            synced.map_err(|error| disk::write_error(&path, error))?;
        }
        let indexer = &self.indexer;
        let aborts = self.indexer.aborted();
        let mut indexes = vec![
            ("index", indexer.offset_index()),
            ("timeindex", indexer.time_index()),
        ];
        indexes
            .extend((!aborts.is_empty()).then(|| ("txnindex", encode_transaction_index(aborts))));
        let write = |folder: &Path| {
            let mut indexes = indexes.iter();
            indexes.try_for_each(|(suffix, bytes)| {
                disk::write(&segment_file(folder, self.base, suffix), bytes)
            })
        };
        folders.iter().try_for_each(|folder| write(folder))
    }
}
