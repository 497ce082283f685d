//! A segment that a broker has finished writing.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

use bytes::Bytes;

use crate::format::EpochHistory;
use crate::log::opaque;
use crate::storage::{
    CheckedFile, IndexType, LogSegmentData, MetadataBuilder, PartChecksums,
    RemoteLogSegmentMetadata, TopicIdPartition,
};
use crate::{Error, Result};

/// Bytes of a file that are read at a time.
const PIECE: usize = 256 << 10;

/// A segment that will not change, and whose records are all committed.
///
/// By default it holds Kafka's record batches, which are checked, and from which its indexes are built.
#[derive(Debug, Clone)]
#[must_use]
pub struct ClosedSegment {
    path: PathBuf,
    memory: Option<Bytes>,
    offsets: Range<i64>,
    compacted: bool,
    /// Its greatest timestamp and its index, if it is in a format of the broker's own.
    opaque: Option<(i64, Bytes)>,
}

impl ClosedSegment {
    /// The file at `path`, which covers `offsets`.
    pub fn file(path: impl Into<PathBuf>, offsets: RangeInclusive<i64>) -> Self {
        Self {
            path: path.into(),
            memory: None,
            offsets: *offsets.start()..offsets.end().saturating_add(1),
            compacted: false,
            opaque: None,
        }
    }

    /// A segment in memory, which covers `offsets`. It is held until it is tiered.
    pub fn bytes(bytes: impl Into<Bytes>, offsets: RangeInclusive<i64>) -> Self {
        Self {
            memory: Some(bytes.into()),
            ..Self::file("", offsets)
        }
    }

    /// Says that it is compacted, so that its batches may end before its offsets do.
    pub fn compacted(mut self) -> Self {
        self.compacted = true;
        self
    }

    /// Says that it is in a format of your own, to be read with
    /// [`RemoteLog::fetch`](crate::log::RemoteLog::fetch).
    ///
    /// `max_timestamp` is that of its newest record, in milliseconds since the Unix epoch, or -1. `index`
    /// is whatever you need to find an offset in it. Replicas that close a segment at the same offsets
    /// must have the same bytes.
    pub fn opaque(mut self, max_timestamp: i64, index: impl Into<Bytes>) -> Self {
        self.opaque = Some((max_timestamp, index.into()));
        self
    }

    pub(crate) fn offsets(&self) -> Range<i64> {
        self.offsets.clone()
    }

    /// Its path, or a description if it is in memory, for messages.
    pub(super) fn name(&self) -> PathBuf {
        match self.memory {
            Some(_) => format!("the segment at offset {}", self.offsets.start).into(),
            None => self.path.clone(),
        }
    }

    pub(super) fn memory(&self) -> Option<&Bytes> {
        self.memory.as_ref()
    }

    pub(super) fn is_compacted(&self) -> bool {
        self.compacted
    }

    pub(super) fn is_opaque(&self) -> bool {
        self.opaque.is_some()
    }

    /// Reads a whole opaque segment to compute its id, and keeps its file open for the upload. It
    /// blocks.
    pub(super) fn read_opaque(
        &self,
        partition: TopicIdPartition,
        history: &EpochHistory,
    ) -> Result<(MetadataBuilder, LogSegmentData)> {
        let mut digest = opaque::digest();
        let (size, data) = match &self.memory {
            Some(bytes) => {
                digest.update(bytes);
                (
                    bytes.len() as u64,
                    LogSegmentData::from_bytes(bytes.clone()),
                )
            }
            None => {
                let read = self.read_file(|piece| digest.update(piece));
                let (size, file) = read.map_err(|error| Error::io("read", &self.path, error))?;
                (
                    size,
                    LogSegmentData::new(&self.path).checked(Some(file), None),
                )
            }
        };
        let (max_timestamp, index) = self.opaque.clone().unwrap_or_default();
        let (offsets, epochs) = (&self.offsets, history.slice(self.offsets()));
        let id = opaque::id(offsets, size, &epochs, &digest);
        let segment = RemoteLogSegmentMetadata::builder(
            partition,
            id,
            offsets.start..=offsets.end - 1,
            size,
            epochs,
        );
        let data = data.with_index(IndexType::Offset, index).with_index(
            IndexType::LeaderEpoch,
            history.slice(0..offsets.end).encode(),
        );
        let segment = segment
            .max_timestamp(max_timestamp)
            .transaction_index_empty(true);
        Ok((segment.opaque(true), data))
    }

    fn read_file(&self, mut each: impl FnMut(&[u8])) -> std::io::Result<(u64, CheckedFile)> {
        let mut file = BufReader::with_capacity(PIECE, File::open(&self.path)?);
        let (mut size, mut checksums) = (0, PartChecksums::default());
        loop {
            let piece = file.fill_buf()?;
            let length = piece.len();
            if length == 0 {
                return Ok((size, CheckedFile::new(file.into_inner(), checksums)));
            }
            each(piece);
            checksums.update(piece);
            file.consume(length);
            size += length as u64;
        }
    }
}
