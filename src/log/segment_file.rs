//! Reads the batches of a log file, or of a segment in memory. All of this blocks.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::format::{Batch, BatchHeader, Format, Split, Splitter};
use crate::{Error, ErrorKind, Result};

/// Large enough that system calls do not count, and small enough for a read of one batch.
const PIECE: u64 = 128 << 10;

/// How far after a bad batch to look for signs that it was not the last one written.
const TAIL: u64 = 8 << 20;

/// Reads the batches of a log file, as large as it was when it was opened.
pub(crate) struct SegmentFile {
    path: PathBuf,
    /// `None` if the bytes were in memory, and are all in the splitter.
    file: Option<File>,
    size: u64,
    splitter: Splitter,
}

impl SegmentFile {
    pub(crate) fn open(path: &Path, base_offset: i64) -> Result<Self> {
        Self::open_at(path, 0, base_offset..i64::MAX)
    }

    /// Reads from `position`. The batches from there on must lie within `offsets`.
    pub(super) fn open_at(path: &Path, position: u64, offsets: Range<i64>) -> Result<Self> {
        Self::open_as(Format::default(), path, position, offsets)
    }

    /// The same, in any format.
    pub(super) fn open_as(
        format: Format,
        path: &Path,
        position: u64,
        offsets: Range<i64>,
    ) -> Result<Self> {
        let failed = |error| Error::io("read", path, error);
        let mut file = File::open(path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        file.seek(SeekFrom::Start(position)).map_err(failed)?;
        Ok(Self {
            path: path.to_owned(),
            file: Some(file),
            size,
            splitter: Splitter::new(format, position.min(size)..size, offsets),
        })
    }

    /// As [`open_as`](Self::open_as), for a log in memory. `name` stands for its path.
    pub(super) fn in_memory(
        format: Format,
        name: &Path,
        bytes: &Bytes,
        position: u64,
        offsets: Range<i64>,
    ) -> Self {
        let size = bytes.len() as u64;
        let mut splitter = Splitter::new(format, position.min(size)..size, offsets);
        splitter.push(bytes.slice(position.min(size) as usize..));
        Self {
            path: name.to_owned(),
            file: None,
            size,
            splitter,
        }
    }

    fn file(&mut self) -> io::Result<&mut File> {
        self.file
            .as_mut()
            .ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    pub(super) fn into_file(self) -> Option<File> {
        self.file
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// The end of the last good batch.
    pub(crate) fn position(&self) -> u64 {
        self.splitter.position()
    }

    /// The offset after the last good batch.
    pub(super) fn next_offset(&self) -> i64 {
        self.splitter.next_offset()
    }

    pub(crate) fn next_batch(&mut self) -> Result<Option<Batch>> {
        loop {
            let split = self.splitter.next(u64::MAX);
            match split.map_err(|error| error.context(self.path.display()))? {
                Split::Batch(batch) => return Ok(Some(batch)),
                Split::End | Split::TooLarge => return Ok(None),
                Split::NeedsMore => self.read_more()?,
            }
        }
    }

    /// Reads what precedes the first batch.
    pub(super) fn header(&mut self) -> Result<Bytes> {
        loop {
            let header = self.splitter.header();
            match header.map_err(|error| error.context(self.path.display()))? {
                Some(header) => return Ok(header),
                None => self.read_more()?,
            }
        }
    }

    fn read_more(&mut self) -> Result<()> {
        let mut piece = vec![0; self.splitter.unread().min(PIECE) as usize];
        let read = self.file().and_then(|file| file.read_exact(&mut piece));
        read.map_err(|error| Error::io("read", &self.path, error))?;
        self.splitter.push(piece.into());
        Ok(())
    }

    /// As [`next_batch`](Self::next_batch), for the active segment: it may end in a batch that is
    /// half written or in zeros, and that is its end. Damage with more data after it is an error.
    pub(super) fn next_active_batch(&mut self) -> Result<Option<Batch>> {
        match self.next_batch() {
            Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unsupported) => {
                let torn = self
                    .ends_torn()
                    .map_err(|error| Error::io("read", &self.path, error))?;
                if torn { Ok(None) } else { Err(error) }
            }
            other => other,
        }
    }

    /// Whether the next batch is one that was being written when the writer stopped.
    fn ends_torn(&mut self) -> io::Result<bool> {
        let mut tail = Vec::new();
        let length = (self.size - self.position()).min(TAIL);
        let position = self.position();
        let file = self.file()?;
        file.seek(SeekFrom::Start(position))?;
        file.take(length).read_to_end(&mut tail)?;
        // Kafka can preallocate a segment, so trailing zeros are ignored.
        let written = tail
            .iter()
            .rposition(|byte| *byte != 0)
            .map_or(0, |last| last + 1);
        Ok(match BatchHeader::parse(&tail) {
            // A damaged length can also span the rest of the file, but then the next batch's header
            // is inside it.
            Ok(header) => {
                let follows = |bytes: &[u8]| {
                    bytes.starts_with(&(header.last_offset + 1).to_be_bytes())
                        && BatchHeader::parse(bytes).is_ok()
                };
                written as u64 <= header.size
                    && !tail[..written].windows(BatchHeader::SIZE).any(follows)
            }
            Err(_) => written < BatchHeader::SIZE,
        })
    }
}
