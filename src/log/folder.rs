//! The files of a Kafka partition folder. All of this blocks.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::splitter::{Split, Splitter};
use crate::format::{Batch, BatchHeader};
use crate::{Error, ErrorKind, Result, limits};

pub(crate) const EPOCH_CHECKPOINT: &str = "leader-epoch-checkpoint";
pub(crate) const PARTITION_METADATA: &str = "partition.metadata";

/// Large enough that system calls do not count, and small enough for a read of one batch.
const PIECE: u64 = 128 << 10;

/// How far after a bad batch to look for signs that it was not the last one written.
const TAIL: u64 = 8 << 20;

/// Listing fails as `NotReady` if the folder changes during this many attempts in a row.
const READINGS: usize = 8;

pub(crate) fn segment_file(dir: &Path, base_offset: i64, suffix: &str) -> PathBuf {
    dir.join(format!("{base_offset:020}.{suffix}"))
}

/// The base offsets of the live segments, in order.
pub(crate) fn segment_bases(dir: &Path) -> Result<Vec<i64>> {
    Ok(Listing::read(dir)?.bases)
}

/// Reads a small file, if it exists.
pub(crate) fn read_optional(path: &Path) -> Result<Option<Vec<u8>>> {
    let failed = |error| Error::io("read", path, error);
    let mut file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(failed)?,
    };
    let size = file.metadata().map_err(failed)?.len();
    limits::check(&path.display().to_string(), size, limits::INDEX_BYTES)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(failed)?;
    Ok(Some(bytes))
}

/// The segments of a folder at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Listing {
    /// The base offsets of the live segments, in order.
    pub(super) bases: Vec<i64>,
    /// The base offsets of the `.swap` files, which compaction is about to put in the place of live
    /// ones.
    swaps: Vec<i64>,
}

impl Listing {
    /// Reading a directory can miss a file that is made or renamed meanwhile, and still see a later
    /// one. So it is listed until two listings agree up to the newest segment of the first.
    pub(super) fn read(dir: &Path) -> Result<Self> {
        let mut listing = Self::read_once(dir)?;
        for _ in 0..READINGS {
            let again = Self::read_once(dir)?;
            let shared = again
                .bases
                .partition_point(|base| Some(base) <= listing.bases.last());
            if again.bases[..shared] == listing.bases && again.swaps == listing.swaps {
                return Ok(listing);
            }
            // Every file older than the first listing's newest existed throughout the second
            // listing.
            listing = again;
            listing.bases.truncate(shared.max(1));
        }
        let message = format!("{} keeps changing while it is listed", dir.display());
        Err(Error::new(ErrorKind::NotReady, message))
    }

    fn read_once(dir: &Path) -> Result<Self> {
        let failed = |error| Error::io("list", dir, error);
        let mut listing = Self::default();
        for entry in fs::read_dir(dir).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name();
            let Some((digits, suffix)) = name.to_str().and_then(|name| name.split_once('.')) else {
                continue;
            };
            let named = digits.len() == 20 && digits.bytes().all(|b| b.is_ascii_digit());
            match (digits.parse().ok().filter(|_| named), suffix) {
                (Some(base), "log") => listing.bases.push(base),
                (Some(base), "log.swap") => listing.swaps.push(base),
                _ => {}
            }
        }
        listing.bases.sort_unstable();
        listing.swaps.sort_unstable();
        Ok(listing)
    }

    /// The offsets that the segment at `index` may have. The active one has no end.
    pub(super) fn offsets(&self, index: usize) -> Range<i64> {
        self.bases[index]..self.bases.get(index + 1).copied().unwrap_or(i64::MAX)
    }

    /// As [`check_gap`](Self::check_gap), for the offsets below the first segment.
    pub(super) fn check_start(&self, dir: &Path) -> Result<()> {
        self.check_gap(dir, 0..self.bases.first().copied().unwrap_or(0))
    }

    /// Checks that offsets which a closed segment lacks at its end were really compacted away, and
    /// are not in a file that is halfway through being swapped in.
    pub(super) fn check_gap(&self, dir: &Path, gap: Range<i64>) -> Result<()> {
        let swap = self
            .swaps
            .iter()
            .find(|base| gap.contains(base) && !self.bases.contains(base));
        swap.map_or(Ok(()), |base| {
            let file = segment_file(dir, *base, "log.swap");
            let message = format!("compaction has not finished swapping in {}", file.display());
            Err(Error::new(ErrorKind::NotReady, message))
        })
    }
}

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
        let failed = |error| Error::io("read", path, error);
        let mut file = File::open(path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        file.seek(SeekFrom::Start(position)).map_err(failed)?;
        Ok(Self {
            path: path.to_owned(),
            file: Some(file),
            size,
            splitter: Splitter::new(position.min(size)..size, offsets),
        })
    }

    /// As [`open_at`](Self::open_at), for a log in memory. `name` stands for its path.
    pub(super) fn in_memory(
        name: &Path,
        bytes: &Bytes,
        position: u64,
        offsets: Range<i64>,
    ) -> Self {
        let size = bytes.len() as u64;
        let mut splitter = Splitter::new(position.min(size)..size, offsets);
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
                Split::NeedsMore => {
                    let mut piece = vec![0; self.splitter.unread().min(PIECE) as usize];
                    let read = self.file().and_then(|file| file.read_exact(&mut piece));
                    read.map_err(|error| Error::io("read", &self.path, error))?;
                    self.splitter.push(piece.into());
                }
            }
        }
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
        let (mut tail, length) = (Vec::new(), (self.size - self.position()).min(TAIL));
        let (position, file) = (self.position(), self.file()?);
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
