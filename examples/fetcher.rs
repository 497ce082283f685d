//! Reads ahead across objects that another program wrote, in a format and under keys of its own.
//!
//! Run it with `cargo run --example fetcher --no-default-features`.

use std::error::Error;
use std::sync::Arc;

use segue::futures::TryStreamExt;
use segue::object_store::memory::InMemory;
use segue::object_store::{ObjectStoreExt, path::Path};
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{Bucket, StoreOptions};
use segue::{RemoteLogSegmentMetadata, RemoteStorageManager};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // Any `ObjectStore` will do. For S3, use `Bucket::open("s3://bucket/prefix", ..)` below.
    let store = Arc::new(InMemory::new());
    let mut segments = Vec::new();
    let mut written = Vec::new();
    for day in 1..=5 {
        let key = format!("journal/day-{day}.txt");
        let text = format!("an entry of day {day}\n").repeat(100_000);
        written.extend_from_slice(text.as_bytes());
        // A key and a size are all that segue needs to know of an object.
        segments.push(RemoteLogSegmentMetadata::plain(&key, text.len() as u64));
        store.put(&Path::parse(&key)?, text.into()).await?;
    }

    let bucket = Bucket::from_store(store, &StoreOptions::default())?;
    let options = PrefetchOptions::default().memory(16 << 20);
    let fetcher = Prefetcher::new(Arc::new(bucket), &options)?;

    let mut read = Vec::new();
    for (number, segment) in segments.iter().enumerate() {
        // Naming the next segment lets its download begin before this one ends.
        let next = segments.get(number + 1);
        let mut stream = fetcher.fetch_log_segment(segment, next, 0, None).await?;
        while let Some(piece) = stream.try_next().await? {
            read.extend_from_slice(&piece);
        }
        println!("read {segment}: {} bytes", segment.size());
    }
    assert!(read == written, "the bytes differ from those written");

    let stats = fetcher.stats();
    println!(
        "all {} bytes are right; {} were requested ahead of the reader; {} requests in all",
        read.len(),
        stats.bytes_used,
        stats.requests
    );
    Ok(())
}
