//! Tiers a log of JSON lines, applies retention to it, and reads it back from an offset.
//!
//! Run it with `cargo run --example json_lines`.

use std::error::Error;
use std::sync::Arc;

use futures::TryStreamExt;
use segue::broker::{RetentionPolicy, Tiers, TiersOptions};
use segue::format::{Entry, EpochHistory, RecordFormat, Uuid};
use segue::log::ClosedSegment;
use segue::object_store::memory::InMemory;
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Segue};
use serde::Deserialize;
use serde_json::json;

const SEGMENTS: i64 = 10;
const LINES: i64 = 100;

#[derive(Deserialize)]
struct Line {
    offset: i64,
}

struct JsonLines;

impl RecordFormat for JsonLines {
    fn name(&self) -> &str {
        "json-lines"
    }

    fn entry(&self, bytes: &[u8]) -> segue::Result<Option<Entry>> {
        let Some(end) = bytes.iter().position(|byte| *byte == b'\n') else {
            return Ok(None);
        };
        let Line { offset } = serde_json::from_slice(&bytes[..end])
            .map_err(|error| segue::Error::new(ErrorKind::Corrupt, error.to_string()))?;
        Ok(Some(Entry::new(end + 1, offset..=offset)))
    }
}

fn segment(base: i64) -> ClosedSegment {
    let line = |offset| format!("{}\n", json!({ "offset": offset, "event": "click" }));
    let lines: String = (base..base + LINES).map(line).collect();
    ClosedSegment::bytes(lines, base..=base + LINES - 1)
}

/// The offsets of the lines that it read, from 755 to the end.
pub async fn run() -> Result<Vec<i64>, Box<dyn Error>> {
    let segue = Segue::from_store(Arc::new(InMemory::new()))?.format(&JsonLines);
    let tiers = Tiers::new(&segue, &TiersOptions::default())?;
    let clicks = tiers.partition(&TopicIdPartition::new(Uuid::random(), "clicks", 0)?);
    // A log with one writer has one epoch.
    clicks.lead(EpochHistory::new([(0, 0)])?);
    clicks.set_retention(RetentionPolicy::default().max_bytes(16 << 10));
    for number in 0..SEGMENTS {
        clicks.segment_closed(segment(number * LINES))?;
    }
    clicks
        .status()
        .wait_for(|status| status.lag_segments == 0)
        .await?;

    let log = clicks.log();
    let mut read = Vec::new();
    let mut lines = log.batches(755);
    while let Some(line) = lines.try_next().await? {
        read.push(serde_json::from_slice::<Line>(line.bytes())?.offset);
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
