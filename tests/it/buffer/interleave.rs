//! Takes out the two things that make a run on paused time differ from the last: the order in which
//! tokio's `watch` wakes its waiters, which is random, and the time that file I/O takes.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Builder;

/// A waker that notes whether its future has been woken since it was last polled.
#[derive(Default)]
struct Signal {
    asleep: AtomicBool,
    outer: AtomicWaker,
}

impl Signal {
    fn poll<F: Future + ?Sized>(self: &Arc<Self>, work: Pin<&mut F>) -> Poll<F::Output> {
        self.asleep.store(true, SeqCst);
        work.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.asleep.store(false, SeqCst);
        self.outer.wake();
    }
}

/// Runs all of `actors` to their end. Those that have been woken are polled in the order given, and
/// no others, so a lost wake-up still shows as a hang.
pub async fn interleave(actors: Vec<LocalBoxFuture<'_, ()>>) {
    let with_signal = |actor| (Arc::new(Signal::default()), actor);
    let mut actors: Vec<(Arc<Signal>, LocalBoxFuture<'_, ()>)> =
        actors.into_iter().map(with_signal).collect();
    poll_fn(|cx| {
        actors.retain_mut(|(signal, actor)| {
            signal.outer.register(cx.waker());
            signal.asleep.load(SeqCst) || signal.poll(actor.as_mut()).is_pending()
        });
        if actors.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}

/// Runs `work` on paused time. File I/O, of whichever task, happens when all else waits, and nothing
/// else runs until it is done.
///
/// The one blocking thread ends when it has no job, so tokio names a new one for each run of jobs.
/// That one is held at its start until the runtime is idle.
pub fn block_on_in_lockstep<T>(work: impl Future<Output = T>) -> T {
    let (release, released) = mpsc::channel();
    let (finish, finished) = mpsc::channel();
    let release = Arc::new(release);
    let released = Mutex::new(released);
    let finished = Mutex::new(finished);
    let is_held = Arc::new(AtomicBool::new(false));
    let hold = is_held.clone();
    let weak_release = Arc::downgrade(&release);
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .max_blocking_threads(1)
        .thread_keep_alive(Duration::ZERO)
        .thread_name_fn(move || {
            hold.store(true, SeqCst);
            "files".to_owned()
        })
        .on_thread_start(move || _ = released.lock().recv())
        .on_thread_stop(move || _ = finish.send(()))
        .on_thread_park(move || {
            if is_held.swap(false, SeqCst) {
                weak_release.upgrade().unwrap().send(()).unwrap();
                finished.lock().recv().unwrap();
            }
        })
        .build()
        .unwrap();
    // Dropped before the runtime, which waits for a thread that may still be held.
    let _release = release;
    runtime.block_on(work)
}
