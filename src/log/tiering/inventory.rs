//! The contents of a partition folder, as input to a plan. All of this blocks.
//!
//! Nothing in a folder changes atomically with anything else. So the inventory is based on one
//! [`FolderState`], and is valid only if the files are unchanged afterwards.

use std::collections::HashMap;
use std::ops::Range;

use super::outline::{Outline, Stamp};
use crate::format::EpochHistory;
use crate::log::PartitionFolder;
use crate::log::folder::{Listing, segment_file};
use crate::log::log_directory::{HIGH_WATERMARKS, Row};
use crate::{Error, ErrorKind, Result};

/// A folder's listing and checkpoints.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct FolderState {
    pub(super) listing: Listing,
    checkpoint: Option<EpochHistory>,
    pub(super) high_watermark: Row,
    start: i64,
    /// How many files are closed and wholly below the high watermark.
    pub(super) closed: usize,
}

impl FolderState {
    pub(super) fn take(folder: &PartitionFolder) -> Result<Self> {
        // Read before the listing, so that every offset below it is in a listed file.
        let high_watermark = folder.high_watermark()?;
        let listing = Listing::read(folder.path())?;
        let limit = high_watermark.offset().unwrap_or(i64::MAX);
        Ok(Self {
            closed: listing
                .bases
                .partition_point(|base| *base <= limit)
                .saturating_sub(1),
            checkpoint: folder.checkpoint()?,
            start: folder.checkpointed_start()?,
            listing,
            high_watermark,
        })
    }

    /// Fails while nothing is known to be committed.
    pub(super) fn check_high_watermark(&self, folder: &PartitionFolder) -> Result<()> {
        if self.high_watermark != Row::Pending {
            return Ok(());
        }
        let message = format!(
            "the broker's {HIGH_WATERMARKS} has no high watermark for {}; try again in a few \
             seconds or, if no broker serves the folder, move it out of the log directory",
            folder.path().display()
        );
        Err(Error::new(ErrorKind::NotReady, message))
    }

    /// Whether both have the same closed segments to tier.
    pub(super) fn has_same_segments(&self, other: &Self) -> bool {
        let key = |state: &Self| (state.closed, state.start);
        key(self) == key(other)
            && (&self.listing, &self.checkpoint) == (&other.listing, &other.checkpoint)
    }

    /// The stamps of the closed files. A file that is gone has none.
    pub(super) fn stamps(&self, folder: &PartitionFolder) -> Vec<Option<Stamp>> {
        let closed = self.listing.bases[..self.closed].iter();
        closed
            .map(|base| Stamp::of(&segment_file(folder.path(), *base, "log")).ok())
            .collect()
    }
}

/// The outlines of a folder's closed files, by base offset.
pub(super) type Outlines = HashMap<i64, (Stamp, Outline)>;

#[derive(Debug, Default)]
pub(super) struct Inventory {
    /// The files to tier, in order.
    pub(super) files: Vec<Outline>,
    /// The file after them, if it is only to be compared with the bucket.
    pub(super) withheld: Option<Outline>,
    /// Files that reach past the high watermark, as far as they precede the latest epoch.
    before_election: Vec<Outline>,
    /// The offsets that could not be read, and why.
    unread: Vec<(Range<i64>, Error)>,
    /// The first file's base.
    pub(super) start: i64,
    pub(super) deleted_below: i64,
    pub(super) history: EpochHistory,
    /// Why `files` end early. Those before the damage are still tiered.
    pub(super) damage: Option<Error>,
    pub(super) active_left_out: bool,
    pub(super) uncommitted_from: Option<i64>,
    pub(super) warnings: Vec<String>,
}

/// Which parts of a folder to include.
pub(super) struct Scope<F> {
    pub(super) include_active: bool,
    /// Whether a checkpointed log start counts as a request to delete, if the caller has said.
    pub(super) follow_deletes: Option<bool>,
    /// Where the bucket's log starts.
    pub(super) tiered_start: i64,
    /// Where the bucket's log ends.
    pub(super) tiered_end: i64,
    /// Whether the bucket has all of these offsets.
    pub(super) is_tiered: F,
}

impl Inventory {
    /// Reads the files that `known` lacks, and updates `known` to match the folder.
    pub(super) fn take(
        folder: &PartitionFolder,
        state: &FolderState,
        scope: &Scope<impl Fn(&Range<i64>) -> bool>,
        known: &mut Outlines,
    ) -> Result<Self> {
        let (dir, listing) = (folder.path(), &state.listing);
        listing.check_start(dir)?;
        let mut inventory = Self {
            start: listing.bases.first().copied().unwrap_or(0),
            ..Self::default()
        };
        inventory.take_start(folder, state, scope)?;
        known.retain(|base, _| listing.bases.binary_search(base).is_ok());
        for index in 0..state.closed {
            match outline_closed(folder, listing, index, known) {
                Ok(outline) => inventory.files.push(outline),
                Err(error) if error.is_bad_data() && (scope.is_tiered)(&listing.offsets(index)) => {
                    let warning =
                        format!("{error}; the bucket has those offsets, and keeps its own");
                    inventory.warnings.push(warning);
                    inventory.unread.push((listing.offsets(index), error));
                }
                Err(error) => {
                    inventory.damage = Some(error);
                    break;
                }
            }
        }
        if inventory.damage.is_none() {
            inventory.damage = inventory.take_open(folder, state, scope).err();
        }
        inventory.settle_history(folder, state)?;
        let end = inventory.files.last().map_or(0, |file| file.offsets.end);
        let damage = inventory.damage.clone();
        if let Some(error) = damage.or_else(|| inventory.take_before_election(folder, state).err())
        {
            inventory.unread.push((end..i64::MAX, error));
        }
        folder.check_same_topic()?;
        Ok(inventory)
    }

    fn take_start<F>(
        &mut self,
        folder: &PartitionFolder,
        state: &FolderState,
        scope: &Scope<F>,
    ) -> Result<()> {
        let start = state.start;
        if let Some(&active) = state.listing.bases.last().filter(|base| **base < start) {
            let path = segment_file(folder.path(), active, "log");
            let end = Outline::of_open(&path, active, i64::MAX)?.end;
            if end < start {
                self.warnings.push(format!(
                    "the checkpointed log start {start} lies beyond the folder's end at {end}, and \
                     is ignored"
                ));
                return Ok(());
            }
        }
        let follows = match scope.follow_deletes {
            Some(follows) => follows,
            None if start <= scope.tiered_start => return Ok(()),
            None => folder.was_deleted_on_request(&state.listing, start)?,
        };
        if follows {
            self.deleted_below = start;
        } else if scope.follow_deletes.is_none() {
            self.warnings.push(format!(
                "the broker's log starts at offset {start}, which on a follower may be the work of the \
                 leader's retention, so the bucket keeps what lies below; if those records were deleted \
                 on request, say that deletes are to be followed"
            ));
        }
        Ok(())
    }

    /// Deals with the first file that is active, or reaches past the high watermark.
    fn take_open<F>(
        &mut self,
        folder: &PartitionFolder,
        state: &FolderState,
        scope: &Scope<F>,
    ) -> Result<()> {
        let (dir, bases) = (folder.path(), &state.listing.bases);
        let (Some(&base), Some(&active)) = (bases.get(state.closed), bases.last()) else {
            return Ok(());
        };
        let limit = state.high_watermark.offset().unwrap_or(i64::MAX);
        let size = |base| std::fs::metadata(segment_file(dir, base, "log")).map_or(0, |m| m.len());
        self.active_left_out = !scope.include_active && size(active) > 0;
        let mut uncommitted = base < active;
        if scope.include_active || base < scope.tiered_end {
            let outline = Outline::of_open(&segment_file(dir, base, "log"), base, limit)?;
            if scope.include_active && outline.torn > 0 {
                let (name, torn, whole) = (outline.name(), outline.torn, outline.size);
                self.warnings.push(format!(
                    "{name}: the {torn} bytes from position {whole} are not a whole batch, and are left out"
                ));
            }
            uncommitted |= scope.include_active
                && limit < i64::MAX
                && outline.size + outline.torn < size(base);
            match scope.include_active {
                _ if outline.offsets.is_empty() => {}
                true => self.files.push(outline),
                false => self.withheld = Some(outline),
            }
        }
        let from = self
            .files
            .last()
            .map_or(base, |file| file.offsets.end.max(base));
        self.uncommitted_from = uncommitted.then_some(from);
        Ok(())
    }

    /// A broker checkpoints a new epoch at once, and its high watermark seconds later. The batches
    /// between the two are not tiered yet, but they tell where the log has forked.
    fn take_before_election(
        &mut self,
        folder: &PartitionFolder,
        state: &FolderState,
    ) -> Result<()> {
        let election = self.history.entries().last().map_or(0, |entry| entry.1);
        if state
            .high_watermark
            .offset()
            .is_some_and(|at| at < election)
        {
            let open = &state.listing.bases[state.closed..];
            for &base in open.iter().take_while(|base| **base < election) {
                let path = segment_file(folder.path(), base, "log");
                self.before_election
                    .push(Outline::of_open(&path, base, election)?);
            }
        }
        Ok(())
    }

    /// Whether it has a batch among `offsets`, which lie below its latest epoch. It fails if only a
    /// damaged file could tell.
    pub(super) fn has_batches(&self, offsets: Range<i64>) -> Result<bool> {
        let overlaps = |other: &Range<i64>| other.start < offsets.end && offsets.start < other.end;
        let files = self.outlines().chain(&self.before_election);
        let found = files
            .flat_map(|file| &file.runs)
            .any(|(_, run)| overlaps(run));
        match self
            .unread
            .iter()
            .find(|(unread, _)| !found && overlaps(unread))
        {
            Some((_, error)) => Err(error.clone()),
            None => Ok(found),
        }
    }

    /// Every file that was read, up to the high watermark.
    pub(super) fn outlines(&self) -> impl Iterator<Item = &Outline> {
        self.files.iter().chain(&self.withheld)
    }

    /// Uses the checkpoint's history if the batches agree with it, and otherwise rebuilds it from
    /// them.
    fn settle_history(&mut self, folder: &PartitionFolder, state: &FolderState) -> Result<()> {
        let extend = |checkpoint: &EpochHistory| folder.extend_history(&state.listing, checkpoint);
        let extended = state.checkpoint.as_ref().map(extend).transpose()?;
        let problem = match extended {
            Some(history) if self.outlines().all(|file| file.agrees_with(&history)) => {
                let begins = state.checkpoint.as_ref().and_then(EpochHistory::start);
                if let Some(begins) = begins.filter(|at| *at > self.start.max(state.start))
                    && !self.files.is_empty()
                {
                    self.warnings.push(format!(
                        "the leader epoch checkpoint begins at offset {begins}, later than the log; \
                         the earlier epochs were taken from the batches"
                    ));
                }
                self.history = history;
                return Ok(());
            }
            Some(_) => "disagrees with the batches",
            None if self.outlines().next().is_none() => return Ok(()),
            None => "is missing or damaged",
        };
        self.history = folder.scan_history(&state.listing, i64::MAX)?;
        if self.history.is_empty() {
            // Only files that compaction has emptied.
            self.history = EpochHistory::new([(0, self.start)])?;
        }
        let warning = format!("the leader epoch checkpoint {problem}; its history was rebuilt");
        self.warnings.push(warning);
        Ok(())
    }
}

fn outline_closed(
    folder: &PartitionFolder,
    listing: &Listing,
    index: usize,
    known: &mut Outlines,
) -> Result<Outline> {
    let (dir, offsets) = (folder.path(), listing.offsets(index));
    let path = segment_file(dir, offsets.start, "log");
    let stamp = Stamp::of(&path)?;
    let outline = match known.get(&offsets.start) {
        Some((seen, outline)) if (*seen, &outline.offsets) == (stamp, &offsets) => outline.clone(),
        _ => Outline::of_closed(&path, offsets.clone())?,
    };
    listing.check_gap(dir, outline.end..offsets.end)?;
    // Kafka deletes a segment's indexes with it, and the cleaner does too.
    let left = segment_file(dir, outline.end, "index");
    if outline.size > 0 && outline.end < offsets.end && left.exists() {
        let (lost, last) = (left.with_extension("log"), offsets.end - 1);
        let message = format!(
            "{} is missing, though its index is there, and with it offsets {} to {last}; restore it, \
             or remove the index if those records were compacted away",
            lost.display(),
            outline.end
        );
        return Err(Error::new(ErrorKind::Missing, message).with_offsets(outline.end..offsets.end));
    }
    known.insert(offsets.start, (stamp, outline.clone()));
    Ok(outline)
}
