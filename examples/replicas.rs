//! Serves several replicas of one partition through a read buffer. They start in the cold tier,
//! catch up through the hot log, and then follow the tip as it is written.
//!
//! Run it with `cargo run --example replicas`.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use segue::format::{Batch, BatchBuilder, EpochHistory, Position, Uuid};
use segue::log::{LogSource, LogView, Page, TieredLog};
use segue::object_store::memory::InMemory;
use segue::replication::ReadBuffer;
use segue::storage::{LogSegmentData, TopicIdPartition};
use segue::{ErrorKind, RemoteLogSegmentMetadata, RemoteStorageManager, Segue, async_trait};
use tokio::sync::watch;

const REPLICAS: usize = 4;
const EPOCH: i32 = 1;
const SEGMENT_OFFSETS: i64 = 250;
const PAGE_BYTES: usize = 4 << 10;

/// Offsets below this are only in the bucket.
const LOCAL_START: i64 = 1000;
/// Offsets from this on are written while the replicas run.
const FIRST_TIP: i64 = 1500;
const LAST_TIP: i64 = 2000;

/// The batch at `offset`. A broker would have it from a producer.
fn batch(offset: i64) -> segue::Result<Batch> {
    let value = format!("order {offset}");
    BatchBuilder::new(offset, EPOCH)
        .record(offset, None, Some(value.as_bytes()))
        .build()
}

/// What a broker implements: its own log, from the local start to the high watermark.
struct HotLog {
    partition: TopicIdPartition,
    history: EpochHistory,
    high_watermark: watch::Sender<i64>,
    reads: AtomicUsize,
}

#[async_trait]
impl LogSource for HotLog {
    fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    async fn view(&self) -> segue::Result<LogView> {
        let offsets = 0..*self.high_watermark.borrow();
        Ok(LogView::new(offsets, self.history.clone()).with_local_start(LOCAL_START))
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> segue::Result<Page> {
        if offset < LOCAL_START {
            let message = format!("offset {offset} has left the hot log");
            return Err(segue::Error::new(ErrorKind::BelowStart, message));
        }
        self.reads.fetch_add(1, Relaxed);
        let end = *self.high_watermark.borrow();
        let mut page = Page::new(Vec::new(), offset);
        let mut bytes = 0;
        while page.next_offset < end {
            let batch = batch(page.next_offset)?;
            bytes += batch.size();
            if bytes > max_bytes && !page.batches.is_empty() {
                break;
            }
            page.next_offset = batch.next_offset();
            page.batches.push(batch);
        }
        Ok(page)
    }

    async fn changed(&self, seen: &LogView) -> segue::Result<()> {
        let mut tip = self.high_watermark.subscribe();
        // The sender is in `self`, so this cannot fail.
        let _ = tip.wait_for(|tip| *tip != seen.high_watermark).await;
        Ok(())
    }
}

/// Uploads the offsets below the local start.
async fn tier(segue: &Segue, partition: &TopicIdPartition) -> Result<(), Box<dyn Error>> {
    let file = tempfile::NamedTempFile::new()?;
    for start in (0..LOCAL_START).step_by(SEGMENT_OFFSETS as usize) {
        let offsets = start..=start + SEGMENT_OFFSETS - 1;
        let mut bytes = Vec::new();
        for offset in offsets.clone() {
            bytes.extend_from_slice(batch(offset)?.bytes());
        }
        std::fs::write(file.path(), &bytes)?;
        let size = bytes.len() as u64;
        let epochs = EpochHistory::new([(EPOCH, start)])?;
        let segment = RemoteLogSegmentMetadata::builder(
            partition.clone(),
            Uuid::random(),
            offsets,
            size,
            epochs,
        )
        .build()?;
        segue
            .copy_log_segment_data(&segment, &LogSegmentData::new(file.path()))
            .await?;
    }
    Ok(())
}

/// Reads the whole log and checks it. Returns the number of pages, and of those from the hot log.
async fn replicate(buffer: ReadBuffer) -> segue::Result<(usize, usize)> {
    let mut position = Position::at(0);
    let mut pages = 0;
    let mut hot_pages = 0;
    while position.offset < LAST_TIP {
        buffer.wait(position).await?;
        let delivery = buffer.read(position, PAGE_BYTES).await?;
        let written = (position.offset..delivery.next.offset).map(batch);
        assert_eq!(
            delivery.batches,
            written.collect::<segue::Result<Vec<_>>>()?
        );
        pages += 1;
        hot_pages += usize::from(position.offset >= delivery.view.local_start);
        position = delivery.next;
    }
    Ok((pages, hot_pages))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let partition = TopicIdPartition::new(Uuid::random(), "orders", 0)?;
    let segue = Segue::from_store(Arc::new(InMemory::new()))?;
    tier(&segue, &partition).await?;

    let cold = segue.log_by_id(partition.clone()).await?;
    let hot = Arc::new(HotLog {
        partition,
        history: EpochHistory::new([(EPOCH, 0)])?,
        high_watermark: watch::Sender::new(FIRST_TIP),
        reads: AtomicUsize::new(0),
    });
    let buffer = ReadBuffer::new(Arc::new(TieredLog::new(hot.clone(), cold)?));
    buffer.set_capacity(1 << 20);

    let replicas: Vec<_> = (0..REPLICAS)
        .map(|_| tokio::spawn(replicate(buffer.clone())))
        .collect();
    for tip in (FIRST_TIP..=LAST_TIP).step_by(10) {
        hot.high_watermark.send_replace(tip);
        tokio::time::sleep(Duration::from_millis(2)).await;
    }

    let mut served = 0;
    for (number, replica) in replicas.into_iter().enumerate() {
        let (pages, hot_pages) = replica.await??;
        let cold_pages = pages - hot_pages;
        println!(
            "replica {number} has all {LAST_TIP} records, from {cold_pages} cold pages and {hot_pages} hot ones"
        );
        served += hot_pages;
    }
    println!(
        "{served} hot pages took {} reads of the hot log",
        hot.reads.load(Relaxed)
    );
    let covered = buffer.coverage().unwrap_or_default();
    println!(
        "the buffer covers offsets {covered:?} in {} bytes",
        buffer.size()
    );
    Ok(())
}
