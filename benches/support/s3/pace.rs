//! Holds bodies to the rate of their connection and to a fair share of the link.
//!
//! A body moves in slices, each at the moment when its transfer would have ended. Its deadlines
//! follow from one another and not from when its thread woke, so a late wake-up is made good by
//! the next slices. Each slice also books the link's next free turn, which makes a full link
//! round-robin.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Model;

pub(super) fn sleep_until(deadline: Instant) {
    thread::sleep(deadline.saturating_duration_since(Instant::now()));
}

/// The link that all connections share.
pub(super) struct Link {
    /// When the last turn that has been booked ends.
    free_at: Instant,
    /// Slices that have booked a turn and not yet moved.
    waiting: usize,
}

impl Link {
    pub(super) fn new() -> Self {
        Self {
            free_at: Instant::now(),
            waiting: 0,
        }
    }

    /// Books `len` bytes and returns when they will have crossed.
    fn book(&mut self, len: usize, slice: usize, rate: Option<f64>, now: Instant) -> Instant {
        self.waiting += 1;
        // An idle link saves up one slice and no more.
        let earliest = now.checked_sub(time_for(slice, rate)).unwrap_or(now);
        self.free_at = self.free_at.max(earliest) + time_for(len, rate);
        if len < slice {
            // On a real link a manifest takes its share at once, and does not wait for a whole
            // slice of every download. Those that book later still pay for its bytes.
            self.free_at.min(now + time_for(len * self.waiting, rate))
        } else {
            self.free_at
        }
    }
}

/// Paces one body.
pub(super) struct Pacer<'a> {
    link: &'a Mutex<Link>,
    pub(super) slice: usize,
    link_rate: Option<f64>,
    connection_rate: Option<f64>,
    /// When the last slice was due.
    due: Instant,
}

impl<'a> Pacer<'a> {
    pub(super) fn new(link: &'a Mutex<Link>, model: &Model, start: Instant) -> Self {
        Self {
            link,
            slice: model.slice_kib.max(1) << 10,
            link_rate: model.link_mib_per_s,
            connection_rate: model.connection_mib_per_s,
            due: start,
        }
    }

    /// Waits until `len` more bytes would have crossed, and has `transfer` move them.
    pub(super) fn pace<T>(&mut self, len: usize, transfer: impl FnOnce() -> T) -> T {
        let alone = time_for(len, self.connection_rate);
        let now = Instant::now();
        let crossed = self.link.lock().book(len, self.slice, self.link_rate, now);
        self.due += alone;
        // Time lost to a full link or a slow peer is gone: it earns no burst later.
        if crossed > now + alone {
            self.due = self.due.max(crossed);
        }
        sleep_until(self.due.max(crossed));
        self.link.lock().waiting -= 1;

        let began = Instant::now();
        let outcome = transfer();
        self.due += began.elapsed().saturating_sub(alone);
        outcome
    }
}

fn time_for(len: usize, mib_per_s: Option<f64>) -> Duration {
    let mib = len as f64 / (1024.0 * 1024.0);
    mib_per_s
        .and_then(|rate| Duration::try_from_secs_f64(mib / rate).ok())
        .unwrap_or_default()
}
