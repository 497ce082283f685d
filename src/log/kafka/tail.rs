//! Follows a partition folder to its last batch, committed or not. A read that goes on from the last one lists nothing, so
//! a broker's thousands can each be read every second. All of this blocks.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::PartitionFolder;
use super::directory::LogDirectory;
use super::files::{EPOCH_CHECKPOINT, FileListing};
use crate::format::{Batch, EpochHistory};
use crate::log::bookmarks::Bookmark;
use crate::log::tiering::FileVersion;
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// A broker's `log.dirs`.
#[derive(Debug, Default)]
pub(crate) struct LogDirectories(Vec<(PathBuf, Arc<LogDirectory>)>);

impl LogDirectories {
    pub(crate) fn set(&mut self, paths: &[PathBuf]) {
        if !self.0.iter().map(|(path, _)| path).eq(paths) {
            let open = |path: &PathBuf| (path.clone(), Arc::new(LogDirectory::new(path)));
            self.0 = paths.iter().map(open).collect();
        }
    }

    /// The folder of a partition that `exists`. A directory that went offline may have one of a deleted topic.
    pub(crate) fn open(
        &self,
        name: &TopicPartition,
        exists: &dyn Fn(&TopicIdPartition) -> bool,
    ) -> Result<Tail> {
        let mut failure = Error::new(ErrorKind::NotReady, "no log directory has its folder");
        for (path, directory) in &self.0 {
            let path = path.join(name.to_string());
            match path
                .is_dir()
                .then(|| PartitionFolder::read(&path, Some(directory)))
            {
                Some(Ok(folder)) if exists(folder.partition()) => return Tail::new(folder),
                Some(Err(error)) => failure = error,
                _ => {}
            }
        }
        Err(failure)
    }
}

/// Where a read ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Reached {
    /// Every batch below it was taken.
    pub(crate) offset: i64,
    /// Whether the folder has nothing to give there.
    pub(crate) is_stuck: bool,
}

#[derive(Debug)]
pub(crate) struct Tail {
    folder: PartitionFolder,
    /// As it was when a read last came to the end of a file.
    listing: FileListing,
    history: EpochHistory,
    /// That of the checkpoint that `history` is from, once any later write is sure to change it.
    stamp: Option<FileVersion>,
    /// The last batch that was taken, and the base of its file.
    mark: Option<(i64, Bookmark)>,
}

impl Tail {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::new(PartitionFolder::read(path, None)?)
    }

    fn new(folder: PartitionFolder) -> Result<Self> {
        Ok(Self {
            listing: FileListing::read(folder.path())?,
            history: EpochHistory::default(),
            stamp: None,
            mark: None,
            folder,
        })
    }

    pub(crate) fn folder(&self) -> &PartitionFolder {
        &self.folder
    }

    /// The base offsets of its files, in order.
    pub(crate) fn bases(&self) -> &[i64] {
        &self.listing.bases
    }

    /// The bytes of the closed files after the one that has `offset`.
    pub(crate) fn closed_after(&self, offset: i64) -> u64 {
        let later = self.bases().iter().skip(self.listing.index_of(offset) + 1);
        let size =
            |base: &i64| FileVersion::of(&self.folder.log(*base)).map_or(0, FileVersion::size);
        later.rev().skip(1).map(size).sum()
    }

    /// The folder's history now. Until the next call, reads give only batches that agree with it.
    pub(crate) fn history(&mut self) -> Result<&EpochHistory> {
        let stamp = FileVersion::of(&self.folder.path().join(EPOCH_CHECKPOINT)).ok();
        if stamp.is_none() || stamp != self.stamp {
            self.stamp = stamp.filter(|stamp| stamp.is_settled());
            self.listing = FileListing::read(self.folder.path())?;
            self.history = match self.folder.checkpoint()? {
                Some(own)
                    if self
                        .history
                        .start()
                        .is_some_and(|at| Some(at) <= own.start()) =>
                {
                    self.history.extended(&own)
                }
                Some(own) => self.folder.extend_history(&self.listing, &own)?,
                None => self.folder.scan_history(&self.listing, i64::MAX)?,
            };
        }
        Ok(&self.history)
    }

    /// Offers `take` the batches that have any of `offsets`, until it declines one. Unless it may go `over_gaps`, it gets
    /// none from a closed file that the cleaner has been over.
    pub(crate) fn read(
        &mut self,
        offsets: Range<i64>,
        over_gaps: bool,
        mut take: impl FnMut(&Batch) -> bool,
    ) -> Result<Reached> {
        let mut rest = offsets;
        // Whatever is amiss may come of a roll, retention or the cleaner, since the folder was listed.
        let mut is_done = self
            .read_listed(&mut rest, None, &mut take)
            .unwrap_or(false);
        if !is_done {
            self.listing = FileListing::read(self.folder.path())?;
            is_done = self.read_listed(&mut rest, Some(over_gaps), &mut take)?;
        }
        self.folder.check_same_topic()?;
        Ok(Reached {
            offset: rest.start,
            is_stuck: !is_done,
        })
    }

    /// Returns whether `take` has had all that it wanted. `over_gaps` is `None` if the listing may be out of date.
    fn read_listed(
        &mut self,
        rest: &mut Range<i64>,
        over_gaps: Option<bool>,
        take: &mut impl FnMut(&Batch) -> bool,
    ) -> Result<bool> {
        for index in self.listing.index_of(rest.start)..self.listing.bases.len() {
            let own = self.listing.offsets(index);
            if rest.start < own.start {
                break;
            }
            let is_active = own.end == i64::MAX;
            let may_skip = over_gaps.is_some_and(|over_gaps| over_gaps || is_active);
            let mark = self.mark.filter(|(base, _)| *base == own.start).unzip().1;
            let mut file = self.folder.seek(own.clone(), rest.start, mark)?;
            while !rest.is_empty() {
                let position = file.position();
                let batch = if is_active {
                    file.next_active_batch()?
                } else {
                    file.next_batch()?
                };
                let Some(batch) = batch else {
                    break;
                };
                let first = batch.base_offset().max(rest.start);
                let offset = batch.next_offset();
                if offset <= rest.start {
                    continue;
                }
                let span = offset - batch.base_offset().min(rest.start);
                let is_ours =
                    batch.epoch() == -1 || self.history.epoch_at(first) == Some(batch.epoch());
                if !is_ours || (i64::from(batch.record_count()) < span && !may_skip) {
                    return Ok(false);
                }
                if !take(&batch) {
                    return Ok(true);
                }
                (rest.start, self.mark) =
                    (offset, Some((own.start, Bookmark { offset, position })));
            }
            if rest.is_empty() || is_active || (rest.start < own.end && !may_skip) {
                break;
            }
            rest.start = own.end;
        }
        Ok(rest.is_empty())
    }
}
