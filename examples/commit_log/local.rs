//! The host's own log: the `commitlog` crate, and the deletion of old files, which that lacks.

use std::fs;
use std::io::{self, Error};
use std::ops::Range;
use std::path::{Path, PathBuf};

use commitlog::{CommitLog, LogOptions, ReadLimit};
use parking_lot::Mutex;
use segue::storage::TopicIdPartition;

const SEGMENT_BYTES: usize = 16 << 10;

/// A read with a lower limit could fail to fit one message.
const MESSAGE_BYTES: usize = 1 << 10;

pub struct Local {
    pub partition: TopicIdPartition,
    folder: PathBuf,
    /// The log, and its first offset.
    log: Mutex<(CommitLog, i64)>,
}

fn open(folder: &Path) -> io::Result<CommitLog> {
    let mut options = LogOptions::new(folder);
    options.segment_max_bytes(SEGMENT_BYTES);
    options.message_max_bytes(MESSAGE_BYTES);
    CommitLog::new(options)
}

impl Local {
    pub fn create(folder: PathBuf, partition: TopicIdPartition) -> io::Result<Self> {
        Ok(Self {
            log: Mutex::new((open(&folder)?, 0)),
            partition,
            folder,
        })
    }

    pub fn offsets(&self) -> Range<i64> {
        let (log, start) = &*self.log.lock();
        *start..log.next_offset() as i64
    }

    pub fn append(&self, payloads: impl Iterator<Item = String>) -> io::Result<()> {
        let (log, _) = &mut *self.log.lock();
        for payload in payloads {
            log.append_msg(payload).map_err(Error::other)?;
        }
        log.flush()
    }

    /// Whole messages from `offset` on, or `None` if that has been deleted.
    pub fn messages(&self, offset: i64, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let (log, start) = &*self.log.lock();
        let limit = ReadLimit::max_bytes(max_bytes.max(MESSAGE_BYTES));
        let read = (offset >= *start).then(|| log.read(offset as u64, limit));
        let read = read.transpose().map_err(Error::other)?;
        Ok(read.map(|messages| messages.into_bytes()))
    }

    /// The file and the offsets of each segment but the active one.
    pub fn closed_segments(&self) -> io::Result<Vec<(PathBuf, Range<i64>)>> {
        let mut bases = Vec::<i64>::new();
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name();
            let base = name.to_str().and_then(|name| name.strip_suffix(".log"));
            bases.extend(base.and_then(|base| base.parse::<i64>().ok()));
        }
        bases.sort_unstable();
        let segment = |pair: &[i64]| {
            let file = self.folder.join(format!("{:020}.log", pair[0]));
            (file, pair[0]..pair[1])
        };
        Ok(bases.windows(2).map(segment).collect())
    }

    pub fn delete_below(&self, offset: i64) -> io::Result<()> {
        let (log, start) = &mut *self.log.lock();
        for (file, offsets) in self.closed_segments()? {
            if offsets.end <= offset {
                *start = offsets.end;
                fs::remove_file(file.with_extension("index"))?;
                fs::remove_file(file)?;
            }
        }
        *log = open(&self.folder)?;
        Ok(())
    }
}
