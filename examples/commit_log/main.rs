//! Tiers a log of the `commitlog` crate, deletes its local files, and feeds two replicas from offset 0 to a moving tip.
//! `tiering.rs` has the code for segue.
//!
//! Run it with `cargo run --example commit_log`.

mod local;
mod tiering;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use commitlog::message::HEADER_SIZE;
use segue::format::{Position, Uuid};
use segue::log::ClosedSegment;
use segue::replication::ReadBuffer;
use segue::storage::TopicIdPartition;

use self::local::Local;

/// Messages that are written before the replicas start.
const BACKLOG: i64 = 3000;
/// Messages in all.
pub const MESSAGES: i64 = 5000;

/// What the message at `offset` holds.
pub fn payload(offset: i64) -> String {
    format!("order {offset}")
}

async fn replicate(buffer: ReadBuffer) -> segue::Result<Vec<String>> {
    let mut position = Position::at(0);
    let mut payloads = Vec::new();
    while position.offset < MESSAGES {
        buffer.wait(position).await?;
        let delivery = buffer.read(position, 4 << 10).await?;
        for message in &delivery.batches {
            payloads.push(String::from_utf8_lossy(&message.bytes()[HEADER_SIZE..]).into_owned());
        }
        position = delivery.next;
    }
    Ok(payloads)
}

/// Returns what each replica received.
pub async fn run(folder: &Path) -> Result<[Vec<String>; 2], Box<dyn Error>> {
    let store = folder.join("bucket");
    let id = Uuid::random();
    std::fs::create_dir(&store)?;
    let local = Local::create(folder.join("log"), TopicIdPartition::new(id, "orders", 0)?)?;
    let local = Arc::new(local);
    let (tiers, orders, buffer) = tiering::start(&store.to_string_lossy(), local.clone()).await?;
    let write = async |offsets: std::ops::Range<i64>| -> Result<(), Box<dyn Error>> {
        local.append(offsets.map(payload))?;
        for (file, offsets) in local.closed_segments()? {
            orders.segment_closed(ClosedSegment::file(file, offsets.start..=offsets.end - 1))?;
            let mut status = orders.status();
            status
                .wait_for(|s| s.deletable_below >= offsets.end)
                .await?;
            local.delete_below(offsets.end)?;
        }
        Ok(())
    };

    write(0..BACKLOG).await?;
    let replicas = [(); 2].map(|()| tokio::spawn(replicate(buffer.clone())));
    for tip in (BACKLOG..MESSAGES).step_by(100) {
        write(tip..tip + 100).await?;
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let [first, second] = replicas;
    let received = [first.await??, second.await??];
    println!(
        "the replicas have {} and {} messages; the disk has offsets {:?}",
        received[0].len(),
        received[1].len(),
        local.offsets()
    );
    tiers.stop().await;
    Ok(received)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    run(tempfile::tempdir()?.path()).await.map(drop)
}
