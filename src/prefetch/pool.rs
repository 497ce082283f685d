//! Reusable blocks of memory for downloads.
//!
//! Downloads move between threads. With a fresh allocation for each piece, every thread's arena in the C
//! library would in time grow towards the whole budget.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// Small enough that a piece which a caller keeps holds little else alive.
pub(super) const BLOCK: usize = 256 << 10;

/// The last pieces of blocks that no chunk needs any more, oldest first.
#[derive(Default)]
pub(super) struct Pool(VecDeque<Bytes>);

impl Pool {
    /// An empty buffer for the start of `bytes`: a block, or just enough if they are fewer.
    pub(super) fn take(&mut self, bytes: u64) -> BytesMut {
        if bytes < BLOCK as u64 {
            return BytesMut::with_capacity(bytes as usize);
        }
        // A block of which a caller still has a piece is left to that caller.
        while let Some(piece) = self.0.pop_front() {
            if let Ok(mut block) = piece.try_into_mut() {
                block.clear();
                if block.try_reclaim(BLOCK) {
                    return block;
                }
            }
        }
        BytesMut::with_capacity(BLOCK)
    }

    pub(super) fn give_back(&mut self, last_piece: Bytes) {
        self.0.push_back(last_piece);
    }

    /// Frees blocks until the rest take at most `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: u64) {
        self.0.truncate((bytes / BLOCK as u64) as usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_used_again_only_when_nobody_has_a_piece_of_it() {
        for kept in [true, false] {
            let mut pool = Pool::default();
            let mut block = pool.take(u64::MAX);
            block.resize(BLOCK, 7);
            let address = block.as_ptr();
            let first = block.split_to(10).freeze();
            let first = kept.then_some(first);
            pool.give_back(block.freeze());

            let mut again = pool.take(u64::MAX);
            again.resize(BLOCK, 9);

            assert_eq!(again.as_ptr() == address, !kept);
            assert!(first.is_none_or(|piece| piece[..] == [7; 10]));
        }
    }
}
