//! The usual ways to read a log from S3, straight on `object_store`.
//!
//! Each knows the whole read in advance and serves one reader. Ranges are downloaded by tasks of
//! their own, so they go on while the reader is busy, and as many are held as fit the memory.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use crate::support::log::Log;
use crate::support::stage::{BUCKET, CREDENTIAL, REGION};
use crate::support::{Error, Result, child};

/// Set by hand to about the 95th percentile of S3's time to a first byte.
const HEDGE_AFTER: Duration = Duration::from_millis(60);

/// The bytes of a log, in order.
pub type Pieces = BoxStream<'static, Result<Bytes>>;

/// A client for the server.
pub fn open() -> Result<AmazonS3> {
    let builder = AmazonS3Builder::new()
        .with_endpoint(child::endpoint()?)
        .with_allow_http(true)
        .with_region(REGION)
        .with_bucket_name(BUCKET)
        .with_access_key_id(CREDENTIAL)
        .with_secret_access_key(CREDENTIAL);
    Ok(builder.build()?)
}

/// One streaming GET for each segment, one after another.
pub fn streaming(store: AmazonS3, log: Log) -> Pieces {
    let open = move |segment: u64| {
        let store = store.clone();
        let path = Path::from(log.key(segment));
        async move { store.get(&path).await.map(|object| object.into_stream()) }
    };
    let bodies = stream::iter(0..log.segments).then(open);
    bodies.try_flatten().err_into::<Error>().boxed()
}

/// A way to read by parallel ranges.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ranged {
    /// It starts on a segment when the one before has been read.
    Inside,
    /// It keeps its window full over all segments.
    Pipeline,
    /// The same, and races a second request against one whose first byte is late.
    Hedged,
}

impl Ranged {
    /// Reads `log` in requests of `request` bytes, with `memory` bytes of them at once.
    pub fn read(self, store: AmazonS3, log: Log, request: u64, memory: u64) -> Pieces {
        let depth = (memory / request) as usize;
        let pipeline = move |segments: Range<u64>| {
            let store = store.clone();
            let start = move |(path, range): (Path, Range<u64>)| {
                let task = tokio::spawn(self.download(store.clone(), path, range));
                async move { task.await? }
            };
            stream::iter(ranges(log, segments, request))
                .map(start)
                .buffered(depth)
        };
        match self {
            Self::Inside => stream::iter(0..log.segments)
                .flat_map(move |segment| pipeline(segment..segment + 1))
                .boxed(),
            Self::Pipeline | Self::Hedged => pipeline(0..log.segments).boxed(),
        }
    }

    async fn download(self, store: AmazonS3, path: Path, range: Range<u64>) -> Result<Bytes> {
        let options = GetOptions::new().with_range(Some(range));
        let first = store.get_opts(&path, options.clone());
        let second = async {
            tokio::time::sleep(HEDGE_AFTER).await;
            store.get_opts(&path, options.clone()).await
        };
        let response = tokio::select! {
            response = first => response?,
            response = second, if self == Self::Hedged => response?,
        };
        Ok(response.bytes().await?)
    }
}

impl fmt::Display for Ranged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inside => f.write_str("Parallel ranges inside a segment"),
            Self::Pipeline => f.write_str("Fixed pipeline across segments"),
            Self::Hedged => write!(f, "Fixed pipeline hedged at {HEDGE_AFTER:?}"),
        }
    }
}

fn ranges(log: Log, segments: Range<u64>, request: u64) -> Vec<(Path, Range<u64>)> {
    let mut all = Vec::new();
    for segment in segments {
        let path = Path::from(log.key(segment));
        for start in (0..log.segment_bytes).step_by(request as usize) {
            all.push((path.clone(), start..log.segment_bytes.min(start + request)));
        }
    }
    all
}
