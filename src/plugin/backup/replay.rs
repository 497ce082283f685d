//! Follows the broker's copy of the cluster's metadata log. All of this blocks.
//!
//! The log's tail may be uncommitted. A change there was asked for and not yet answered, so a restore may as well have it.
//! If it is cut off again, all is read afresh.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::backup::metadata::{Metadata, kind, split};
use crate::format::{Batch, EpochHistory};
use crate::log::SegmentFile;
use crate::log::kafka::{CLUSTER_METADATA, Tail};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct MetadataReplay {
    tail: Tail,
    history: EpochHistory,
    /// The next offset to read.
    pub(super) offset: i64,
    image: Image,
}

#[derive(Debug, Default)]
struct Image {
    metadata: Metadata,
    keeps_secrets: bool,
    /// The records of a transaction that has not ended.
    pending: Option<Vec<Bytes>>,
    /// Whether a record was applied that may have changed it.
    is_touched: bool,
}

impl MetadataReplay {
    /// Reads the newest snapshot.
    pub(super) fn open(log_dirs: &[PathBuf], keeps_secrets: bool) -> Result<Self> {
        let folder = find_folder(log_dirs)?;
        let mut image = Image::default();
        (image.keeps_secrets, image.is_touched) = (keeps_secrets, true);
        let mut tail = Tail::open(&folder)?;
        let history = tail.history()?.clone();
        let files = fs::read_dir(&folder).map_err(|error| Error::io("list", &folder, error))?;
        let snapshots = files.flatten().filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            let offset = name
                .strip_suffix(".checkpoint")?
                .split_once('-')?
                .0
                .parse()
                .ok()?;
            Some((offset, file.path()))
        });
        // One at offset 0 has what the first controller is to write, and the log has that too.
        let snapshot: Option<(i64, _)> = snapshots.max().filter(|(offset, _)| *offset > 0);
        if let Some((_, path)) = &snapshot {
            let mut file = SegmentFile::open(path, 0)?;
            while let Some(batch) = file.next_batch()? {
                image
                    .apply(&batch, 0)
                    .map_err(|error| error.context(path.display()))?;
            }
        }
        Ok(Self {
            offset: snapshot.map_or(0, |(offset, _)| offset),
            tail,
            history,
            image,
        })
    }

    /// Reads to the log's end. After an error, or `false`, it must be opened again.
    pub(super) fn catch_up(&mut self) -> Result<bool> {
        let history = self.tail.history()?.clone();
        let is_cut_off = self
            .history
            .leaves(&history)
            .is_some_and(|fork| fork < self.offset);
        if is_cut_off || history.latest_epoch() < self.history.latest_epoch() {
            return Ok(false);
        }
        let mut outcome = Ok(());
        let reached = self.tail.read(self.offset..i64::MAX, false, |batch| {
            outcome = self.image.apply(batch, batch.max_timestamp());
            outcome.is_ok()
        })?;
        (self.offset, self.history) = (reached.offset, history);
        outcome.map(|()| {
            self.tail
                .bases()
                .first()
                .is_none_or(|first| *first <= self.offset)
        })
    }

    pub(super) fn metadata(&self) -> &Metadata {
        &self.image.metadata
    }

    /// Whether the metadata may have changed since the last call.
    pub(super) fn take_touched(&mut self) -> bool {
        std::mem::take(&mut self.image.is_touched)
    }
}

impl Image {
    fn apply(&mut self, batch: &Batch, time: i64) -> Result<()> {
        if batch.is_control() {
            return Ok(());
        }
        let malformed = || {
            Error::corrupt(format!(
                "the metadata at offset {} is malformed",
                batch.base_offset()
            ))
        };
        for record in batch
            .records()?
            .into_iter()
            .filter_map(|record| record.value)
        {
            let due = match (split(&record).ok_or_else(malformed)?.0, &mut self.pending) {
                (kind::NO_OP, _) => continue,
                (kind::BEGIN_TRANSACTION, pending) => pending.replace(Vec::new()).and(None),
                (kind::ABORT_TRANSACTION, pending) => pending.take().and(None),
                (kind::END_TRANSACTION, pending) => pending.take(),
                (_, Some(pending)) => {
                    pending.push(record);
                    continue;
                }
                (_, None) => Some(vec![record]),
            };
            for record in due.unwrap_or_default() {
                self.metadata
                    .apply(&record, time, self.keeps_secrets)
                    .ok_or_else(malformed)?;
                self.is_touched = true;
            }
        }
        Ok(())
    }
}

/// Kafka does not tell a plugin its `metadata.log.dir`. If that is no log directory, the broker's open files show it.
fn find_folder(log_dirs: &[PathBuf]) -> Result<PathBuf> {
    let name = format!("{CLUSTER_METADATA}-0");
    let open_files = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let open_folders = open_files.filter_map(|link| {
        fs::read_link(link.path())
            .ok()?
            .parent()
            .map(Path::to_owned)
    });
    let mut folders = log_dirs
        .iter()
        .map(|dir| dir.join(&name))
        .chain(open_folders);
    let found = folders.find(|folder| folder.ends_with(&name) && folder.is_dir());
    found.ok_or_else(|| {
        Error::new(
            ErrorKind::NotReady,
            format!("the broker has no folder {name}, as one in KRaft mode does"),
        )
    })
}
