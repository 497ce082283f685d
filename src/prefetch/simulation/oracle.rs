//! A prefetcher that knows every read in advance, though not how long a request will take.
//!
//! It has the same budget, which it exceeds only to avoid a deadlock, and asks for bytes in the order of their use from the first moment on. It frees each as it is
//! read, and pays nothing for a fetch that steps back or is repeated. It is run at each request size, and the best counts.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::store::Command;
use super::{MIB, Subject, Workload};

pub(super) const REQUESTS: [u64; 4] = [MIB / 2, MIB, 2 * MIB, 4 * MIB];

#[derive(Default)]
struct Log {
    read: u64,
    asked: u64,
    /// Whether a stream waits for bytes that have not been asked for.
    is_starved: bool,
    /// In order.
    downloads: VecDeque<OracleRequest>,
}

struct OracleRequest {
    /// Where it began, which is its name.
    start: u64,
    left: Range<u64>,
    /// Until it is answered or hedged.
    hedge_at: Option<Duration>,
    winner: Option<bool>,
}

pub(super) struct Oracle {
    workload: Workload,
    request: u64,
    logs: Vec<Log>,
    now: Duration,
    commands: Vec<Command<Id>>,
}

/// A log, a download's start, and whether it is the hedge.
type Id = (usize, u64, bool);

impl Oracle {
    pub(super) fn new(workload: &Workload, request: u64) -> Self {
        Self {
            workload: workload.clone(),
            request,
            logs: Vec::from_iter((0..workload.logs()).map(|_| Log::default())),
            now: Duration::ZERO,
            commands: Vec::new(),
        }
    }

    fn ask(&mut self) {
        let Workload {
            budget,
            segment,
            link,
            latency,
            ..
        } = self.workload;
        let mut held: u64 = self.logs.iter().map(|log| log.asked - log.read).sum();
        let downloads = self.logs.iter().flat_map(|log| &log.downloads);
        let mut in_flight: u64 = downloads.map(|d| d.left.end - d.left.start).sum();
        // As much as fills the link, and no more.
        let most = (link * MIB) as f64 * (0.1 + 2.0 * latency / 1000.0);
        loop {
            let has_room = held + self.request <= budget && in_flight < most as u64;
            let unasked = self.logs.iter_mut().enumerate();
            let unasked = unasked.filter(|(_, log)| {
                log.asked < self.workload.bytes && (has_room || (log.is_starved && in_flight == 0))
            });
            let Some((number, log)) =
                unasked.min_by_key(|(_, log)| (!log.is_starved, log.asked / MIB))
            else {
                return;
            };
            log.is_starved = false;
            let start = log.asked;
            let bytes = self.request.min(segment - log.asked % segment);
            log.asked += bytes;
            (held, in_flight) = (held + bytes, in_flight + bytes);
            log.downloads.push_back(OracleRequest {
                start,
                left: start..log.asked,
                hedge_at: Some(self.now + Duration::from_secs_f64(2.1 * latency / 1000.0)),
                winner: None,
            });
            self.commands
                .push(Command::Start((number, start, false), bytes));
        }
    }
}

impl Subject for Oracle {
    type Stream = (usize, u64);
    type Request = Id;

    fn pass(&mut self, now: Duration) {
        self.now = now;
        for (number, log) in self.logs.iter_mut().enumerate() {
            for download in &mut log.downloads {
                if download.hedge_at.take_if(|at| *at <= now).is_some() {
                    let bytes = download.left.end - download.left.start;
                    self.commands
                        .push(Command::Start((number, download.start, true), bytes));
                }
            }
        }
        self.ask();
    }

    fn open(&mut self, log: usize, position: u64) -> (usize, u64) {
        (log, position)
    }

    fn take(&mut self, (log, position): &mut (usize, u64)) -> u64 {
        let log = &mut self.logs[*log];
        let here = log
            .downloads
            .front()
            .map_or(log.asked, |first| first.left.start);
        let bytes = here
            .min((*position / MIB + 1) * MIB)
            .saturating_sub(*position);
        *position += bytes;
        log.is_starved |= bytes == 0 && log.downloads.is_empty() && log.asked <= *position;
        log.read = log.read.max(*position).min(log.asked);
        bytes
    }

    fn close(&mut self, _: (usize, u64)) {}

    fn arrived(&mut self, (number, start, is_hedge): Id, bytes: u64) {
        let downloads = &mut self.logs[number].downloads;
        let Some(download) = downloads
            .iter_mut()
            .find(|download| download.start == start)
        else {
            return;
        };
        if download.winner.is_none() && download.hedge_at.take().is_none() {
            self.commands
                .push(Command::Cancel((number, start, !is_hedge)));
        }
        if *download.winner.get_or_insert(is_hedge) == is_hedge {
            download.left.start += bytes;
        }
        downloads.retain(|download| !download.left.is_empty());
    }

    fn commands(&mut self) -> Vec<Command<Id>> {
        std::mem::take(&mut self.commands)
    }
}
