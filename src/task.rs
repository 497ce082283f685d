//! Tasks that do not depend on their caller being polled, and stop when their owner is dropped.
//!
//! A host may keep a future or a stream and stop polling it. So whatever holds or queues for a lock or
//! a permit that others need runs in a task.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{Error, ErrorKind, Result};

/// A task's result, whatever its type. tokio's code is compiled again for each type of task, so all are of one.
type Erased = Box<dyn Any + Send>;

/// Spawns tasks that stop when it is dropped. A task must therefore not own its `Tasks`.
#[derive(Debug, Default)]
pub(crate) struct Tasks(CancellationToken);

impl Tasks {
    /// Starts `work` now. The future that this returns may be dropped without stopping it.
    pub(crate) fn spawn<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.spawn_erased(erased(work));
        task.map(restored)
    }

    fn spawn_erased(
        &self,
        work: BoxFuture<'static, Result<Erased>>,
    ) -> BoxFuture<'static, Result<Erased>> {
        let work = self.0.clone().run_until_cancelled_owned(catch_panic(work));
        let task = joined(tokio::spawn(work));
        Box::pin(task.map(|outcome| outcome?.unwrap_or_else(|| Err(stopped()))))
    }

    /// Starts `work`, whose outcome nobody awaits.
    pub(crate) fn detach(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        drop(self.spawn(work));
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Runs `work` in a task, which goes on while this future is not polled and stops when it is dropped.
pub(crate) async fn in_task<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let task = tokio::spawn(erased(work).in_current_span());
    restored(joined(AbortOnDropHandle::new(task)).await?)
}

/// A lock that only tasks wait for and hold. Clones are handles on one value.
#[derive(Default)]
pub(crate) struct TaskLock<T>(Arc<Mutex<T>>);

impl<T: Send + 'static> TaskLock<T> {
    /// Runs `work` [in a task](in_task), once that has the lock.
    pub(crate) async fn with<R, F>(
        &self,
        work: impl FnOnce(OwnedMutexGuard<T>) -> F + Send + 'static,
    ) -> Result<R>
    where
        R: Send + 'static,
        F: Future<Output = Result<R>> + Send,
    {
        let locked = self.0.clone().lock_owned();
        in_task(async move { work(locked.await).await }).await
    }

    /// Looks at the value with no task, unless it is locked.
    pub(crate) fn peek<R>(&self, read: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        read(&*self.0.try_lock().ok()?)
    }
}

impl<T> Clone for TaskLock<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Turns a panic in `work` into an error, so that its waiters see the failure.
pub(crate) async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = AssertUnwindSafe(work).catch_unwind().await;
    outcome.unwrap_or_else(|panic| Err(panicked(&*panic)))
}

/// Runs file I/O off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let work: Box<dyn FnOnce() -> _ + Send> = Box::new(|| work().map(erase));
    restored(joined(tokio::task::spawn_blocking(work)).await?)
}

fn erase<T: Send + 'static>(value: T) -> Erased {
    Box::new(value)
}

fn erased<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> BoxFuture<'static, Result<Erased>> {
    Box::pin(work.map(|outcome| outcome.map(erase)))
}

fn restored<T: 'static>(outcome: Result<Erased>) -> Result<T> {
    outcome?
        .downcast()
        .map(|value| *value)
        .map_err(|_| stopped())
}

async fn joined<T>(task: impl Future<Output = Result<T, JoinError>>) -> Result<T> {
    task.await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => panicked(&*panic),
        Err(_) => stopped(),
    })
}

fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    let message = format!("a task panicked: {}", text.unwrap_or("no message"));
    Error::new(ErrorKind::Internal, message)
}

pub(crate) fn stopped() -> Error {
    let message = "background work was stopped: its owner was dropped or its runtime shut down";
    Error::new(ErrorKind::Internal, message)
}
