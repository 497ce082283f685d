//! Where recent reads stopped, so that the next read needs no index and scans nothing twice.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::storage::RemoteLogSegmentMetadata;

/// One for each reader of a partition is enough. Past this many, the oldest falls back on the index.
const KEPT: usize = 256;

/// A position in a segment at which a batch starts, with no batch of `offset` or later before it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bookmark {
    pub(super) offset: i64,
    pub(super) position: u64,
}

impl Bookmark {
    pub(super) fn start_of(segment: &RemoteLogSegmentMetadata) -> Self {
        Self {
            offset: segment.start_offset(),
            position: 0,
        }
    }
}

/// Bookmarks by segment. `K` must identify a segment's bytes.
pub(super) struct Bookmarks<K>(Mutex<VecDeque<(K, Bookmark)>>);

impl<K> Default for Bookmarks<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq> Bookmarks<K> {
    pub(super) fn add(&self, segment: K, mark: Bookmark) {
        let mut marks = self.0.lock();
        marks.retain(|(key, old)| *key != segment || old.offset != mark.offset);
        if marks.len() == KEPT {
            marks.pop_front();
        }
        marks.push_back((segment, mark));
    }

    /// The nearest one at or before `offset`.
    pub(super) fn floor(&self, segment: &K, offset: i64) -> Option<Bookmark> {
        let marks = self.0.lock();
        let marks = marks
            .iter()
            .filter(|(key, mark)| key == segment && mark.offset <= offset);
        marks.map(|(_, mark)| *mark).max_by_key(|mark| mark.offset)
    }
}
