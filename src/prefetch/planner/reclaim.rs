//! Takes memory back from readers: what they have passed, and then what is furthest from being used.

use std::time::Duration;

use super::readers::MAX_IDLE;
use super::route::Spot;
use super::{Planner, ReaderId};

/// A stream that has not read for this long loses its chunk to a waiting one, however long it
/// usually pauses.
const STALLED: Duration = Duration::from_secs(2);

impl Planner {
    /// Unpins until `bytes` more fit, and returns whether they do.
    ///
    /// Idle readers lose chunks first, but not to a prefetch on a full link, which would only
    /// replace bytes already downloaded. A demand can also take the far end of the longest window
    /// and, last, the chunk that a reader stopped in. An active stream's current chunk is never
    /// taken, so every stream makes progress.
    pub(super) fn make_room(&mut self, bytes: u64, demand: bool) -> bool {
        self.reclaim(bytes, demand, !demand && self.link.is_full())
    }

    /// As `make_room`. With `spares_idle`, a reader counts as idle only after `MAX_IDLE`.
    pub(super) fn reclaim(&mut self, bytes: u64, demand: bool, spares_idle: bool) -> bool {
        while self.chunks.pinned() + bytes > self.limit {
            let idle = self
                .readers
                .idle_holder()
                .filter(|(active, _)| !spares_idle || self.now - *active >= MAX_IDLE);
            let last_of = |id| Some((id, *self.readers.get(id)?.held.keys().next_back()?));
            let victim = match idle {
                Some((_, id)) => last_of(id),
                None if demand => self.least_needed(),
                None => None,
            };
            let Some((id, spot)) = victim else {
                return false;
            };
            self.release(id, spot);
        }
        true
    }

    /// A reader repeats a fetch that the cache has lost. On a full link, gives the cache half of the
    /// budget, or as much of it as streams can spare.
    ///
    /// A consumer repeats a fetch that came too late. Unless its bytes are still here, the repeat is
    /// as late as the original, and so on for ever. If the repeats together outgrow the cache, each
    /// evicts another just before its turn. So a fetch that is lost twice stays pinned. After one
    /// loss that would mostly waste memory, since most repeats are in time.
    pub(super) fn protect_repeats(&mut self, id: ReaderId) {
        if let Some(reader) = self.readers.get_mut(id).filter(|_| self.link.is_full()) {
            reader.keeps_fetch = std::mem::replace(&mut reader.lost_repeat, true);
            self.make_room(self.limit / 2, true);
        }
    }

    fn least_needed(&self) -> Option<(ReaderId, Spot)> {
        let candidates = self.readers.iter().filter_map(|(id, reader)| {
            let current = reader.current(&self.chunks);
            let spare = reader
                .held
                .iter()
                .rfind(|(_, chunk)| Some(**chunk) != current);
            let stalled =
                self.now - reader.last_active >= STALLED && reader.waiting_since.is_none();
            let stopped_in = reader
                .held
                .first_key_value()
                .filter(|_| reader.end.is_none() || stalled);
            let (spot, _) = spare.or(stopped_in)?;
            let kept = reader.keeps_fetch && *spot < reader.spot();
            let rank = (!kept, spare.is_some(), reader.priority(&self.chunks));
            Some((rank, id, *spot))
        });
        candidates.max().map(|(_, id, spot)| (id, spot))
    }

    /// When memory is short, unpins the chunks that a parked reader has almost finished.
    pub(super) fn release_mostly_read(&mut self, id: ReaderId) {
        let parked = self
            .readers
            .get(id)
            .filter(|reader| reader.end.is_none() && !reader.keeps_fetch);
        let Some(reader) = parked.filter(|reader| self.single_fetch(reader).is_some()) else {
            return;
        };
        let spent = reader
            .held
            .range(..reader.spot())
            .filter_map(|(spot, chunk)| {
                let chunk = self
                    .chunks
                    .get(*chunk)
                    .filter(|chunk| chunk.is_complete())?;
                (chunk.range.end.saturating_sub(reader.position) <= chunk.cost() / 4)
                    .then_some(*spot)
            });
        for spot in spent.collect::<Vec<_>>() {
            self.release(id, spot);
        }
    }

    /// Takes one chunk from a reader. If it is ahead of the reader, it will be planned again.
    pub(super) fn release(&mut self, id: ReaderId, spot: Spot) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        if let Some(chunk) = reader.held.remove(&spot) {
            reader.held_bytes -= self.chunks.get(chunk).map_or(0, |chunk| chunk.cost());
            let end = self.chunks.get(chunk).map_or(0, |chunk| chunk.range.end);
            if (Spot {
                position: end,
                ..spot
            }) > reader.spot()
            {
                reader.frontier = reader.frontier.min(spot);
            }
            self.chunks.release(chunk, (id, spot), &mut self.actions);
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

    /// Takes from a reader the chunks that it has passed. Returns whether there were any.
    pub(super) fn release_passed(&mut self, id: ReaderId) -> bool {
        let mut any = false;
        while let Some(reader) = self.readers.get(id)
            && let Some((&spot, &chunk)) = reader.held.first_key_value()
            && let Some(chunk) = self.chunks.get(chunk)
            // A reader over its share keeps nothing pinned behind it, and relies on the cache to
            // step back.
            && let within_share = reader.held_bytes <= self.readers.share()
            && let kept = if within_share || reader.keeps_fetch { reader.step_back } else { 0 }
            && (Spot {
                position: chunk.range.end.saturating_add(kept),
                ..spot
            }) <= reader.spot()
        {
            self.release(id, spot);
            any = true;
        }
        any
    }
}
