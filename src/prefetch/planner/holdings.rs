//! Gives chunks to readers and takes them away, so that both agree on who holds what.

use super::chunks::{Chunk, ChunkId, Chunks, cost};
use super::readers::Readers;
use super::route::Spot;
use super::{Action, ReaderId, USUAL_REQUEST};
use crate::prefetch::pool::BLOCK;

pub(super) struct Holdings<'a> {
    pub(super) readers: &'a mut Readers,
    pub(super) chunks: &'a mut Chunks,
    pub(super) actions: &'a mut Vec<Action>,
}

impl Holdings<'_> {
    pub(super) fn hold(&mut self, id: ReaderId, spot: Spot, chunk: ChunkId) {
        if let Some(reader) = self.readers.get_mut(id) {
            reader.held.insert(spot, chunk);
            reader.held_bytes += self.chunks.get(chunk).map_or(0, Chunk::cost);
        }
        self.chunks.hold(chunk, (id, spot), self.actions);
    }

    /// Takes one chunk from a reader. If it is ahead of the reader, it will be planned again.
    pub(super) fn release(&mut self, id: ReaderId, spot: Spot) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        if let Some(chunk) = reader.held.remove(&spot) {
            reader.held_bytes -= self.chunks.get(chunk).map_or(0, |chunk| chunk.cost());
            let end = self.chunks.get(chunk).map_or(0, |chunk| chunk.range.end);
            if spot.at(end) > reader.spot() {
                reader.frontier = reader.frontier.min(spot);
            }
            self.chunks.release(chunk, (id, spot), self.actions);
        }
    }

    /// Takes from a reader all that it holds from `spot` on.
    pub(super) fn release_from(&mut self, id: ReaderId, spot: Spot) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        reader.replan_from(spot);
        let spots: Vec<_> = reader.held.range(spot..).map(|(spot, _)| *spot).collect();
        spots.into_iter().for_each(|spot| self.release(id, spot));
    }

    /// Leaves to the cache what a reader has passed. Returns whether there was any.
    pub(super) fn release_passed(&mut self, id: ReaderId) -> bool {
        let mut any = false;
        while let Some(reader) = self.readers.get_mut(id)
            && let Some((&spot, &chunk_id)) = reader.held.first_key_value()
            && let Some(chunk) = self.chunks.get(chunk_id)
        {
            let passed = reader.passed();
            if spot.at(chunk.range.end) <= passed {
                self.release(id, spot);
                any = true;
                continue;
            }
            // Each part costs the cache an entry, so an open stream gives up larger ones.
            let step = reader.end.map_or(BLOCK as u64, |_| USUAL_REQUEST);
            return (spot.leg == passed.leg
                && self.split(id, spot, passed.position, step).is_some())
                || any;
        }
        any
    }

    /// Parts a reader's chunk so that its end has at least `bytes`, if it can. Returns where that begins.
    pub(super) fn tail(&mut self, id: ReaderId, spot: Spot, bytes: u64) -> Spot {
        let chunk = self
            .readers
            .get(id)
            .and_then(|r| self.chunks.get(*r.held.get(&spot)?));
        let at = chunk.map_or(0, |chunk| chunk.range.end.saturating_sub(bytes));
        let Some((front, tail)) = self.split(id, spot, at, BLOCK as u64) else {
            return spot;
        };
        self.hold(id, spot, front);
        tail
    }

    /// Leaves to the cache whole `step`s of the start of a reader's chunk, as far as `at`. Returns them, and where the
    /// rest begins.
    fn split(&mut self, id: ReaderId, spot: Spot, at: u64, step: u64) -> Option<(ChunkId, Spot)> {
        let reader = self.readers.get_mut(id)?;
        let rest = *reader.held.get(&spot)?;
        let chunk = self
            .chunks
            .get(rest)
            .filter(|chunk| chunk.holders.len() == 1)?;
        let bytes = at.min(chunk.filled).checked_sub(spot.position)? / step * step;
        let at = spot.at(spot.position + bytes);
        if bytes == 0 {
            return None;
        }
        reader.held_bytes =
            reader.held_bytes - chunk.cost() + cost(&(at.position..chunk.range.end));
        reader.held.remove(&spot);
        reader.held.insert(at, rest);
        Some((self.chunks.split(rest, at.position, self.actions)?, at))
    }
}
