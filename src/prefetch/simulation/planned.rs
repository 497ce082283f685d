//! The planner, with as much of its driver as a simulation needs.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::store::Command;
use super::{KIB, Subject, Workload};
use crate::prefetch::planner::{Action, ChunkId, Fetch, Next, Planner, ReaderId, RequestId};
use crate::storage::{RemoteLogSegmentMetadata as Segment, SegmentKey, Successor, Successors};

pub(super) struct Planned {
    planner: Planner,
    budget: u64,
    logs: Vec<Arc<Vec<Segment>>>,
    next: HashMap<SegmentKey, Segment>,
    /// Least recently read first.
    cached: VecDeque<ChunkId>,
}

impl Planned {
    pub(super) fn new(workload: &Workload) -> Self {
        let log = |log| {
            let segment = |n| Segment::plain(&format!("{log}/{n}"), workload.segment);
            Arc::new(Vec::from_iter((0..workload.segments()).map(segment)))
        };
        let logs = Vec::from_iter((0..workload.logs()).map(log));
        let pairs = logs.iter().flat_map(|log| log.windows(2));
        Self {
            planner: Planner::new(workload.budget, true).with_units(Box::new(|_| Some(64 * KIB))),
            budget: workload.budget,
            next: pairs.map(|pair| (pair[0].key(), pair[1].clone())).collect(),
            logs,
            cached: VecDeque::new(),
        }
    }
}

impl Subject for Planned {
    type Stream = ReaderId;
    type Request = RequestId;

    fn pass(&mut self, now: Duration) {
        self.planner.observe(now, 0.0);
        if self.planner.next_tick().is_some_and(|due| due <= now) {
            self.planner.tick();
        }
    }

    fn open(&mut self, log: usize, position: u64) -> ReaderId {
        let log = &self.logs[log];
        let size = log[0].size();
        let successors: Arc<dyn Successors> = log.clone();
        let fetch = Fetch {
            segment: &log[(position / size) as usize],
            hint: None,
            successors: Some(Arc::downgrade(&successors)),
            range: position % size..size,
            bounded: false,
        };
        self.planner.open(&fetch).unwrap().0
    }

    fn take(&mut self, stream: &mut ReaderId) -> u64 {
        let Next::Bytes(chunk, range) = self.planner.next(*stream) else {
            return 0;
        };
        self.planner
            .consumed(*stream, chunk, range.end - range.start);
        range.end - range.start
    }

    fn close(&mut self, stream: ReaderId) {
        self.planner.close(stream);
    }

    fn arrived(&mut self, request: RequestId, bytes: u64) {
        self.planner.arrived(request, bytes);
    }

    fn commands(&mut self) -> Vec<Command<RequestId>> {
        let mut commands = Vec::new();
        loop {
            let actions = self.planner.take_actions();
            if actions.is_empty() {
                // The driver leaves some of the budget to the connections' buffers.
                let room = self.budget - (self.budget / 4).min(16 << 20);
                match self.cached.front() {
                    Some(oldest) if self.planner.stats().bytes_held > room => {
                        self.planner.evicted(*oldest)
                    }
                    _ => return commands,
                }
            }
            for action in actions {
                match action {
                    Action::Start { request, range, .. } => {
                        commands.push(Command::Start(request, range.end - range.start));
                    }
                    Action::Cancel(request) => commands.push(Command::Cancel(request)),
                    Action::Unpin { chunk, .. } => self.cached.push_back(chunk),
                    Action::Pin(chunk) | Action::Free(chunk) => self.cached.retain(|c| *c != chunk),
                    Action::Resolve { reader, after, .. } => {
                        let next = self.next.get(&after.key()).cloned().map(Successor::new);
                        self.planner.resolved(reader, after.key(), next);
                    }
                    _ => {}
                }
            }
        }
    }
}
