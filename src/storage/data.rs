//! The parts of a segment that are uploaded.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::io::AsyncReadExt;

use super::{CheckedFile, Gate, StoredForm};
use crate::{Error, Result, limits};

/// The indexes that Kafka keeps beside a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum IndexType {
    /// Offsets to byte positions.
    Offset,
    /// Timestamps to offsets.
    Timestamp,
    /// The state of each producer at the segment's end.
    ProducerSnapshot,
    /// The epoch history from the log start to the segment's end.
    LeaderEpoch,
    /// Aborted transactions. The only index that a Kafka segment may lack.
    Transaction,
}

impl IndexType {
    /// Every type, in the order in which they are stored.
    pub const ALL: &[Self] = &[
        Self::Offset,
        Self::Timestamp,
        Self::ProducerSnapshot,
        Self::LeaderEpoch,
        Self::Transaction,
    ];
}

impl fmt::Display for IndexType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Offset => "offset index",
            Self::Timestamp => "timestamp index",
            Self::ProducerSnapshot => "producer snapshot",
            Self::LeaderEpoch => "leader epoch index",
            Self::Transaction => "transaction index",
        })
    }
}

/// A log file and its indexes, to be copied to the store.
///
/// An index that is not given is stored empty, except the transaction index, which is left out.
/// That reads as "no aborts": to have a Kafka segment's indexes built from its batches, use
/// [`Tiering`](crate::log::Tiering).
#[derive(Debug, Clone)]
#[must_use]
pub struct LogSegmentData {
    log: PathBuf,
    memory: Option<Bytes>,
    indexes: BTreeMap<IndexType, Source>,
    /// The same file, open and with its checksums.
    pub(super) file: Option<CheckedFile>,
    pub(crate) gate: Option<Gate>,
    /// Whether no other attempt has this segment's id, so that its keys are its own to clean up.
    pub(super) has_new_id: bool,
    /// Set by a [`Bucket`](super::Bucket) that has stored it.
    pub(crate) stored_form: Arc<OnceLock<StoredForm>>,
}

#[derive(Debug, Clone)]
enum Source {
    File(PathBuf),
    Memory(Bytes),
}

impl LogSegmentData {
    /// The segment is the start of the file `log`, as many bytes as its metadata says.
    pub fn new(log: impl Into<PathBuf>) -> Self {
        Self {
            log: log.into(),
            memory: None,
            indexes: BTreeMap::new(),
            file: None,
            gate: None,
            has_new_id: false,
            stored_form: Arc::default(),
        }
    }

    /// The segment is the start of `log`, which is in memory.
    pub fn from_bytes(log: impl Into<Bytes>) -> Self {
        Self {
            memory: Some(log.into()),
            ..Self::new("")
        }
    }

    /// For an upload under a new id. A [`Bucket`](super::Bucket) verifies it against the checksums of
    /// `file`, and writes the manifest only after `gate` completes.
    pub(crate) fn checked(mut self, file: Option<CheckedFile>, gate: Gate) -> Self {
        self.file = file;
        self.gate = Some(gate);
        self.has_new_id = true;
        self
    }

    /// Adds an index from memory.
    pub fn with_index(mut self, index: IndexType, bytes: impl Into<Bytes>) -> Self {
        self.indexes.insert(index, Source::Memory(bytes.into()));
        self
    }

    /// Adds an index from a file.
    pub fn with_index_file(mut self, index: IndexType, path: impl Into<PathBuf>) -> Self {
        self.indexes.insert(index, Source::File(path.into()));
        self
    }

    /// The log file. The path is empty if the log is [in memory](Self::log_bytes).
    pub fn log(&self) -> &Path {
        &self.log
    }

    /// The log, if it is in memory.
    pub fn log_bytes(&self) -> Option<&Bytes> {
        self.memory.as_ref()
    }

    /// Reads an index, if it was given.
    pub async fn read_index(&self, index: IndexType) -> Result<Option<Bytes>> {
        let path = match self.indexes.get(&index) {
            None => return Ok(None),
            Some(Source::Memory(bytes)) => return Ok(Some(bytes.clone())),
            Some(Source::File(path)) => path,
        };
        let failed = |error| Error::io("read", path, error);
        let mut file = tokio::fs::File::open(path).await.map_err(failed)?;
        let size = file.metadata().await.map_err(failed)?.len();
        limits::check(&path.display().to_string(), size, limits::INDEX_BYTES)?;
        let mut bytes = Vec::with_capacity(size as usize);
        file.read_to_end(&mut bytes).await.map_err(failed)?;
        Ok(Some(bytes.into()))
    }
}
