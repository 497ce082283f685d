//! Tiers a log of JSON lines, applies retention to it, and reads it back from an offset.
//!
//! Run it with `cargo run --example json_lines`.

use std::error::Error;
use std::sync::Arc;

use segue::Segue;
use segue::broker::{RetentionPolicy, Tiers, TiersOptions};
use segue::format::{EpochHistory, Uuid};
use segue::log::ClosedSegment;
use segue::object_store::memory::InMemory;
use segue::storage::TopicIdPartition;
use serde_json::{Value, json};

const SEGMENTS: i64 = 10;
const LINES: i64 = 100;

/// A segment from `base` on. Its index is ours to design: a JSON list of offsets and positions.
fn segment(base: i64) -> Result<ClosedSegment, Box<dyn Error>> {
    let (mut lines, mut index) = (String::new(), Vec::new());
    for offset in base..base + LINES {
        if offset % 10 == 0 {
            index.push((offset, lines.len()));
        }
        lines += &format!("{}\n", json!({ "offset": offset, "event": "click" }));
    }
    let segment = ClosedSegment::bytes(lines, base..=base + LINES - 1);
    Ok(segment.opaque(-1, serde_json::to_vec(&index)?))
}

/// The position of a line at or before `offset`.
fn locate(index: &[u8], offset: i64) -> u64 {
    let index: Vec<(i64, u64)> = serde_json::from_slice(index).unwrap_or_default();
    index
        .iter()
        .rfind(|entry| entry.0 <= offset)
        .map_or(0, |entry| entry.1)
}

/// The offsets of the lines that it read, from 755 to the end.
pub async fn run() -> Result<Vec<i64>, Box<dyn Error>> {
    let segue = Segue::from_store(Arc::new(InMemory::new()))?;
    let tiers = Tiers::new(&segue, &TiersOptions::default())?;
    let clicks = tiers.partition(&TopicIdPartition::new(Uuid::random(), "clicks", 0)?);
    // A log with one writer has one epoch.
    clicks.lead(EpochHistory::new([(0, 0)])?);
    clicks.set_retention(RetentionPolicy::default().max_bytes(16 << 10));
    for number in 0..SEGMENTS {
        clicks.segment_closed(segment(number * LINES)?)?;
    }
    clicks
        .status()
        .wait_for(|status| status.lag_segments == 0)
        .await?;

    let (log, mut offset, mut read) = (clicks.log(), 755, Vec::new());
    while let Some(fetched) = log.fetch(offset, |index| locate(index, offset)).await? {
        let bytes = fetched.bytes.into_bytes().await?;
        for line in serde_json::Deserializer::from_slice(&bytes).into_iter::<Value>() {
            let at = line?["offset"].as_i64().ok_or("a line has no offset")?;
            read.extend(fetched.offsets.contains(&at).then_some(at));
        }
        offset = fetched.offsets.end;
    }
    println!(
        "the log starts at {}; read {} lines",
        log.view().await?.start,
        read.len()
    );
    tiers.stop().await;
    Ok(read)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    run().await.map(drop)
}
