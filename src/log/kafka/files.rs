//! The files of a Kafka partition folder. All of this blocks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{Error, ErrorKind, Result, limits};

pub(crate) const EPOCH_CHECKPOINT: &str = "leader-epoch-checkpoint";
pub(crate) const PARTITION_METADATA: &str = "partition.metadata";

/// Listing fails as `NotReady` if the folder changes during this many attempts in a row.
const READINGS: usize = 8;

pub(crate) fn segment_file(dir: &Path, base_offset: i64, suffix: &str) -> PathBuf {
    dir.join(format!("{base_offset:020}.{suffix}"))
}

/// The base offsets of the live segments, in order.
pub(crate) fn segment_bases(dir: &Path) -> Result<Vec<i64>> {
    Ok(FileListing::read(dir)?.bases)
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
pub(super) struct FileListing {
    /// The base offsets of the live segments, in order.
    pub(super) bases: Vec<i64>,
    /// The base offsets of the `.swap` files, which compaction is about to put in the place of live
    /// ones.
    swaps: Vec<i64>,
}

impl FileListing {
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

    /// The place of the segment that would have `offset`.
    pub(super) fn index_of(&self, offset: i64) -> usize {
        self.bases.partition_point(|base| *base <= offset).max(1) - 1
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
