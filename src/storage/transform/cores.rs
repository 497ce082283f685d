//! Limits how much is decoded at once. Decoding is all CPU, so more threads than cores would only
//! take memory.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Result;
use crate::task::{blocking, in_task, stopped};

/// A permit for each core, shared by a bucket's readers.
#[derive(Debug, Clone)]
pub(super) struct Cores(Arc<Semaphore>);

impl Cores {
    pub(super) fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self(Arc::new(Semaphore::new(cores)))
    }

    /// Runs `work` off the async threads, once a core is free.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let start = |permit: OwnedSemaphorePermit| {
            blocking(move || {
                let _permit = permit;
                work()
            })
        };
        if let Ok(permit) = self.0.clone().try_acquire_owned() {
            return start(permit).await;
        }
        let permit = self.0.clone().acquire_owned();
        in_task(async move { start(permit.await.map_err(|_| stopped())?).await }).await
    }
}
