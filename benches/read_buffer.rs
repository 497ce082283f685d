//! What a read buffer saves and what it costs: source reads for each page of a moving tip, the harm
//! done by a reader deep in the cold tier, the time of a hit, and memory.
//!
//! Run it with `cargo bench --bench read_buffer`. It takes about 20 seconds and prints Markdown.

#[allow(dead_code, reason = "the other benchmarks use the rest of it")]
#[path = "support/report.rs"]
mod report;

use std::error::Error;
use std::hint::black_box;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use segue::format::{Batch, BatchBuilder, EpochHistory, Position, Uuid};
use segue::log::{LogSource, LogView, Page, TieredLog};
use segue::replication::ReadBuffer;
use segue::storage::{LogSegmentData, TopicIdPartition};
use segue::{RemoteLogSegmentMetadata, RemoteStorageManager, Segue, async_trait};
use tokio::runtime::Builder;
use tokio::sync::watch;
use tokio::time::sleep;

use self::report::{Targets, header, row, section};

type Outcome<T> = Result<T, Box<dyn Error>>;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const READERS: usize = 16;
/// Every batch has one record, so offsets count batches.
const PAGE_BATCHES: i64 = 16;
const SEGMENT_BATCHES: i64 = 100 * PAGE_BATCHES;
/// The tip starts here, above the history that the deep reader goes through.
const FIRST_TIP: i64 = 10 * SEGMENT_BATCHES;
const TIP_PAGES: i64 = 1200;
const LAST_TIP: i64 = FIRST_TIP + TIP_PAGES * PAGE_BATCHES;
/// About S3's time to a first byte.
const FIRST_BYTE: Duration = Duration::from_millis(20);

/// The capacity under which memory is measured: large beside the noise of a resident set.
const MEMORY_CAPACITY: usize = 64 * MIB;
/// The argument that makes this program measure memory for one size of value, and print it.
const MEASURE_MEMORY: &str = "--measure-memory";

/// A hot log that makes its batches as they are read, and so holds no memory of its own.
struct Generated {
    partition: TopicIdPartition,
    value: Vec<u8>,
    batch_bytes: usize,
    view: watch::Sender<LogView>,
}

impl Generated {
    fn new(value_bytes: usize, high_watermark: i64) -> Outcome<Arc<Self>> {
        let mut log = Self {
            partition: TopicIdPartition::new(Uuid::from_name(b"orders"), "orders", 0)?,
            value: vec![7; value_bytes],
            batch_bytes: 0,
            view: watch::Sender::new(LogView::new(
                0..high_watermark,
                EpochHistory::new([(0, 0)])?,
            )),
        };
        log.batch_bytes = log.batch(0)?.size();
        Ok(Arc::new(log))
    }

    fn batch(&self, offset: i64) -> segue::Result<Batch> {
        BatchBuilder::new(offset, 0)
            .record(0, None, Some(&self.value))
            .build()
    }

    fn page_bytes(&self) -> usize {
        self.batch_bytes * PAGE_BATCHES as usize
    }
}

#[async_trait]
impl LogSource for Generated {
    fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    async fn view(&self) -> segue::Result<LogView> {
        Ok(self.view.borrow().clone())
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> segue::Result<Page> {
        let count = (max_bytes / self.batch_bytes).max(1) as i64;
        let end = self.view.borrow().high_watermark.min(offset + count);
        let batches = (offset..end).map(|offset| self.batch(offset));
        Ok(Page::new(batches.collect::<segue::Result<_>>()?, end))
    }

    async fn changed(&self, seen: &LogView) -> segue::Result<()> {
        let mut views = self.view.subscribe();
        // The sender is in `self`, so this cannot fail.
        let _ = views.wait_for(|view| view != seen).await;
        Ok(())
    }
}

/// Counts the reads that get past the buffer, to either tier.
struct Counted {
    log: TieredLog,
    tip_reads: AtomicU64,
    deep_reads: AtomicU64,
}

#[async_trait]
impl LogSource for Counted {
    fn partition(&self) -> &TopicIdPartition {
        self.log.partition()
    }

    async fn view(&self) -> segue::Result<LogView> {
        self.log.view().await
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> segue::Result<Page> {
        let reads = if offset < FIRST_TIP {
            &self.deep_reads
        } else {
            &self.tip_reads
        };
        reads.fetch_add(1, Relaxed);
        self.log.read(offset, max_bytes).await
    }

    async fn changed(&self, seen: &LogView) -> segue::Result<()> {
        self.log.changed(seen).await
    }
}

/// A store that has the whole log, up to the last tip.
async fn cold_store() -> Outcome<Arc<InMemory>> {
    let store = Arc::new(InMemory::new());
    let log = Generated::new(KIB, 0)?;
    let segue = Segue::from_store(store.clone())?;
    let file = tempfile::NamedTempFile::new()?;
    for start in (0..LAST_TIP).step_by(SEGMENT_BATCHES as usize) {
        let offsets = start..=start + SEGMENT_BATCHES - 1;
        let mut bytes = Vec::new();
        for offset in offsets.clone() {
            bytes.extend_from_slice(log.batch(offset)?.bytes());
        }
        std::fs::write(file.path(), &bytes)?;
        let size = bytes.len() as u64;
        let epochs = EpochHistory::new([(0, start)])?;
        let segment = RemoteLogSegmentMetadata::builder(
            log.partition.clone(),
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
    Ok(store)
}

/// Reads from one offset to another, a page at a time.
async fn follow(buffer: ReadBuffer, from: i64, to: i64, page_bytes: usize) -> segue::Result<()> {
    let mut position = Position::at(from);
    while position.offset < to {
        buffer.wait(position).await?;
        let delivery = buffer.read(position, page_bytes).await?;
        assert_eq!(
            delivery.batches.first().map(Batch::base_offset),
            Some(position.offset)
        );
        assert_eq!(delivery.batches.len() as i64, PAGE_BATCHES);
        position = delivery.next;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Tip {
    Hot,
    HotWithDeepReader,
    Cold,
}

/// Prints a row, and returns the source reads a page and the tip readers' hit rate in percent.
async fn moving_tip(
    store: &Arc<InMemory>,
    label: &str,
    tip: Tip,
    capacity: usize,
) -> Outcome<(f64, f64)> {
    let hot = Generated::new(KIB, FIRST_TIP)?;
    hot.view.send_modify(|view| view.local_start = FIRST_TIP);
    let latency = ThrottleConfig {
        wait_get_per_call: FIRST_BYTE,
        ..ThrottleConfig::default()
    };
    let segue = Segue::from_store(Arc::new(ThrottledStore::new(store.clone(), latency)))?;
    let source = Arc::new(Counted {
        log: TieredLog::new(hot.clone(), segue.log_by_id(hot.partition.clone()).await?)?,
        tip_reads: AtomicU64::new(0),
        deep_reads: AtomicU64::new(0),
    });
    let buffer = ReadBuffer::new(source.clone());
    let page_bytes = hot.page_bytes();
    buffer.set_capacity(capacity as u64);

    let reader = |_| tokio::spawn(follow(buffer.clone(), FIRST_TIP, LAST_TIP, page_bytes));
    let readers: Vec<_> = (0..READERS).map(reader).collect();
    let own = buffer.clone();
    let view = hot.view.subscribe();
    let deep = tokio::spawn(async move {
        while tip == Tip::HotWithDeepReader && view.borrow().high_watermark < LAST_TIP {
            follow(own.clone(), 0, FIRST_TIP, page_bytes).await?;
        }
        segue::Result::Ok(())
    });
    for _ in 0..TIP_PAGES {
        sleep(Duration::from_millis(1)).await;
        hot.view.send_modify(|view| {
            view.high_watermark += PAGE_BATCHES;
            if tip == Tip::Cold {
                view.local_start = view.high_watermark;
            }
        });
    }
    for reader in readers.into_iter().chain([deep]) {
        reader.await??;
    }

    let reads = source.tip_reads.load(Relaxed) as f64 / TIP_PAGES as f64;
    let hit_rate = 100.0 * (1.0 - reads / READERS as f64);
    row(
        label,
        &[reads, hit_rate, source.deep_reads.load(Relaxed) as f64],
    );
    Ok((reads, hit_rate))
}

async fn sharing(targets: &mut Targets) -> Outcome<()> {
    section(
        "A moving tip",
        format_args!(
            "{READERS} readers follow {TIP_PAGES} pages of {PAGE_BATCHES} 1 KiB records, which appear at least a \
         millisecond apart. The buffer has 8 MiB. The cold tier is in memory, with {FIRST_BYTE:?} added to each \
         GET. The deep reader goes through older segments as fast as it can."
        ),
    );
    header("Tip", &["Source reads a page", "Hit rate, %", "Deep pages"]);
    let store = cold_store().await?;
    let on = 8 * MIB;
    let (hot_off, _) = moving_tip(&store, "hot, buffer off", Tip::Hot, 0).await?;
    let (hot, alone) = moving_tip(&store, "hot", Tip::Hot, on).await?;
    let (_, disturbed) = moving_tip(
        &store,
        "hot, with a deep reader",
        Tip::HotWithDeepReader,
        on,
    )
    .await?;
    let (cold_off, _) = moving_tip(&store, "wholly cold, buffer off", Tip::Cold, 0).await?;
    let (cold, _) = moving_tip(&store, "wholly cold", Tip::Cold, on).await?;
    targets.at_most("Source reads a page, hot", hot, 1.05);
    targets.at_most("Source reads a page, wholly cold", cold, 1.05);
    targets.at_least(
        "The same with the buffer off, the lower of the two",
        hot_off.min(cold_off),
        READERS as f64,
    );
    targets.under(
        "Points of hit rate lost to a deep reader",
        alone - disturbed,
        1.0,
    );
    Ok(())
}

/// For each buffer, the nanoseconds for a hit that starts in its last `span` offsets: the median of
/// several rounds. The buffers take turns, so that a change in the machine's speed touches all.
async fn time_hits(buffers: &[ReadBuffer], span: i64, page_bytes: usize) -> Outcome<Vec<f64>> {
    const ROUNDS: i64 = 15;
    const HITS: i64 = 10_000;
    /// A prime, so that the offsets are scattered over the span.
    const STRIDE: i64 = 104_729;
    let mut times = vec![Vec::new(); buffers.len()];
    for round in 0..ROUNDS {
        for (buffer, times) in buffers.iter().zip(&mut times) {
            let covered = buffer.coverage().ok_or("the buffer is empty")?;
            let starts = span.min(covered.end - covered.start) - PAGE_BATCHES;
            let began = Instant::now();
            for hit in round * HITS..(round + 1) * HITS {
                let offset = covered.end - PAGE_BATCHES - hit * STRIDE % starts;
                black_box(buffer.read(Position::at(offset), page_bytes).await?);
            }
            times.push(began.elapsed().as_nanos() as f64 / HITS as f64);
        }
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    Ok(times.into_iter().map(median).collect())
}

async fn hit_cost(targets: &mut Targets) -> Outcome<()> {
    section(
        "The cost of a hit",
        format_args!(
            "One reader takes pages of {PAGE_BATCHES} 1 KiB records from a full buffer. Near the tip, every size \
         serves the last 512 offsets. Anywhere, a larger buffer also misses the processor's caches more."
        ),
    );
    header("Capacity, MiB", &["Near the tip, ns", "Anywhere, ns"]);
    let sizes = [1_usize, 16, 256];
    let mut buffers = Vec::new();
    let mut page_bytes = 0;
    for mebibytes in sizes {
        let end = (mebibytes * MIB / KIB) as i64;
        let log = Generated::new(KIB, end)?;
        page_bytes = log.page_bytes();
        let buffer = ReadBuffer::new(log);
        buffer.set_capacity((mebibytes * MIB) as u64);
        follow(buffer.clone(), 0, end, page_bytes).await?;
        buffers.push(buffer);
    }
    let near = time_hits(&buffers, 512, page_bytes).await?;
    let anywhere = time_hits(&buffers, i64::MAX, page_bytes).await?;
    for (index, mebibytes) in sizes.into_iter().enumerate() {
        row(mebibytes, &[near[index], anywhere[index]]);
    }
    targets.at_most(
        "A hit near the tip of 256 MiB, over one of 1 MiB",
        near[2] / near[0],
        1.25,
    );
    Ok(())
}

/// NaN where there is no `/proc`.
fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<f64>().ok());
    kibibytes.map_or(f64::NAN, |kibibytes| kibibytes * KIB as f64)
}

/// Passes three times the capacity through a buffer. Prints the size of a batch, the most that the
/// buffer said it held, the growth of the resident set, and the bytes of log that it holds.
async fn measure_memory(value_bytes: usize) -> Outcome<()> {
    let log = Generated::new(value_bytes, i64::MAX)?;
    let buffer = ReadBuffer::new(log.clone());
    let page_bytes = 64 * KIB;
    // With the buffer off, so that what any read needs is in the baseline.
    let mut position = buffer.read(Position::at(0), page_bytes).await?.next;
    let before = resident_bytes();
    let mut most = 0;
    buffer.set_capacity(MEMORY_CAPACITY as u64);
    while position.offset as usize * log.batch_bytes < 3 * MEMORY_CAPACITY {
        position = buffer.read(position, page_bytes).await?.next;
        most = buffer.size().max(most);
    }
    let held = buffer.coverage().unwrap_or_default().count() * log.batch_bytes;
    println!(
        "{} {most} {} {held}",
        log.batch_bytes,
        resident_bytes() - before
    );
    Ok(())
}

fn memory(targets: &mut Targets) -> Outcome<()> {
    section(
        "Memory",
        format_args!(
            "Three times its capacity of {} MiB passes through a buffer, in a new process for each row. The \
         resident set also has the page being read and what the allocator keeps, so it is allowed 5% more.",
            MEMORY_CAPACITY / MIB
        ),
    );
    header(
        "Bytes a batch",
        &["Own count, MiB", "Resident growth, MiB", "Log held, MiB"],
    );
    for value_bytes in [130, KIB, 256 * KIB] {
        let child = Command::new(std::env::current_exe()?)
            .args([MEASURE_MEMORY, &value_bytes.to_string()])
            .output()?;
        let text = String::from_utf8(child.stdout)?;
        let figures = text
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<f64>, _>>()?;
        let [batch, counted, resident, held] = figures[..] else {
            return Err(String::from_utf8_lossy(&child.stderr).into_owned().into());
        };
        row(
            batch,
            &[counted, resident, held].map(|bytes| bytes / MIB as f64),
        );
        let allowed = MEMORY_CAPACITY as f64 + batch;
        let of_allowed = |what| format!("{what} over capacity plus one batch of {batch} bytes");
        targets.at_most(of_allowed("Own count"), counted / allowed, 1.0);
        targets.at_most(of_allowed("Resident growth"), resident / allowed, 1.05);
        targets.at_most(
            format!("Resident growth over the log held, in batches of {batch} bytes"),
            resident / held,
            1.1,
        );
    }
    Ok(())
}

fn main() -> Outcome<()> {
    let mut arguments = std::env::args().skip_while(|argument| argument != MEASURE_MEMORY);
    if let Some(value_bytes) = arguments.nth(1) {
        let runtime = Builder::new_current_thread().enable_time().build()?;
        return runtime.block_on(measure_memory(value_bytes.parse()?));
    }
    println!("# The read buffer");
    let runtime = Builder::new_multi_thread().enable_time().build()?;
    let mut targets = Targets::default();
    runtime.block_on(sharing(&mut targets))?;
    runtime.block_on(hit_cost(&mut targets))?;
    memory(&mut targets)?;
    section("Targets", "Each figure is from the tables above.");
    targets.print();
    Ok(())
}
