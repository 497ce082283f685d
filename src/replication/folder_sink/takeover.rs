//! Tells what a broker has appended to a folder from what a crash left there. All of this blocks.
//!
//! A broker that takes the folder over leaves the mark and the cursor as they were, so its batches
//! lie exactly where truncation would remove them. But the mark bounds the sink's own batches: by
//! end offset after a run that finished, and always by epoch. Neither decreases along a log, so
//! checking the last batch is enough.

use std::path::Path;

use super::mark::Mark;
use crate::format::Batch;
use crate::log::folder::{SegmentFile, segment_bases, segment_file};
use crate::{Error, ErrorKind, Result};

/// Refuses a folder with a whole batch that the sink cannot have written. It only reads.
pub(super) fn check(dir: &Path, mark: &Mark) -> Result<()> {
    let Some(last) = last_batch(dir)? else {
        return Ok(());
    };
    let (end, epoch) = (last.next_offset(), last.epoch());
    let evidence = match (mark.ended, mark.epoch) {
        (Some(ended), _) if end > ended => {
            format!("the last run ended at offset {ended}, and its batches now end at {end}")
        }
        (_, Some(highest)) if epoch > highest => {
            format!("its batches end at offset {end} in epoch {epoch}, which no run has written")
        }
        _ => return Ok(()),
    };
    let message = format!(
        "something else has written to {}, such as a broker that took it over: {evidence}; \
         replicating would destroy those records, so use an empty folder and a new cursor",
        dir.display()
    );
    Err(Error::new(ErrorKind::Conflict, message))
}

/// The last batch before any damage, in the last segment that has one.
fn last_batch(dir: &Path) -> Result<Option<Batch>> {
    for base in segment_bases(dir)?.into_iter().rev() {
        let mut file = SegmentFile::open(&segment_file(dir, base, "log"), base)?;
        let mut last = None;
        while let Some(batch) = next_whole(&mut file)? {
            last = Some(batch);
        }
        if last.is_some() {
            return Ok(last);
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
