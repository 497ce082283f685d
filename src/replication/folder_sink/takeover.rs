//! Tells what a broker has appended to a folder from what a crash left there. All of this blocks.
//!
//! A broker that takes the folder over leaves the mark and the cursor as they were, so its batches
//! lie exactly where truncation would remove them. But the mark bounds the sink's own batches: by
//! end offset after a run that finished, and always by epoch. Neither decreases along a log, so
//! checking the last batch is enough.
//!
//! After a kill, a broker of the same epoch stays within those bounds. It shows by the offset index,
//! which Kafka builds before it appends to a segment, and the sink only when it closes one.

use std::path::Path;

use super::mark::{Closed, ReplicaMark};
use crate::format::Batch;
use crate::log::SegmentFile;
use crate::log::kafka::{segment_bases, segment_file};
use crate::replication::SavedCursor;
use crate::{Error, ErrorKind, Result};

/// Refuses a folder with a whole batch that the sink cannot have written. It only reads.
pub(super) fn check(dir: &Path, mark: &ReplicaMark, cursor: Option<&SavedCursor>) -> Result<()> {
    let bases = segment_bases(dir)?;
    let Some((base, last)) = last_batch(dir, &bases)? else {
        return Ok(());
    };
    let end = last.next_offset();
    let epoch = last.epoch();
    // A killed run of version 0.1 does not say which indexes are its own, so any above the cursor is in doubt.
    let is_in_doubt = mark.ended.is_none() && cursor.is_some_and(|at| end > at.position.offset);
    let is_unindexed = mark.unindexed_from.map_or(is_in_doubt, |from| base >= from);
    let indexed_by_other = is_unindexed && segment_file(dir, base, "index").exists();
    let Closed { below, bytes } = mark.closed;
    let evidence = match (mark.ended, mark.epoch) {
        (Some(ended), _) if end > ended => {
            format!("the last run ended at offset {ended}, and its batches now end at {end}")
        }
        (_, Some(highest)) if epoch > highest => {
            format!("its batches end at offset {end} in epoch {epoch}, which no run has written")
        }
        (ended, _) if indexed_by_other && ended != Some(end) => {
            format!("the segment at offset {base} has an index that no run has written")
        }
        _ if base < below && Closed::measure(dir, &bases, below)?.bytes > bytes => {
            format!("the segment at offset {base} has grown since a run closed it")
        }
        _ => return Ok(()),
    };
    let message = format!(
        "something else has written to {}, such as a broker that took it over: {evidence}; \
         replicating could destroy those records, so use an empty folder and a new cursor",
        dir.display()
    );
    Err(Error::new(ErrorKind::Conflict, message))
}

/// The base of the last segment that has a batch, and its last batch before any damage.
fn last_batch(dir: &Path, bases: &[i64]) -> Result<Option<(i64, Batch)>> {
    for &base in bases.iter().rev() {
        let mut file = SegmentFile::open(&segment_file(dir, base, "log"), base)?;
        let mut last = None;
        while let Some(batch) = next_whole(&mut file)? {
            last = Some(batch);
        }
        if let Some(last) = last {
            return Ok(Some((base, last)));
        }
    }
    Ok(None)
}

fn next_whole(file: &mut SegmentFile) -> Result<Option<Batch>> {
    match file.next_batch() {
        Err(error) if error.kind() != ErrorKind::Io => Ok(None),
        outcome => outcome,
    }
}
