//! The hot log: files of batches on the broker's own disk, with a copy in memory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use segue::bytes::{Buf, Bytes};
use segue::format::{Batch, EpochHistory, Position};
use segue::log::{LogSource, LogView, Page};
use segue::storage::TopicIdPartition;
use tokio::sync::watch;

pub struct HotLog {
    partition: TopicIdPartition,
    dir: PathBuf,
    segment_bytes: u64,
    contents: watch::Sender<Contents>,
}

#[derive(Default)]
struct Contents {
    history: EpochHistory,
    /// The first offset of each file. The last is the active one.
    bases: Vec<i64>,
    batches: Vec<Batch>,
    end: i64,
    /// The files below this offset have been reported as closed.
    reported: i64,
}

impl Contents {
    /// It knows nothing of the cold tier. No batch is ever taken back here, so all are committed.
    fn view(&self) -> LogView {
        LogView::new(self.bases[0]..self.end, self.history.clone()).local_only()
    }
}

fn segment(dir: &Path, base: i64) -> PathBuf {
    dir.join(format!("{base}.log"))
}

impl HotLog {
    /// Opens the log in `dir`, and cuts off a batch that a crash left half written.
    pub fn open(dir: PathBuf, partition: TopicIdPartition, segment_bytes: u64) -> io::Result<Self> {
        fs::create_dir_all(&dir)?;
        let mut log = Contents::default();
        for entry in fs::read_dir(&dir)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            log.bases.extend(
                name.strip_suffix(".log")
                    .and_then(|base| base.parse::<i64>().ok()),
            );
        }
        log.bases.sort_unstable();
        if log.bases.is_empty() {
            File::create(segment(&dir, 0))?;
            log.bases.push(0);
        }
        for &base in &log.bases {
            let mut bytes = Bytes::from(fs::read(segment(&dir, base))?);
            let size = bytes.len();
            log.end = base;
            // A batch's length follows its base offset, and leaves both out.
            while let Some(length) = bytes
                .get(8..12)
                .map(|mut length| 12 + length.get_u32() as usize)
                && length <= bytes.len()
            {
                let batch = Batch::parse(bytes.split_to(length))?;
                log.end = batch.next_offset();
                log.batches.push(batch);
            }
            if !bytes.is_empty() {
                let file = File::options().write(true).open(segment(&dir, base))?;
                file.set_len((size - bytes.len()) as u64)?;
            }
        }
        if dir.join("epochs").exists() {
            log.history = serde_json::from_slice(&fs::read(dir.join("epochs"))?)?;
        }
        Ok(Self {
            partition,
            dir,
            segment_bytes,
            contents: watch::Sender::new(log),
        })
    }

    pub fn end(&self) -> i64 {
        self.contents.borrow().end
    }

    pub fn history(&self) -> EpochHistory {
        self.contents.borrow().history.clone()
    }

    pub fn set_history(&self, history: &EpochHistory) -> io::Result<()> {
        let mut draft = File::create(self.dir.join("epochs.new"))?;
        serde_json::to_writer(&mut draft, history)?;
        draft.sync_all()?;
        fs::rename(self.dir.join("epochs.new"), self.dir.join("epochs"))?;
        self.contents
            .send_modify(|log| log.history = history.clone());
        File::open(&self.dir)?.sync_all()
    }

    pub fn append(&self, batch: &Batch) -> io::Result<()> {
        let mut file = File::options()
            .append(true)
            .open(segment(&self.dir, self.active_base()))?;
        file.write_all(batch.bytes())?;
        file.sync_data()?;
        let rolls = file.metadata()?.len() >= self.segment_bytes;
        if rolls {
            File::create(segment(&self.dir, batch.next_offset()))?;
            File::open(&self.dir)?.sync_all()?;
        }
        self.contents.send_modify(|log| {
            log.end = batch.next_offset();
            log.bases.extend(rolls.then_some(log.end));
            log.batches.push(batch.clone());
        });
        Ok(())
    }

    /// The closed files that it has not named before, since it was opened.
    pub fn newly_closed(&self) -> Vec<(PathBuf, RangeInclusive<i64>)> {
        let mut closed = Vec::new();
        self.contents.send_if_modified(|log| {
            for pair in log.bases.windows(2).filter(|pair| pair[0] >= log.reported) {
                closed.push((segment(&self.dir, pair[0]), pair[0]..=pair[1] - 1));
            }
            log.reported = log.bases.last().copied().unwrap_or(0);
            false
        });
        closed
    }

    /// Where the active file begins.
    pub fn active_base(&self) -> i64 {
        self.contents.borrow().bases.last().copied().unwrap_or(0)
    }

    /// Whether a closed file ends by `offset`.
    pub fn has_file_below(&self, offset: i64) -> bool {
        matches!(self.contents.borrow().bases[..], [_, next, ..] if next <= offset)
    }

    /// Deletes the closed files that end by `offset`.
    pub fn delete_below(&self, offset: i64) -> io::Result<()> {
        loop {
            let (first, next) = match self.contents.borrow().bases[..] {
                [first, next, ..] if next <= offset => (first, next),
                _ => return Ok(()),
            };
            self.contents.send_modify(|log| {
                log.bases.remove(0);
                log.batches.retain(|batch| batch.base_offset() >= next);
            });
            fs::remove_file(segment(&self.dir, first))?;
        }
    }
}

#[segue::async_trait]
impl LogSource for HotLog {
    fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    async fn view(&self) -> segue::Result<LogView> {
        Ok(self.contents.borrow().view())
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> segue::Result<Page> {
        let log = self.contents.borrow();
        log.view().check(Position::at(offset))?;
        let mut page = Page::new(Vec::new(), offset);
        let mut bytes = 0;
        for batch in log
            .batches
            .iter()
            .filter(|batch| batch.last_offset() >= offset)
        {
            bytes += batch.size();
            if bytes > max_bytes && !page.batches.is_empty() {
                break;
            }
            page.next_offset = batch.next_offset();
            page.batches.push(batch.clone());
        }
        Ok(page)
    }

    async fn changed(&self, seen: &LogView) -> segue::Result<()> {
        // The sender is in `self`, so this cannot fail.
        let _ = self
            .contents
            .subscribe()
            .wait_for(|log| log.view() != *seen)
            .await;
        Ok(())
    }
}
