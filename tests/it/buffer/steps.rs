//! The random steps of a log's writer, its tiering and its readers. Each read is checked against
//! the states that the [`MemoryLog`] went through while it ran.

use segue::format::{Batch, Position};
use segue::replication::Delivery;
use segue::{ErrorKind, Result};

use super::seeds::Run;
use super::stack::Stack;
use crate::support::memory_log::{MemoryLog, Moment, SKIPPED, WRONG};

pub const OVER_BUDGET: &str = "THE BUDGET WAS EXCEEDED";
pub const ENDLESS: &str = "AN OPERATION NEVER ENDED";

/// What these steps note, and so must all happen over enough seeds.
pub const EVENTS: &[&str] = &[
    "append",
    "gap",
    "announced fork",
    "unannounced fork",
    "fork in the cold tier",
    "resize",
    "upload",
    "local deletion",
    "segments deleted",
    "read with the buffer off",
    "read inside coverage",
    "read below coverage",
    "cold read",
    "hot read",
    "caught up",
    "diverged",
    "lost to retention",
];

/// Off, less than a batch, a few batches, and the whole log.
const CAPACITIES: [u64; 5] = [0, 1, 600, 2000, 1 << 20];
const BYTE_LIMITS: [usize; 4] = [1, 300, 700, 1 << 20];
const MOST_RECORDS: i64 = 3;

/// Above what a batch of [`MOST_RECORDS`] costs the buffer.
const BATCH_COST: u64 = 320;

pub fn any_capacity(run: &Run) -> u64 {
    run.choose(&CAPACITIES)
}

pub fn any_byte_limit(run: &Run) -> usize {
    run.choose(&BYTE_LIMITS)
}

/// A position on the live branch, which may be inside a batch.
pub fn any_position(run: &Run, log: &Moment) -> Position {
    let offset = run.choose(&[log.start, log.end, run.pick(log.start..=log.end)]);
    log.history.position_at(offset)
}

/// Appends, forks or resizes.
pub async fn write(run: &Run, stack: &Stack) {
    let log = stack.broker.now();
    match run.pick(0..10) {
        0 => {
            stack.broker.skip(run.pick(1..=4));
            run.note("gap", log.end);
        }
        1 => {
            stack.resize(any_capacity(run));
            run.note("resize", stack.capacity.get() as i64);
        }
        2 | 3 => {
            let deepest = if run.chance(0.3) {
                log.start
            } else {
                log.start.max(log.end - 6)
            };
            fork(run, stack, log.border(run.pick(deepest..=log.end))).await;
        }
        _ => {
            stack
                .broker
                .append(run.pick(1..=4), run.pick(1..=MOST_RECORDS));
            run.note("append", log.end);
        }
    }
}

async fn fork(run: &Run, stack: &Stack, offset: i64) {
    if offset < stack.broker.now().local_start {
        run.note("fork in the cold tier", offset);
    }
    if run.chance(0.5) {
        stack.fork(offset);
        run.note("unannounced fork", offset);
    } else {
        let _truncation = stack.buffer.truncation(offset);
        run.nap(4).await;
        stack.fork(offset);
        run.note("announced fork", offset);
        run.nap(4).await;
    }
}

/// Applies retention, or uploads a segment and perhaps deletes local ones.
pub async fn tier(run: &Run, stack: &Stack) -> Result<()> {
    let log = stack.broker.now();
    if run.chance(0.25) {
        let start = log.border(run.pick(log.start..=log.local_start));
        run.note("retention", start);
        if stack.retain_from(start).await? > 0 {
            run.note("segments deleted", start);
        }
        return Ok(());
    }
    let end = log.border(log.end.min(log.tiered + run.pick(4..=16_i64)));
    if !log.between(log.tiered..end).is_empty() {
        stack.tier(end).await?;
        run.note("upload", end);
    }
    let log = stack.broker.now();
    if log.local_start < log.tiered && run.chance(0.8) {
        stack.broker.delete_locally(log.tiered);
        run.note("local deletion", log.tiered);
    }
    Ok(())
}

/// Reads through the buffer and moves `position` on, or to somewhere new if the log says that it
/// cannot go on. Returns the errors that no state of the log explains.
pub async fn read(run: &Run, stack: &Stack, position: &mut Position) -> Result<()> {
    let offset = position.offset;
    let max_bytes = any_byte_limit(run);
    let since = stack.broker.clock();
    let coverage = stack.buffer.coverage();
    let outcome = stack.buffer.read(*position, max_bytes).await;
    let log = stack.broker.now();
    let delivery = match outcome {
        Ok(delivery) => delivery,
        Err(error) => {
            let explained = match error.kind() {
                ErrorKind::Diverged if !log.leads_to(*position) => "diverged",
                ErrorKind::BelowStart if offset < log.start => "lost to retention",
                _ => return Err(error.context(format_args!("a read at {position}"))),
            };
            assert!(
                error.offsets().is_some(),
                "{SKIPPED}: no range is in {error:?}"
            );
            run.note(explained, offset);
            *position = any_position(run, &log);
            return Ok(());
        }
    };
    check_delivery(&stack.broker, since, *position, &delivery);
    let bytes: usize = delivery.batches.iter().map(Batch::size).sum();
    assert!(
        bytes <= max_bytes || delivery.batches.len() == 1,
        "{OVER_BUDGET}: a read of {max_bytes} bytes gave {bytes}"
    );
    check_capacity(stack);

    let kind = match coverage {
        _ if delivery.next == *position => "caught up",
        _ if stack.capacity.get() == 0 => "read with the buffer off",
        Some(covered) if covered.contains(&offset) => "read inside coverage",
        Some(covered) if offset < covered.start => "read below coverage",
        _ if offset < delivery.view.local_start => "cold read",
        _ => "hot read",
    };
    run.note(kind, delivery.next.offset);
    *position = delivery.next;
    Ok(())
}

/// One moment must account for all of a delivery: its batches, its view and both positions.
fn check_delivery(broker: &MemoryLog, since: usize, from: Position, delivery: &Delivery) {
    let offsets = from.offset..delivery.next.offset;
    broker.check_page(since, offsets.clone(), &delivery.batches);
    let accounts = |log: &Moment| {
        log.leads_to(from)
            && log.leads_to(delivery.next)
            && log.start <= from.offset
            && log.between(offsets.clone()) == delivery.batches.as_slice()
            && (!offsets.is_empty() || from.offset == log.end)
            && (&log.history, log.end) == (&delivery.view.history, delivery.view.high_watermark)
    };
    assert!(
        broker.find(since, accounts).is_some(),
        "{WRONG}: at no moment of the read did {from} lead to {delivery:?}"
    );
}

pub fn check_capacity(stack: &Stack) {
    let size = stack.buffer.size();
    let capacity = stack.capacity.get();
    let allowed = if capacity == 0 {
        0
    } else {
        capacity + BATCH_COST
    };
    assert!(
        size <= allowed,
        "{OVER_BUDGET}: a buffer of {capacity} bytes holds {size}"
    );
}
