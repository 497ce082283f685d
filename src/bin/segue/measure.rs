//! Replays a log as a consumer does, and times every fetch. `demo` and `bench` both report this.
//!
//! A fetch is at a border if its first batch is in another segment than the last one read. The
//! replay's very first fetch is a seek, which no prefetch could have foreseen, and is kept apart.

use std::time::{Duration, Instant};

use segue::Segue;
use segue::format::Batch;
use segue::prefetch::PrefetchMode;
use segue::storage::TopicIdPartition;
use serde::Serialize;

use crate::console::{Console, Unit};
use crate::failure::Outcome;
use crate::text::{or_unknown, size, table};

/// What a Kafka consumer asks of one partition in one fetch, by default.
const FETCH_BYTES: usize = 1 << 20;

const MIB: f64 = (1 << 20) as f64;

pub const MODES: [PrefetchMode; 3] = [
    PrefetchMode::Off,
    PrefetchMode::Within,
    PrefetchMode::Across,
];

/// What to read, and how fast.
pub struct Replay {
    pub partition: TopicIdPartition,
    pub from: i64,
    /// It ends with the fetch that reaches this many bytes, or else with the log.
    pub bytes: u64,
    /// The consumer's own work after each fetch.
    pub pause: Duration,
}

/// One replay's figures. Loading the catalog is not part of them.
#[derive(Serialize)]
pub struct Measurement {
    mode: String,
    pub bytes: u64,
    seconds: f64,
    mib_per_second: f64,
    requests: u64,
    bytes_downloaded: u64,
    first_wait_ms: Option<f64>,
    pub border_waits: Waits,
    other_waits: Waits,
}

#[derive(Serialize)]
pub struct Waits {
    pub count: usize,
    median_ms: Option<f64>,
    p99_ms: Option<f64>,
    max_ms: Option<f64>,
}

impl Waits {
    fn of(mut waits: Vec<f64>) -> Self {
        waits.sort_by(f64::total_cmp);
        let percentile = |percent: usize| {
            let rank = (waits.len() * percent).div_ceil(100);
            waits.get(rank.checked_sub(1)?).copied()
        };
        Self {
            count: waits.len(),
            median_ms: percentile(50),
            p99_ms: percentile(99),
            max_ms: percentile(100),
        }
    }
}

impl Replay {
    /// Reads through `segue`, which must be new and in `mode`. `inspect` sees each batch, as part
    /// of the pause.
    pub async fn measure(
        &self,
        segue: Segue,
        mode: PrefetchMode,
        console: &Console,
        mut inspect: impl FnMut(&Batch) -> Outcome,
    ) -> Outcome<Measurement> {
        let log = segue.log_by_id(self.partition.clone()).await?;
        let end = log.view().await?.high_watermark;
        let segments = log.segments().await?;
        let segment_of = |batch: &Batch| {
            segments.partition_point(|segment| segment.start_offset() <= batch.base_offset())
        };
        let ahead = segments.iter().filter(|s| s.end_offset() >= self.from);
        let bar = console.bar(format_args!("prefetch {mode}"), Unit::Bytes);
        bar.set_length(ahead.map(|s| s.size()).sum::<u64>().min(self.bytes));

        let mut first = None;
        let mut borders = Vec::new();
        let mut others = Vec::new();
        let mut offset = self.from;
        let mut bytes = 0_u64;
        let mut last_segment = None::<usize>;
        let before = segue.bucket().stats();
        let began = Instant::now();
        while offset < end && bytes < self.bytes {
            let asked = Instant::now();
            let page = log.read(offset, FETCH_BYTES).await?;
            let wait = asked.elapsed().as_secs_f64() * 1000.0;
            let pause = tokio::time::sleep(self.pause);

            let Some(segment) = page.batches.first().map(segment_of) else {
                break;
            };
            match last_segment {
                None => first = Some(wait),
                Some(last) if last != segment => borders.push(wait),
                Some(_) => others.push(wait),
            }
            for batch in &page.batches {
                inspect(batch)?;
                bytes += batch.size() as u64;
            }
            (offset, last_segment) = (page.next_offset, page.batches.last().map(segment_of));
            bar.set_position(bytes);
            // Even a sleep of no length lasts until the timer's next tick.
            if !self.pause.is_zero() {
                pause.await;
            }
        }
        let after = segue.bucket().stats();
        let seconds = began.elapsed().as_secs_f64();
        Ok(Measurement {
            mode: mode.to_string(),
            bytes,
            seconds,
            mib_per_second: bytes as f64 / MIB / seconds,
            requests: after.requests - before.requests,
            bytes_downloaded: after.bytes_downloaded - before.bytes_downloaded,
            first_wait_ms: first,
            border_waits: Waits::of(borders),
            other_waits: Waits::of(others),
        })
    }
}

/// The measurements side by side, and how to read them.
pub fn report(measurements: &[Measurement]) -> String {
    let headings = [
        "PREFETCH",
        "BORDERS",
        "BORDER p50",
        "BORDER max",
        "OTHER p50",
        "OTHER p99",
        "MiB/s",
        "REQUESTS",
        "DOWNLOADED",
    ];
    let wait = |ms: Option<f64>| or_unknown(ms.map(|ms| format!("{ms:.1} ms")));
    let rows = measurements.iter().map(|measured| {
        [
            measured.mode.clone(),
            measured.border_waits.count.to_string(),
            wait(measured.border_waits.median_ms),
            wait(measured.border_waits.max_ms),
            wait(measured.other_waits.median_ms),
            wait(measured.other_waits.p99_ms),
            format!("{:.1}", measured.mib_per_second),
            measured.requests.to_string(),
            size(measured.bytes_downloaded),
        ]
    });
    let legend =
        "BORDER is the wait for the first fetch of each next segment; OTHER, for the rest.";
    format!("{}\n{legend}\n", table(headings, rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_waits_that_were_seen() {
        let waits = Waits::of(vec![9.0, 1.0, 2.0]);
        assert_eq!((waits.median_ms, waits.p99_ms), (Some(2.0), Some(9.0)));
        assert_eq!(Waits::of(Vec::new()).median_ms, None);
    }
}
