//! The chunks' bytes, and the eviction order of the unpinned ones.
//!
//! moka keeps the order, least recently read first: its default policy would refuse a chunk that
//! has been read once, which is the very one that a follower needs. It has no pinning, so a held
//! chunk is taken out of it; and it frees values late, so the bytes themselves are kept beside it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::planner::ChunkId;
use super::pool::Pool;
use crate::storage::Version;

/// Weights are 32 bits wide, so they count in this many bytes.
pub(super) const UNIT: u64 = 1 << 10;

/// The pool may keep this much of what chunks leave free, even if connections could use it.
const MIN_POOL: u64 = 16 << 20;

pub(super) struct Piece {
    pub(super) position: u64,
    pub(super) bytes: Bytes,
    /// Whether it is the last of one of the pool's blocks.
    pub(super) ends_block: bool,
    pub(super) version: Option<Version>,
}

pub(super) struct ChunkCache {
    /// In order.
    pieces: HashMap<ChunkId, Vec<Piece>>,
    /// The budget, and the bytes of all pieces. The pool may keep the difference.
    budget: u64,
    stored: u64,
    pool: Pool,
    /// The weight of each unpinned chunk. The key `None` stands for all else in the budget.
    order: Cache<Option<ChunkId>, u32>,
    evicted: Arc<Mutex<Vec<ChunkId>>>,
}

impl ChunkCache {
    pub(super) fn new(budget: u64) -> Self {
        let evicted = Arc::new(Mutex::new(Vec::new()));
        let report = evicted.clone();
        let order = Cache::builder()
            .max_capacity(budget / UNIT)
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|_, weight| *weight)
            .eviction_listener(move |chunk: Arc<Option<ChunkId>>, _, cause| {
                report.lock().extend(chunk.filter(|_| cause.was_evicted()));
            })
            .build();
        let pieces = HashMap::new();
        Self {
            pieces,
            budget,
            stored: 0,
            pool: Pool::default(),
            order,
            evicted,
        }
    }

    /// A buffer for the start of the `bytes` that a download still expects.
    pub(super) fn buffer(&mut self, bytes: u64) -> BytesMut {
        self.pool.take(bytes)
    }

    /// `buffers` is the part of the budget that is left to the connections.
    pub(super) fn append(&mut self, chunk: ChunkId, piece: Piece, buffers: u64) {
        self.stored += piece.bytes.len() as u64;
        self.pieces.entry(chunk).or_default().push(piece);
        let free = self.budget.saturating_sub(self.stored);
        self.pool
            .shrink_to(free.min(MIN_POOL).max(free.saturating_sub(buffers)));
    }

    /// The start of `range`, as far as one piece has it, and that piece's version.
    pub(super) fn read(
        &self,
        chunk: ChunkId,
        range: Range<u64>,
    ) -> Option<(Bytes, Option<Version>)> {
        let pieces = self.pieces.get(&chunk)?;
        let index = pieces
            .partition_point(|piece| piece.position <= range.start)
            .checked_sub(1)?;
        let start = pieces[index].position;
        let piece = &pieces[index].bytes;
        let from = range.start - start;
        let to = (range.end - start).min(piece.len() as u64);
        (from < to).then(|| {
            (
                piece.slice(from as usize..to as usize),
                pieces[index].version,
            )
        })
    }

    /// Gives the bytes below `at` to `front`.
    pub(super) fn split(&mut self, chunk: ChunkId, at: u64, front: ChunkId) {
        let pieces = self.pieces.entry(chunk).or_default();
        let below = pieces.partition_point(|piece| piece.position + piece.bytes.len() as u64 <= at);
        let mut moved = Vec::from_iter(pieces.drain(..below));
        if let Some(piece) = pieces.first_mut().filter(|piece| piece.position < at) {
            moved.push(Piece {
                bytes: piece.bytes.split_to((at - piece.position) as usize),
                ends_block: false,
                ..*piece
            });
            piece.position = at;
        }
        self.pieces.insert(front, moved);
    }

    pub(super) fn unpin(&mut self, chunk: ChunkId, bytes: u64) {
        self.order.insert(Some(chunk), weight(bytes));
    }

    pub(super) fn pin(&mut self, chunk: ChunkId) {
        self.order.invalidate(&Some(chunk));
    }

    pub(super) fn free(&mut self, chunk: ChunkId) {
        self.pin(chunk);
        for piece in self.pieces.remove(&chunk).unwrap_or_default() {
            self.stored -= piece.bytes.len() as u64;
            if piece.ends_block {
                self.pool.give_back(piece.bytes);
            }
        }
    }

    /// Evicts chunks until the rest fit in the budget beside `reserved` bytes, and names them.
    pub(super) fn make_room(&mut self, reserved: u64) -> Vec<ChunkId> {
        // A cache's capacity is fixed, so the reserve goes in as its newest entry.
        self.order.insert(None, weight(reserved));
        self.order.run_pending_tasks();
        self.order.invalidate(&None);
        std::mem::take(&mut *self.evicted.lock())
    }
}

pub(super) fn weight(bytes: u64) -> u32 {
    bytes.div_ceil(UNIT).try_into().unwrap_or(u32::MAX)
}
