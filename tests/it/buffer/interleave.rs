//! Takes out the two things that make a run on paused time differ from the last: the order in which
//! tokio's `watch` wakes its waiters, which is random, and the time that file I/O takes.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::LocalBoxFuture;
use futures::task::AtomicWaker;
use tokio::task::{coop, spawn_blocking};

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

/// Runs `work` as if its file I/O took no time: nothing else runs until that is done.
///
/// This relies on the runtime having one blocking thread, which takes its jobs in order.
pub async fn with_instant_files<T>(work: impl Future<Output = T>) -> T {
    let (signal, mut work) = (Arc::new(Signal::default()), pin!(coop::unconstrained(work)));
    poll_fn(|cx| {
        drop(signal.outer.take());
        loop {
            if let Poll::Ready(outcome) = signal.poll(work.as_mut()) {
                return Poll::Ready(outcome);
            }
            let (done, wait) = mpsc::channel();
            drop(spawn_blocking(move || done.send(())));
            wait.recv().unwrap();
            if signal.asleep.load(SeqCst) {
                signal.outer.register(cx.waker());
                // With more blocking threads, the wake-up may have come in between.
                if signal.asleep.load(SeqCst) {
                    return Poll::Pending;
                }
            }
        }
    })
    .await
}
