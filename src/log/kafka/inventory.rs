//! A partition folder as the [`Inventory`] of an upload.
//!
//! Nothing in a folder changes atomically with anything else. So the inventory is based on one
//! [`FolderState`], and is valid only if the files are unchanged afterwards.

use std::collections::BTreeSet;
use std::ops::Range;

use super::PartitionFolder;
use super::directory::{CheckpointRow, HIGH_WATERMARKS};
use super::files::FileListing;
use crate::format::EpochHistory;
use crate::log::tiering::{FileVersion, Inventory, Outline, Outlines};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Which parts of a folder to include.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct UploadScope {
    pub(crate) include_active: bool,
    /// Whether a checkpointed log start counts as a request to delete, if the caller has said.
    pub(crate) follow_deletes: Option<bool>,
    /// Whether the caller says that the log is compacted.
    pub(crate) compacted: bool,
    /// The files that end by this offset are known to be tiered, and are not read unless the log is compacted.
    pub(crate) tiered_below: i64,
}

/// A folder's listing and checkpoints.
#[derive(Debug, Clone)]
pub(crate) struct FolderState {
    folder: PartitionFolder,
    scope: UploadScope,
    high_watermark: CheckpointRow,
    version: FolderVersion,
    /// Those of the closed files, once it is [stamped](Self::stamped). A file that is gone has none.
    stamps: Vec<Option<FileVersion>>,
}

/// Everything that determines what a folder has to tier.
#[derive(Debug, Clone, PartialEq, Eq)]
struct FolderVersion {
    listing: FileListing,
    checkpoint: Option<EpochHistory>,
    start: i64,
    cleaned_below: Option<i64>,
    /// How many files are closed and wholly below the high watermark.
    closed: usize,
    /// If the active segment is wanted: its stamp, and the high watermark.
    active: Option<(Option<FileVersion>, CheckpointRow)>,
}

impl FolderState {
    pub(crate) async fn take(folder: &PartitionFolder, scope: UploadScope) -> Result<Self> {
        let folder = folder.clone();
        blocking(move || Self::read(folder, scope)).await
    }

    fn read(folder: PartitionFolder, scope: UploadScope) -> Result<Self> {
        // Read before the listing, so that every offset below it is in a listed file.
        let high_watermark = folder.high_watermark()?;
        let mut listing = FileListing::read(folder.path())?;
        let cleaned_below = folder.cleaned_below();
        if !scope.compacted && cleaned_below.is_none() {
            listing.bases.drain(..listing.index_of(scope.tiered_below));
        }
        let stamp = |base: &i64| FileVersion::of(&folder.log(*base)).ok();
        let active = listing.bases.last().filter(|_| scope.include_active);
        let version = FolderVersion {
            closed: listing.index_of(high_watermark.offset().unwrap_or(i64::MAX)),
            active: active.map(|base| (stamp(base), high_watermark)),
            checkpoint: folder.checkpoint()?,
            start: folder.checkpointed_start()?,
            cleaned_below,
            listing,
        };
        Ok(Self {
            folder,
            scope,
            high_watermark,
            version,
            stamps: Vec::new(),
        })
    }

    /// Whether an upload is due, if `tiered` is the state at the last one. A partition that has no high
    /// watermark yet waits for one.
    pub(crate) fn has_news(&self, tiered: Option<&Self>) -> bool {
        let waits = match self.high_watermark {
            CheckpointRow::Absent => true,
            CheckpointRow::Pending => self.version.closed == 0,
            CheckpointRow::NoFile | CheckpointRow::Offset(_) => false,
        };
        !waits && tiered.is_none_or(|tiered| tiered.version != self.version)
    }

    /// The first file's base.
    pub(crate) fn first(&self) -> i64 {
        self.version.listing.bases.first().copied().unwrap_or(0)
    }

    pub(crate) async fn stamped(mut self) -> Result<Self> {
        let stamp = move || {
            let closed = &self.version.listing.bases[..self.version.closed];
            let stamp = |base: &i64| FileVersion::of(&self.folder.log(*base)).ok();
            self.stamps = closed.iter().map(stamp).collect();
            Ok(self)
        };
        blocking(stamp).await
    }

    pub(crate) async fn has_changed(&self) -> Result<bool> {
        Ok(self.clone().stamped().await?.stamps != self.stamps)
    }

    /// Reads the files that `known` lacks. `tiered` are the offsets of the bucket's log. It blocks.
    pub(crate) fn inventory(&self, tiered: Range<i64>, known: &Outlines) -> Result<Inventory> {
        let folder = &self.folder;
        let listing = &self.version.listing;
        if self.high_watermark == CheckpointRow::Pending {
            let message = format!(
                "the broker's {HIGH_WATERMARKS} has no high watermark for {}; try again in a few \
                 seconds or, if no broker serves the folder, move it out of the log directory",
                folder.path().display()
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        listing.check_start(folder.path())?;
        let end = listing.bases.get(self.version.closed).copied().unwrap_or(0);
        let mut inventory = Inventory {
            offsets: self.first()..end,
            cluster_id: folder.cluster_id()?,
            folder: Some(folder.clone()),
            ..Inventory::default()
        };
        self.take_start(&mut inventory, tiered.start)?;
        known.forget_below(self.first());
        for offsets in (0..self.version.closed).map(|index| listing.offsets(index)) {
            let outline = known.of(&self.folder.log(offsets.start), offsets.clone());
            if let Some(outline) = inventory.note_unread(offsets.clone(), outline)? {
                listing.check_gap(folder.path(), outline.end..offsets.end)?;
                inventory.files.push(outline);
            }
        }
        let open = self.take_open(&mut inventory, tiered.end);
        inventory.note_unread(end..i64::MAX, open)?;
        self.settle_history(&mut inventory)?;
        self.cut_missing_files(&mut inventory);
        let elections = self.take_before_election(&mut inventory);
        inventory.note_unread(end..i64::MAX, elections)?;
        folder.check_same_topic()?;
        Ok(inventory)
    }

    /// A file that another is missing after covers only the offsets of its own batches.
    fn cut_missing_files(&self, inventory: &mut Inventory) {
        let sparse = inventory.files.iter().filter(|file| file.has_gaps);
        let sparse = BTreeSet::from_iter(sparse.map(|file| file.offsets.start));
        let has_gaps = |file: Range<i64>| self.scope.compacted || sparse.contains(&file.start);
        for file in &mut inventory.files {
            let listing = &self.version.listing;
            let gap = file.end..file.offsets.end;
            if let Err(error) = self.folder.check_cleaned(listing, gap, has_gaps) {
                inventory.unread.push(error);
                file.offsets.end = file.end;
            }
        }
        inventory.files.retain(|file| !file.offsets.is_empty());
    }

    fn take_start(&self, inventory: &mut Inventory, tiered_start: i64) -> Result<()> {
        let start = self.version.start;
        let listing = &self.version.listing;
        if let Some(&active) = listing.bases.last().filter(|base| **base < start) {
            let end = Outline::of_open(&self.folder.log(active), active, i64::MAX)?.end;
            if end < start {
                inventory.warnings.push(format!(
                    "the checkpointed log start {start} lies beyond the folder's end at {end}, and \
                     is ignored"
                ));
                return Ok(());
            }
        }
        match self.scope.follow_deletes {
            Some(follows) => inventory.deleted_below = if follows { start } else { 0 },
            None if self.folder.was_deleted_on_request(listing, start)? => {
                inventory.deleted_below = start
            }
            None if start <= tiered_start => {}
            None => inventory.warnings.push(format!(
                "the broker's log starts at offset {start}, which may be the work of \
                 retention, so the bucket keeps what lies below; if those records were deleted \
                 on request, say that deletes are to be followed"
            )),
        }
        Ok(())
    }

    /// Deals with the first file that is active, or reaches past the high watermark.
    fn take_open(&self, inventory: &mut Inventory, tiered_end: i64) -> Result<()> {
        let bases = &self.version.listing.bases;
        let include_active = self.scope.include_active;
        let (Some(&base), Some(&active)) = (bases.get(self.version.closed), bases.last()) else {
            return Ok(());
        };
        let limit = self.high_watermark.offset().unwrap_or(i64::MAX);
        let size = |base| FileVersion::of(&self.folder.log(base)).map_or(0, FileVersion::size);
        inventory.active_left_out = !include_active && size(active) > 0;
        let mut is_uncommitted = base < active;
        if include_active {
            let outline = Outline::of_open(&self.folder.log(base), base, limit)?;
            let name = outline.name();
            let torn = outline.torn;
            let whole = outline.size;
            if torn > 0 {
                inventory.warnings.push(format!(
                    "{name}: the {torn} bytes from position {whole} are not a whole batch, and are left out"
                ));
            }
            is_uncommitted |= limit < i64::MAX && whole + torn < size(base);
            if !is_uncommitted && (outline.end + 1..i64::MAX).contains(&limit) {
                let message = format!(
                    "{name} ends at offset {}, below the high watermark {limit}",
                    outline.end
                );
                let error = Error::new(ErrorKind::Missing, message);
                inventory
                    .unread
                    .push(error.with_offsets(outline.end..limit));
            }
            inventory.offsets.end = outline.end;
            inventory.files.extend((whole > 0).then_some(outline));
        } else if base < tiered_end {
            inventory.withheld = Some(Outline::of_open(&self.folder.log(base), base, limit)?);
        }
        inventory.uncommitted_from = is_uncommitted.then_some(inventory.offsets.end);
        Ok(())
    }

    /// Notes where the folder has batches, up to its latest epoch. A broker checkpoints a new epoch at once,
    /// and its high watermark seconds later. The batches between the two tell where the log has forked.
    fn take_before_election(&self, inventory: &mut Inventory) -> Result<()> {
        let election = inventory.history.latest_start().unwrap_or(0);
        let open = &self.version.listing.bases[self.version.closed..];
        if self.high_watermark.offset().is_some_and(|at| at < election) {
            for &base in open.iter().take_while(|base| **base < election) {
                let outline = Outline::of_open(&self.folder.log(base), base, election)?;
                inventory.uncommitted.push(outline);
            }
        }
        inventory.read_below = election;
        Ok(())
    }

    /// Uses the checkpoint's history if the batches agree with it, and otherwise rebuilds it from them.
    fn settle_history(&self, inventory: &mut Inventory) -> Result<()> {
        let listing = &self.version.listing;
        let checkpoint = &self.version.checkpoint;
        let extend = |checkpoint: &EpochHistory| self.folder.extend_history(listing, checkpoint);
        let problem = match checkpoint.as_ref().map(extend).transpose()? {
            Some(history) if inventory.outlines().all(|file| file.agrees_with(&history)) => {
                let begins = checkpoint.as_ref().and_then(EpochHistory::start);
                if let Some(begins) = begins.filter(|at| *at > self.first().max(self.version.start))
                    && !inventory.files.is_empty()
                {
                    inventory.warnings.push(format!(
                        "the leader epoch checkpoint begins at offset {begins}, later than the log; \
                         the earlier epochs were taken from the batches"
                    ));
                }
                inventory.history = history;
                return Ok(());
            }
            Some(_) => "disagrees with the batches",
            None if inventory.outlines().next().is_none() => return Ok(()),
            None => "is missing or damaged",
        };
        inventory.history = self.folder.scan_history(listing, i64::MAX)?;
        if inventory.history.is_empty() {
            // Only files that compaction has emptied.
            inventory.history = EpochHistory::new([(0, self.first())])?;
        }
        let warning = format!("the leader epoch checkpoint {problem}; its history was rebuilt");
        inventory.warnings.push(warning);
        Ok(())
    }
}
