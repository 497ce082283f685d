//! A folder whose reads take as long as S3's: a late first byte, and then a paced body.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use rand_distr::{Distribution, Exp1, StandardNormal};
use tokio::time::{Instant, sleep_until};

use crate::failure::{Failure, Outcome};

/// The time to the first byte is lognormal. These figures are those of the benchmarks' model of S3.
const MEDIAN_MS: f64 = 26.0;
const SIGMA: f64 = 0.4;

/// This share of requests waits longer still, by an exponential time with this mean.
const TAIL_SHARE: f64 = 0.03;
const TAIL_MEAN_MS: f64 = 75.0;

const BODY_MIB_PER_SECOND: f64 = 90.0;

/// At the body's rate, a piece takes a little more than a tick of the timer.
const PIECE: u64 = 128 << 10;

pub fn description() -> String {
    format!(
        "S3's latency is simulated: a first byte after a median of {MEDIAN_MS} ms (lognormal, \
         sigma {SIGMA}),\n{:.0}% of requests later by a mean of {TAIL_MEAN_MS} ms, and \
         {BODY_MIB_PER_SECOND} MiB/s for each body.",
        TAIL_SHARE * 100.0
    )
}

#[derive(Debug)]
pub struct SimulatedS3(Arc<LocalFileSystem>);

impl SimulatedS3 {
    pub fn over(folder: &std::path::Path) -> Outcome<Self> {
        match LocalFileSystem::new_with_prefix(folder) {
            Ok(files) => Ok(Self(Arc::new(files))),
            Err(error) => Err(Failure::Failed(format!(
                "cannot open {}: {error}",
                folder.display()
            ))),
        }
    }

    /// Each piece comes when its last byte would have. It is read only if it is asked for, since a
    /// caller may drop a body long before its end.
    fn body(&self, path: &Path, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        let files = self.0.clone();
        let path = path.clone();
        let began = Instant::now();
        let Range { start: first, end } = range;
        let pieces = stream::iter(range.step_by(PIECE as usize)).then(move |start| {
            let files = files.clone();
            let path = path.clone();
            let end = end.min(start + PIECE);
            async move {
                let piece = files.get_range(&path, start..end).await;
                let mib = (end - first) as f64 / f64::from(1 << 20);
                sleep_until(began + Duration::from_secs_f64(mib / BODY_MIB_PER_SECOND)).await;
                piece
            }
        });
        pieces.boxed()
    }
}

fn time_to_first_byte() -> Duration {
    let normal: f64 = StandardNormal.sample(&mut rand::rng());
    let mut milliseconds = MEDIAN_MS * (SIGMA * normal).exp();
    if rand::random_bool(TAIL_SHARE) {
        let exponential: f64 = Exp1.sample(&mut rand::rng());
        milliseconds += TAIL_MEAN_MS * exponential;
    }
    Duration::from_secs_f64(milliseconds / 1000.0)
}

#[async_trait]
impl ObjectStore for SimulatedS3 {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let first_byte = Instant::now() + time_to_first_byte();
        let answer = self.0.get_opts(path, options).await;
        sleep_until(first_byte).await;
        let mut answer = answer?;
        answer.payload = GetResultPayload::Stream(self.body(path, answer.range.clone()));
        Ok(answer)
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.0.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.0.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.0.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}

impl fmt::Display for SimulatedS3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the simulated S3")
    }
}
