//! Ctrl-C and SIGTERM. The first asks the subcommand to stop; a second ends the process at once.

use std::io;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::watch;

use crate::failure::{Failure, Outcome, Signal};

/// The request to stop.
pub struct Stop(watch::Receiver<Option<Signal>>);

impl Stop {
    pub fn listen() -> Outcome<Self> {
        let mut signals = signals().map_err(|error| Failure::io("listen for signals", &error))?;
        let (sender, receiver) = watch::channel(None);
        tokio::spawn(async move {
            sender.send_replace(signals.next().await);
            if let Some(signal) = signals.next().await {
                std::process::exit(signal.exit_code().into());
            }
        });
        Ok(Self(receiver))
    }

    /// Returns once a signal has come.
    pub async fn requested(&self) -> Signal {
        let mut receiver = self.0.clone();
        let signal = receiver.wait_for(Option::is_some).await.map(|seen| *seen);
        match signal {
            Ok(Some(signal)) => signal,
            _ => std::future::pending().await,
        }
    }

    /// Fails if a signal has come.
    pub fn check(&self) -> Outcome {
        let signal = *self.0.borrow();
        signal.map_or(Ok(()), |signal| Err(Failure::Stopped(signal)))
    }

    /// Runs `work`, and drops it if a signal comes first.
    pub async fn cancels<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        tokio::select! {
            biased;
            signal = self.requested() => Err(Failure::Stopped(signal)),
            outcome = work => outcome,
        }
    }
}

#[cfg(unix)]
fn signals() -> io::Result<BoxStream<'static, Signal>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let interrupts = stream::poll_fn(move |cx| interrupt.poll_recv(cx));
    let terminations = stream::poll_fn(move |cx| terminate.poll_recv(cx));
    let both = stream::select(
        interrupts.map(|()| Signal::Interrupt),
        terminations.map(|()| Signal::Terminate),
    );
    Ok(both.boxed())
}

#[cfg(windows)]
fn signals() -> io::Result<BoxStream<'static, Signal>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    let interrupts = stream::poll_fn(move |cx| interrupt.poll_recv(cx));
    Ok(interrupts.map(|()| Signal::Interrupt).boxed())
}
