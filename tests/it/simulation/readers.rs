//! Readers by byte, by offset in the cold tier, and through the buffer.

use futures::TryStreamExt;
use segue::format::Batch;
use segue::{ErrorKind, RemoteStorageManager, Result};

use super::NAP_MS;
use super::world::Life;
use crate::buffer::steps;
use crate::support::KIB;
use crate::support::memory_log::{SKIPPED, WRONG};
use crate::support::segments::{Layout, Segment, content};

pub const BYTES: &str = "a read of bytes";

pub const EVENTS: &[&str] = &[
    "bytes read",
    "stream abandoned",
    "wrong hint",
    "not found",
    "remote page",
    "remote stream",
];

#[derive(Clone, Copy)]
pub enum ByteReader {
    /// Segment after segment, each in one stream.
    Whole,
    /// Opens a stream to the end, takes a little, and starts the next just before where it stopped.
    KafkaLike,
    /// Any range of any segment.
    Random,
}

struct Fetch<'a> {
    segment: &'a Segment,
    hint: Option<Segment>,
    start: u64,
    end: Option<u64>,
    /// The stream is dropped once it has given this many bytes.
    enough: u64,
}

impl<'a> Fetch<'a> {
    fn all_of(segment: &'a Segment, hint: Option<Segment>) -> Self {
        Self {
            segment,
            hint,
            start: 0,
            end: None,
            enough: u64::MAX,
        }
    }

    /// Checks each byte, and returns the position after the last.
    async fn run(&self, life: &Life<'_>) -> Result<u64> {
        let segment = self.segment;
        let run = &life.world.run;
        let end = self
            .end
            .map_or(segment.size(), |end| segment.size().min(end + 1));
        let fetch =
            life.stack
                .segue
                .fetch_log_segment(segment, self.hint.as_ref(), self.start, self.end);
        let mut stream = fetch.await?;
        let mut position = self.start;
        while let Some(piece) = stream.try_next().await? {
            let range = position..position + piece.len() as u64;
            assert!(
                range.end <= end && piece == content(segment, range.clone()),
                "{WRONG}: at {range:?} of {segment}, in a read up to {end}"
            );
            life.check_budgets();
            position = range.end;
            if position < end && position - self.start >= self.enough {
                run.note("stream abandoned", position as i64);
                return Ok(position);
            }
        }
        assert!(
            position == end,
            "{WRONG}: a stream of {segment} ended at {position}, not at {end}"
        );
        run.note("bytes read", position as i64);
        Ok(position)
    }
}

pub async fn read_bytes(life: &Life<'_>, reader: ByteReader) {
    let run = &life.world.run;
    let segments = &life.world.segments;
    let mut number = 0;
    let mut start = 0;
    while life.goes_on_after(2 * NAP_MS).await {
        let mut fetch = Fetch::all_of(&segments[number], any_hint(life, number));
        let size = fetch.segment.size();
        match reader {
            ByteReader::Whole => {}
            ByteReader::KafkaLike => (fetch.start, fetch.enough) = (start, 24 * KIB),
            ByteReader::Random => {
                fetch.start = run.pick(0..size);
                fetch.end = Some(fetch.start + run.pick(0..40 * KIB));
            }
        }
        match (life.attempt(BYTES, fetch.run(life)).await, reader) {
            (_, ByteReader::Random) => number = run.pick(0..segments.len()),
            (Some(position), _) if position < size => start = position - run.pick(0..KIB),
            (Some(_), _) => (number, start) = ((number + 1) % segments.len(), 0),
            (None, _) => {}
        }
    }
}

/// Mostly the next segment; else none, any other, one that is not stored or one of the wrong size.
fn any_hint(life: &Life<'_>, number: usize) -> Option<Segment> {
    let run = &life.world.run;
    let segments = &life.world.segments;
    let next = segments.get(number + 1).cloned();
    let wrong = match run.pick(0..10) {
        0 => return None,
        1 => run.choose(segments),
        2 => run.choose(&Layout::BOTH).segment(99, 50 * KIB),
        3 => run
            .choose(&Layout::BOTH)
            .segment(number as u32 + 1, 300 * KIB),
        _ => return next,
    };
    run.note("wrong hint", number as i64);
    Some(wrong)
}

pub async fn read_remote_log(life: &Life<'_>) {
    let run = &life.world.run;
    while life.goes_on_after(NAP_MS).await {
        let log = life.world.broker.now();
        if log.start < log.tiered {
            let offset = run.pick(log.start..log.tiered);
            life.attempt("a read of the remote log", read_remote(life, offset))
                .await;
        }
    }
}

/// Reads a page or a stream from `offset`, which is tiered.
async fn read_remote(life: &Life<'_>, offset: i64) -> Result<()> {
    use ErrorKind::{BelowStart, BeyondEnd, Diverged, Missing};
    let run = &life.world.run;
    let broker = &life.world.broker;
    let remote = &life.stack.remote;
    let since = broker.clock();
    let before = broker.now();
    let outcome = if run.chance(0.7) {
        remote
            .read(offset, steps::any_byte_limit(run))
            .await
            .map(|page| {
                broker.check_page(since, offset..page.next_offset, &page.batches);
                run.note("remote page", page.next_offset);
            })
    } else {
        stream_remote(life, offset).await.map(drop)
    };
    let now = broker.now();
    let forked = now.epoch() != before.epoch();
    let expired = offset < now.start;
    match outcome {
        Err(error) if forked && matches!(error.kind(), Diverged | BeyondEnd | BelowStart) => Ok(()),
        Err(error) if expired && matches!(error.kind(), BelowStart | BeyondEnd | Missing) => Ok(()),
        outcome => outcome,
    }
}

/// Checks what a stream gave, even if it then failed. Returns the offset after its last batch.
async fn stream_remote(life: &Life<'_>, offset: i64) -> Result<i64> {
    let since = life.world.broker.clock();
    let mut batches = Vec::new();
    let outcome = life.stack.remote.batches(offset).try_for_each(|batch| {
        batches.push(batch);
        std::future::ready(Ok(()))
    });
    let outcome = outcome.await;
    let end = batches.last().map_or(offset, Batch::next_offset);
    life.world.broker.check_page(since, offset..end, &batches);
    life.world.run.note("remote stream", end);
    outcome.map(|()| end)
}

pub async fn read_buffer(life: &Life<'_>) {
    let run = &life.world.run;
    let broker = &life.world.broker;
    let mut position = steps::any_position(run, &broker.now());
    while life.goes_on_after(NAP_MS).await {
        life.attempt(
            "a read of the buffer",
            steps::read(run, &life.stack, &mut position),
        )
        .await;
        if run.chance(0.15) {
            position = steps::any_position(run, &broker.now());
        }
    }
}

/// Reads all that there is, in each way. The log must have stopped changing.
pub async fn read_everything(life: &Life<'_>) {
    let run = &life.world.run;
    let log = life.world.broker.now();
    for (number, segment) in life.world.segments.iter().enumerate() {
        let fetch = Fetch::all_of(segment, any_hint(life, number));
        life.must(BYTES, fetch.run(life)).await;
    }
    if log.start < log.tiered {
        let end = life
            .must("a stream of the remote log", stream_remote(life, log.start))
            .await;
        let rest = log.between(end..log.tiered);
        assert!(rest.is_empty(), "{SKIPPED}: a stream ended before {rest:?}");
    }
    let mut position = log.history.position_at(log.start);
    while position.offset < log.end {
        life.must(
            "a read of the buffer",
            steps::read(run, &life.stack, &mut position),
        )
        .await;
    }
}
