//! The segment that is being written. Its indexes stay in memory until it is closed.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::disk::{self, sync_dir, write_error};
use crate::format::{Batch, ProducerState, SegmentIndexer, encode_transaction_index};
use crate::log::kafka::segment_file;

/// Small batches share a system call, and large ones pass straight through.
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct ReplicaSegment {
    base: i64,
    /// The offset after the last batch.
    end: i64,
    path: PathBuf,
    file: BufWriter<File>,
    indexer: SegmentIndexer,
}

impl ReplicaSegment {
    /// Opens or creates the log file, and cuts it to the batches that `indexer` has seen, which end
    /// at `end`.
    pub(super) fn open(dir: &Path, base: i64, end: i64, indexer: SegmentIndexer) -> Result<Self> {
        let path = segment_file(dir, base, "log");
        let failed = |error| write_error(&path, error);
        // Windows cannot truncate a file through a handle that appends.
        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        let mut file = options.open(&path).map_err(failed)?;
        file.set_len(indexer.size()).map_err(failed)?;
        file.seek(SeekFrom::End(0)).map_err(failed)?;
        file.sync_all().map_err(failed)?;
        sync_dir(dir)?;
        Ok(Self {
            base,
            end,
            path,
            file: BufWriter::with_capacity(BUFFER_BYTES, file),
            indexer,
        })
    }

    pub(super) fn end(&self) -> i64 {
        self.end
    }

    pub(super) fn size(&self) -> u64 {
        self.indexer.size()
    }

    pub(super) fn max_timestamp(&self) -> i64 {
        self.indexer.max_timestamp()
    }

    /// Whether `batch` keeps the segment within `limit` bytes and its indexes' 32-bit offsets.
    pub(super) fn has_room_for(&self, batch: &Batch, limit: u64) -> bool {
        self.size() + batch.size() as u64 <= limit
            && batch.last_offset() - self.base <= i64::from(i32::MAX)
    }

    pub(super) fn append(&mut self, batch: &Batch, producers: &mut ProducerState) -> Result<()> {
        let indexed = self.indexer.append(batch, producers);
        indexed.map_err(|error| error.context(self.path.display()))?;
        let written = self.file.write_all(batch.bytes());
        written.map_err(|error| write_error(&self.path, error))?;
        self.end = batch.next_offset();
        Ok(())
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        let flushed = self.file.flush();
        let synced = flushed.and_then(|()| self.file.get_ref().sync_data());
        synced.map_err(|error| write_error(&self.path, error))
    }

    /// Writes the indexes of a synced log, and the snapshot that a segment at `next` starts from.
    pub(super) fn close(&self, dir: &Path, next: i64, producers: &ProducerState) -> Result<()> {
        let file = |suffix| segment_file(dir, self.base, suffix);
        // First, because a broker rebuilds all three if it finds the offset index missing.
        if !self.indexer.aborted().is_empty() {
            let aborted = encode_transaction_index(self.indexer.aborted());
            disk::write(&file("txnindex"), &aborted)?;
        }
        disk::write(&file("timeindex"), &self.indexer.time_index())?;
        disk::write(&file("index"), &self.indexer.offset_index())?;
        disk::write(&segment_file(dir, next, "snapshot"), &producers.encode())?;
        sync_dir(dir)
    }
}
