//! Moves batches from the source to the sink, along one branch of the log.
//!
//! A page is read only once the one before it has been handed over, so the position that a read
//! checks is always the delivered one. Batches stay here until the acknowledged position passes
//! them, within the tracker's limits, and so redelivery needs nothing from the source.
//!
//! A failed call and an overdue acknowledgement are retried in the same way: new batches are held
//! up until the calls in flight have returned, and then all that is outstanding is sent again, in
//! log order.

use std::collections::VecDeque;
use std::time::Duration;

use futures::future::{BoxFuture, Fuse, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::reader::{BACKOFF, Leased};
use super::{Receipt, Replication, Shipment, Sink};
use crate::backoff::Backoff;
use crate::format::{Batch, Position};
use crate::replication::budget::Lease;
use crate::replication::{Admission, BatchKey};
use crate::{ErrorKind, Result};

/// Why a pump stopped, if not for an error.
pub(super) enum Exit {
    /// It was caught up and acknowledged, or was told to stop.
    Done,
    /// The source says that what was delivered is on a dead branch.
    Forked,
}

pub(super) struct Pump<'a> {
    shared: &'a Replication,
    sink: &'a dyn Sink,
    read: Fuse<BoxFuture<'a, Result<Option<Leased>>>>,
    /// What is left of the last page.
    backlog: VecDeque<Batch>,
    /// Where the last page ends, until all of it has been handed over.
    page_end: Option<Position>,
    /// The budget for each page that is not acknowledged, and where that ends.
    leases: VecDeque<(i64, Lease)>,
    caught_up: bool,
    /// The next [`Shipment::from`].
    from: i64,
    /// What was handed over and is not yet below the acknowledged position, in log order.
    sent: VecDeque<Shipment>,
    calls: FuturesUnordered<BoxFuture<'a, (BatchKey, Result<Receipt>)>>,
    /// The back-off before redelivery, while a failure holds up new batches.
    retry_after: Option<Duration>,
    backoff: Backoff,
    acknowledged: Position,
    /// When a call last returned or the acknowledged position last moved. A back-off counts from it.
    quiet_since: Instant,
    /// Since when `sent` has waited for the acknowledged position to move. The time-out counts from
    /// it, so other traffic cannot put that off.
    waiting_since: Instant,
    /// Whether the time-out has passed, which holds up new batches.
    overdue: bool,
    /// Once set, no new call starts. It is returned when the calls in flight have finished.
    exit: Option<Result<Exit>>,
}

impl<'a> Pump<'a> {
    pub(super) fn new(shared: &'a Replication, sink: &'a dyn Sink) -> Self {
        let start = shared.delivered();
        Self {
            shared,
            sink,
            read: Fuse::terminated(),
            backlog: VecDeque::new(),
            page_end: None,
            leases: VecDeque::new(),
            caught_up: false,
            from: start.offset,
            sent: VecDeque::new(),
            calls: FuturesUnordered::new(),
            retry_after: None,
            backoff: BACKOFF,
            acknowledged: start,
            quiet_since: Instant::now(),
            waiting_since: Instant::now(),
            overdue: false,
            exit: None,
        }
    }

    pub(super) async fn run(mut self, stop: &CancellationToken) -> Result<Exit> {
        let shared = self.shared;
        loop {
            let changed = shared.acks.changed();
            self.forget_acknowledged();
            self.overdue = !self.sent.is_empty() && self.until_overdue().is_zero();
            self.send_backlog();
            if self.calls.is_empty() {
                if let Some(exit) = self.exit.take() {
                    return exit;
                }
                if self.caught_up && self.sent.is_empty() {
                    return Ok(Exit::Done);
                }
            }

            let running = self.exit.is_none();
            if !running {
                // A read that is never polled again would keep locks that the buffer's readers share.
                self.read = Fuse::terminated();
            } else if self.wants_page() && self.read.is_terminated() {
                let deleted_below = *shared.deleted_below.borrow();
                self.read = shared
                    .reader
                    .page(shared.delivered(), deleted_below)
                    .boxed()
                    .fuse();
            }
            let stalled = self.calls.is_empty() && !self.sent.is_empty();
            let redeliver_in = match self.retry_after {
                Some(pause) => pause.saturating_sub(self.quiet_since.elapsed()),
                None => self.until_overdue(),
            };
            tokio::select! {
                biased;
                () = stop.cancelled(), if running => self.exit = Some(Ok(Exit::Done)),
                Some((key, outcome)) = self.calls.next() => self.returned(&key, outcome),
                page = &mut self.read, if running => self.arrived(page),
                () = changed => {}
                () = sleep(redeliver_in), if stalled => self.redeliver(),
            }
        }
    }

    fn wants_page(&mut self) -> bool {
        let acknowledged = self.shared.acks.position().offset;
        while self
            .leases
            .pop_front_if(|(end, _)| *end <= acknowledged)
            .is_some()
        {}
        let budget = self.shared.reader.buffer.budget();
        let affordable =
            self.leases.is_empty() || budget.is_some_and(|budget| budget.allows_read_ahead());
        !self.caught_up && self.page_end.is_none() && affordable
    }

    fn until_overdue(&self) -> Duration {
        let timeout = self.shared.settings.ack_timeout;
        timeout.saturating_sub(self.waiting_since.elapsed())
    }

    fn forget_acknowledged(&mut self) {
        let position = self.shared.acks.position();
        if position == self.acknowledged {
            return;
        }
        self.acknowledged = position;
        self.quiet_since = Instant::now();
        self.waiting_since = self.quiet_since;
        self.backoff.reset();
        let passed = self
            .sent
            .partition_point(|shipment| shipment.batch.next_offset() <= position.offset);
        self.sent.drain(..passed);
        if self.sent.is_empty() {
            self.retry_after = None;
            // An idle partition must not keep the capacity that it needed when busy.
            self.sent.shrink_to(0);
            self.backlog.shrink_to(0);
        }
    }

    fn arrived(&mut self, page: Result<Option<Leased>>) {
        match page {
            Ok(Some((page, lease))) => {
                self.leases
                    .extend(lease.map(|lease| (page.next.offset, lease)));
                self.shared.adopt(&page.view);
                self.backlog = page.batches.into();
                self.page_end = Some(page.next);
            }
            Ok(None) => self.caught_up = true,
            Err(error) if error.kind() == ErrorKind::Diverged => {
                self.exit = Some(Ok(Exit::Forked));
            }
            Err(error) => self.exit = Some(Err(error)),
        }
    }

    fn may_send(&self) -> bool {
        self.exit.is_none() && self.retry_after.is_none() && !self.overdue
    }

    /// Hands over as much of the last page as the limits allow.
    fn send_backlog(&mut self) {
        let shared = self.shared;
        while self.may_send()
            && let Some(batch) = self.backlog.pop_front()
        {
            match shared.acks.hold(&batch) {
                Ok(Admission::Full) => {
                    self.backlog.push_front(batch);
                    break;
                }
                Ok(_) => self.send_new(batch),
                Err(error) => self.exit = Some(Err(error)),
            }
        }
        if self.may_send()
            && self.backlog.is_empty()
            && let Some(end) = self.page_end.take()
            && end.offset > shared.delivered().offset
        {
            shared.acks.advance(end);
            let progress = &shared.progress;
            progress.send_modify(|progress| progress.delivered = end);
        }
    }

    fn send_new(&mut self, batch: Batch) {
        // The history has the epoch even of a batch that carries none.
        let history = self.shared.history();
        let end = history.position_at(batch.next_offset());
        self.shared.acks.advance(end);
        self.shared.progress.send_modify(|progress| {
            progress.delivered = end;
            progress.batches += 1;
            progress.bytes += batch.size() as u64;
        });
        let from = std::mem::replace(&mut self.from, batch.next_offset());
        let shipment = Shipment::new(batch, from, history, self.shared.acks.clone());
        if self.sent.is_empty() {
            self.waiting_since = Instant::now();
        }
        self.sent.push_back(shipment.clone());
        self.call(shipment);
    }

    fn redeliver(&mut self) {
        if self.retry_after.take().is_none() {
            let partition = self.shared.reader.partition();
            let position = self.acknowledged;
            warn!(%partition, %position, "the sink has not acknowledged in time; sending again");
        }
        (self.waiting_since, self.overdue) = (Instant::now(), false);
        for shipment in self.sent.clone() {
            if self.may_send() && self.shared.acks.is_outstanding(&shipment.key) {
                self.call(shipment);
            }
        }
    }

    fn call(&mut self, shipment: Shipment) {
        let sink = self.sink;
        let key = shipment.key.clone();
        let mut call = async move { (key, sink.send(shipment).await) }.boxed();
        // The first poll is made here, to keep log order. Without `unconstrained`, tokio could make
        // a call yield before it had taken its place in the queue of a lock or a channel.
        match tokio::task::coop::unconstrained(&mut call).now_or_never() {
            Some((key, outcome)) => self.returned(&key, outcome),
            None => self.calls.push(call),
        }
    }

    fn returned(&mut self, key: &BatchKey, outcome: Result<Receipt>) {
        self.quiet_since = Instant::now();
        let acks = &self.shared.acks;
        match outcome {
            Ok(Receipt::Durable) => {
                acks.ack_batch(key);
            }
            Ok(Receipt::Deferred) => acks.release_if_empty(key),
            Err(error) if error.is_retryable() => {
                if self.retry_after.is_none() && acks.is_outstanding(key) {
                    let partition = &key.partition;
                    let offset = key.base_offset;
                    warn!(%partition, offset, %error, "the sink failed; sending again");
                    self.retry_after = Some(self.backoff.next_delay());
                }
            }
            Err(error) => {
                if !matches!(self.exit, Some(Err(_))) {
                    self.exit = Some(Err(error));
                }
            }
        }
    }
}
