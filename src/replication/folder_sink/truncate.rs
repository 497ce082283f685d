//! Truncates a folder to its cursor.
//!
//! First it only reads: it finds the last batch below the cursor, and makes sure that nothing is
//! missing between the two. Then the mark records that finding, and only then is a batch deleted.
//! So an interrupted truncation reaches the same result next time, even if it has already deleted
//! the batches that the finding was based on.

use std::fs;
use std::path::Path;

use super::files;
use super::mark::{Closed, Gap, ReplicaMark, behind};
use super::segment::ReplicaSegment;
use crate::disk::{self, sync_dir};
use crate::format::{ProducerState, SegmentIndexer};
use crate::log::SegmentFile;
use crate::log::kafka::{read_optional, segment_bases, segment_file};
use crate::log::source::check_epoch;
use crate::replication::SavedCursor;
use crate::{Error, ErrorKind, Result};

/// What a folder holds after truncation.
#[derive(Debug, Default)]
pub(super) struct FolderContents {
    /// The first segment's base.
    pub start: Option<i64>,
    /// The last segment, which has a batch and no index files.
    pub active: Option<ReplicaSegment>,
    pub producers: ProducerState,
}

/// The batches of one segment that are wholly below the cursor.
struct Scan {
    base: i64,
    end: i64,
    indexer: SegmentIndexer,
    producers: ProducerState,
    stop: Stop,
}

#[derive(PartialEq, Eq)]
enum Stop {
    Cursor,
    End,
    Damage,
}

pub(super) fn truncate(
    dir: &Path,
    cursor: &SavedCursor,
    mark: &mut ReplicaMark,
) -> Result<FolderContents> {
    let bases = segment_bases(dir)?;
    let offset = cursor.position.offset;
    if Closed::measure(dir, &bases, mark.closed.below)?.bytes != mark.closed.bytes {
        return Err(behind(dir, cursor, None));
    }
    let (last, continues) = find_last(dir, &bases, cursor)?;
    let end = last.as_ref().map(|last| last.end);
    let gap_recorded = mark.gap.from == end && mark.gap.to >= offset;
    if end != Some(offset) && !continues && !gap_recorded {
        return Err(behind(dir, cursor, end));
    }

    let active = last.as_ref().map(|last| last.base);
    let below = active.unwrap_or(0);
    // First, so that from here on any index there is a broker's.
    remove(dir, &["index", "timeindex", "txnindex"], |base| {
        base >= below
    })?;
    mark.unindexed_from = Some(below);
    mark.closed = Closed::measure(dir, &bases, below)?;
    mark.gap = Gap {
        from: end,
        to: offset,
    };
    mark.write(dir)?;

    remove(dir, &["log", "snapshot"], |base| Some(base) > active)?;
    let contents = match last {
        Some(last) => FolderContents {
            start: bases.first().copied(),
            active: Some(ReplicaSegment::open(
                dir,
                last.base,
                last.end,
                last.indexer,
            )?),
            producers: last.producers,
        },
        None => FolderContents::default(),
    };

    // Only now, or an interruption would leave the sink's own batches outside its bounds.
    mark.ended = mark.ended.min(Some(end.unwrap_or(0)));
    mark.write(dir)?;
    Ok(contents)
}

/// The last segment with a batch below the cursor, and whether the log goes on unbroken past the
/// cursor, which shows that any offsets between that batch and the cursor are empty.
fn find_last(dir: &Path, bases: &[i64], cursor: &SavedCursor) -> Result<(Option<Scan>, bool)> {
    let below = bases.partition_point(|&base| base < cursor.position.offset);
    let mut continues = below < bases.len();
    for index in (0..below).rev() {
        let producers = producers_at(dir, &bases[..=index], cursor)?;
        let scan = scan(dir, bases[index], producers, cursor)?;
        continues = scan.stop == Stop::Cursor || (continues && scan.stop == Stop::End);
        if scan.indexer.size() > 0 {
            return Ok((Some(scan), continues));
        }
    }
    Ok((None, continues))
}

/// The producers at the start of the last of `bases`. Lost or damaged snapshots are made again.
fn producers_at(dir: &Path, bases: &[i64], cursor: &SavedCursor) -> Result<ProducerState> {
    let mut first = 0;
    let mut producers = ProducerState::default();
    for (index, &base) in bases.iter().enumerate().skip(1).rev() {
        let snapshot = read_optional(&segment_file(dir, base, "snapshot"))?;
        if let Some(found) = snapshot.and_then(|bytes| ProducerState::parse(&bytes).ok()) {
            (first, producers) = (index, found);
            break;
        }
    }
    for pair in bases[first..].windows(2) {
        let scan = scan(dir, pair[0], producers, cursor)?;
        if scan.stop != Stop::End {
            return Err(behind(dir, cursor, Some(scan.end)));
        }
        producers = scan.producers;
        disk::write(&segment_file(dir, pair[1], "snapshot"), &producers.encode())?;
    }
    Ok(producers)
}

fn scan(dir: &Path, base: i64, mut producers: ProducerState, cursor: &SavedCursor) -> Result<Scan> {
    let path = segment_file(dir, base, "log");
    let mut file = SegmentFile::open(&path, base)?;
    let mut indexer = SegmentIndexer::new(base);
    let mut end = base;
    let stop = loop {
        let batch = match file.next_batch() {
            Ok(Some(batch)) if batch.next_offset() <= cursor.position.offset => batch,
            Ok(Some(_)) => break Stop::Cursor,
            Ok(None) => break Stop::End,
            Err(error) if error.kind() == ErrorKind::Io => return Err(error),
            // What a power cut leaves after the last sync can look like anything.
            Err(_) => break Stop::Damage,
        };
        check_epoch(&batch, &cursor.history).map_err(|error| {
            let path = path.display();
            error.context(format_args!(
                "{path} is not on the cursor's branch of the log"
            ))
        })?;
        let indexed = indexer.append(&batch, &mut producers);
        indexed.map_err(|error| error.context(path.display()))?;
        end = batch.next_offset();
    };
    Ok(Scan {
        base,
        end,
        indexer,
        producers,
        stop,
    })
}

/// Removes the files with these suffixes, of each segment whose base `is_stale`.
fn remove(dir: &Path, suffixes: &[&str], is_stale: impl Fn(i64) -> bool) -> Result<()> {
    let mut names = files::list(dir)?;
    // From the end, so that what an interruption leaves is still a log with no hole.
    names.sort_unstable();
    for name in names.iter().rev() {
        let Some((digits, suffix)) = name.split_once('.') else {
            continue;
        };
        let (Ok(base), path) = (digits.parse::<i64>(), dir.join(name)) else {
            continue;
        };
        let stale = suffixes.contains(&suffix) && is_stale(base);
        if stale && path == segment_file(dir, base, suffix) {
            fs::remove_file(&path).map_err(|error| Error::io("delete", &path, error))?;
        }
    }
    sync_dir(dir)
}
