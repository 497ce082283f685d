//! All that segue needs to know of a `commitlog` log.

use std::sync::Arc;

use bytes::Buf;
use commitlog::message::{HEADER_SIZE, MessageBuf};
use segue::broker::{TieredPartition, Tiers, TiersOptions};
use segue::format::{Batch, Entry, EpochHistory, RecordFormat};
use segue::log::{LogSource, LogView, Page, TieredLog};
use segue::replication::ReadBuffer;
use segue::storage::TopicIdPartition;
use segue::{Error, ErrorKind, Result, Segue, async_trait};

use super::Local;

/// A file has two bytes of magic. A message begins with its offset and the size of what follows its header.
struct Messages;

impl RecordFormat for Messages {
    fn name(&self) -> &str {
        "commitlog"
    }

    fn first_entry(&self, _: &[u8]) -> Result<Option<usize>> {
        Ok(Some(2))
    }

    fn entry(&self, mut bytes: &[u8]) -> Result<Option<Entry>> {
        Ok((bytes.len() >= HEADER_SIZE).then(|| {
            let offset = bytes.get_i64_le();
            let size = bytes.get_u32_le();
            Entry::new(HEADER_SIZE + size as usize, offset..=offset)
        }))
    }

    fn check(&self, entry: &[u8]) -> Result<()> {
        let damaged = |error| Error::new(ErrorKind::Corrupt, format!("{error:?}"));
        MessageBuf::from_bytes(entry.to_vec())
            .map(drop)
            .map_err(damaged)
    }
}

#[async_trait]
impl LogSource for Local {
    fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    async fn view(&self) -> Result<LogView> {
        // A log with one writer has one epoch.
        Ok(LogView::new(self.offsets(), EpochHistory::new([(0, 0)])?).local_only())
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let read = self.messages(offset, max_bytes);
        let bytes = read.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
        let bytes =
            bytes.ok_or_else(|| Error::new(ErrorKind::BelowStart, "its file is deleted"))?;
        let batches = Batch::split(&Messages, bytes.into())?;
        let next_offset = batches.last().map_or(offset, Batch::next_offset);
        Ok(Page::new(batches, next_offset))
    }
}

/// Leads the partition. Returns what tiers its closed segments, and a buffer over both tiers.
pub async fn start(store: &str, local: Arc<Local>) -> Result<(Tiers, TieredPartition, ReadBuffer)> {
    let segue = Segue::open(store).await?.format(&Messages);
    let tiers = Tiers::new(&segue, &TiersOptions::default())?;
    let partition = tiers.partition(local.partition());
    partition.lead(local.view().await?.history);
    let log = TieredLog::new(local, partition.log())?;
    let buffer = ReadBuffer::with_budget(Arc::new(log), tiers.budget());
    Ok((tiers, partition, buffer))
}
