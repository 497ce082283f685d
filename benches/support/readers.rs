//! Readers that have only `next_meta` to go on, or a catalog. They check every byte and keep none.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use segue::prefetch::PrefetchOptions;
use segue::storage::IndexType;
use segue::{ErrorKind, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream, Segue};
use serde::{Deserialize, Serialize};

use super::child::{self, Meter};
use super::log::{HostFormat, Log};
use super::run::{Run, Runs, Spread};
use super::{KIB, MIB, Result};

/// What a consumer takes in one fetch: Kafka's default `max.partition.fetch.bytes`.
pub const FETCH: u64 = MIB;

/// A fetch starts at an index entry, which is up to a batch and an index interval too early.
pub const STEP_BACK: RangeInclusive<u64> = (4 * KIB)..=(20 * KIB);

/// A consumer that could keep up with two of S3's connections.
pub const PAUSE: Duration = Duration::from_millis(5);

/// The size of the segments that a [`Paced`] reader walks.
pub const PACED_SEGMENT: u64 = 16 * MIB;

/// A log and the metadata of its segments.
#[derive(Debug, Clone)]
pub struct Source {
    pub log: Log,
    segments: Vec<RemoteLogSegmentMetadata>,
}

impl Source {
    /// Makes no request.
    pub fn new(log: Log) -> Result<Self> {
        Ok(Self {
            log,
            segments: log.metadata()?,
        })
    }

    /// Opens a segment at `start`, for `length` bytes or with an open end.
    pub async fn fetch(
        &self,
        segue: &Segue,
        segment: u64,
        start: u64,
        length: Option<u64>,
    ) -> Result<Fetch> {
        let index = segment as usize;
        let meta = &self.segments[index];
        let next = self.segments.get(index + 1);
        let end = length.map(|length| start + length);
        let last = end.map(|end| end - 1);
        Ok(Fetch {
            stream: segue.fetch_log_segment(meta, next, start, last).await?,
            log: self.log,
            base: segment * self.log.segment_bytes,
            position: start,
            end: end.unwrap_or(self.log.segment_bytes),
        })
    }

    /// Reads what Kafka reads before a segment's first byte, one index after another.
    pub async fn fetch_indexes(&self, segue: &Segue, segment: u64) -> Result<()> {
        let meta = &self.segments[segment as usize];
        for index in [
            IndexType::Offset,
            IndexType::Timestamp,
            IndexType::Transaction,
        ] {
            match segue.fetch_index(meta, index).await {
                Ok(_) => {}
                Err(error)
                    if index == IndexType::Transaction && error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// An open stream over part of a segment.
#[derive(Debug)]
pub struct Fetch {
    stream: SegmentStream,
    log: Log,
    /// Where the segment begins in the log. The other positions are within the segment.
    base: u64,
    position: u64,
    end: u64,
}

impl Fetch {
    /// Takes pieces until they reach `goal`. Returns the part of the time that went on checking.
    pub async fn take_until(&mut self, goal: u64) -> Result<Duration> {
        let mut checking = Duration::ZERO;
        // At its end, the stream is asked once more to see that it does end.
        while self.position < goal || self.position >= self.end {
            let Some(piece) = self.stream.try_next().await? else {
                if self.position == self.end {
                    break;
                }
                let name = self.log.name();
                let at = self.position;
                let end = self.end;
                return Err(format!("{name}: a stream ended at {at} and not at {end}").into());
            };
            let began = Instant::now();
            self.log.check(self.base + self.position, &piece)?;
            self.position += piece.len() as u64;
            checking += began.elapsed();
        }
        Ok(checking)
    }

    /// Takes the rest.
    pub async fn finish(mut self) -> Result<()> {
        self.take_until(self.end).await.map(drop)
    }
}

/// How a log is walked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reader {
    /// One stream for each segment.
    Whole,
    /// Indexes first, then a new open-ended stream for each fetch, from a little before the last
    /// one's end.
    Kafka,
    /// Checked pages by offset from a `RemoteLog`, in Kafka's format.
    Pages,
    /// The same in a host's format.
    HostPages,
}

impl Reader {
    pub const BY_BYTE: [Self; 2] = [Self::Whole, Self::Kafka];
    pub const BY_OFFSET: [Self; 2] = [Self::Pages, Self::HostPages];

    /// Reads all of a log with a pause after each fetch, and returns each fetch's wait in ms.
    pub async fn walk(self, segue: &Segue, source: &Source, pause: Duration) -> Result<Vec<f64>> {
        if Self::BY_OFFSET.contains(&self) {
            return read_pages(segue, source.log, pause).await;
        }
        let size = source.log.segment_bytes;
        let mut rng = StdRng::seed_from_u64(0);
        let mut waits = Vec::new();
        for segment in 0..source.log.segments {
            let mut open: Option<Fetch> = None;
            for start in (0..size).step_by(FETCH as usize) {
                let from = start.saturating_sub(rng.random_range(STEP_BACK));
                let began = Instant::now();
                if self == Self::Kafka && start == 0 {
                    source.fetch_indexes(segue, segment).await?;
                }
                let mut fetch = match open.take() {
                    Some(fetch) => fetch,
                    None => source.fetch(segue, segment, from, None).await?,
                };
                let checking = fetch.take_until(size.min(start + FETCH)).await?;
                waits.push(millis(began.elapsed().saturating_sub(checking)));
                open = (self == Self::Whole).then_some(fetch);
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
            }
        }
        Ok(waits)
    }
}

async fn read_pages(segue: &Segue, log: Log, pause: Duration) -> Result<Vec<f64>> {
    let mut remote = segue.log_by_id(log.id()?).await?;
    if log.is_hosts {
        remote = remote.format(&HostFormat);
    }
    let mut offset = 0;
    let mut position = 0;
    let mut waits = Vec::new();
    while offset < log.end_offset() {
        let began = Instant::now();
        let page = remote.read(offset, FETCH as usize).await?;
        waits.push(millis(began.elapsed()));
        for batch in &page.batches {
            log.check(position, batch.bytes())?;
            position += batch.size() as u64;
        }
        offset = page.next_offset;
        tokio::time::sleep(pause).await;
    }
    log.check_length(position).map(|()| waits)
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Whole => "whole",
            Self::Kafka => "kafka",
            Self::Pages => "pages",
            Self::HostPages => "host-pages",
        })
    }
}

/// `duration` in milliseconds.
pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// The job of one reader that pauses after each fetch, with the default budget and cold manifests.
#[derive(Debug, Serialize, Deserialize)]
pub struct Paced {
    pub log: Log,
    pub reader: Reader,
    /// A `PrefetchMode`, by name.
    pub mode: String,
}

impl Paced {
    /// A log with this many borders.
    pub fn log(borders: u64) -> Log {
        Log::linked(borders + 1, PACED_SEGMENT)
    }

    /// Its samples are the waits of all fetches, in order.
    pub async fn measure(self) -> Result<Run> {
        let options = PrefetchOptions::default().mode(self.mode.parse()?);
        let segue = child::open(options).await?;
        let source = Source::new(self.log)?;
        let meter = Meter::start()?;
        let waits = self.reader.walk(&segue, &source, PAUSE).await?;
        meter.stop(self.log.bytes(), waits)
    }
}

/// The waits of [`Paced`] runs, pooled. A run's cold first fetch is in neither part.
#[derive(Debug)]
pub struct Waits {
    /// The first fetch of each segment.
    pub borders: Spread,
    pub others: Spread,
}

impl Waits {
    /// Fetches in each segment.
    pub const PER_SEGMENT: usize = (PACED_SEGMENT / FETCH) as usize;

    /// Parts the samples of `runs`.
    pub fn of(runs: &Runs) -> Self {
        let mut borders = Vec::new();
        let mut others = Vec::new();
        for run in &runs.0 {
            for (number, wait) in run.samples.iter().enumerate().skip(1) {
                if number.is_multiple_of(Self::PER_SEGMENT) {
                    borders.push(*wait);
                } else {
                    others.push(*wait);
                }
            }
        }
        Self {
            borders: Spread::of(borders),
            others: Spread::of(others),
        }
    }
}
