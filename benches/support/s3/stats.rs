//! What the server has seen and sent.

use std::ops::Sub;

use serde::{Deserialize, Serialize};

/// Counts since the server started. A request counts on arrival, whatever its outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Requests of every kind.
    pub requests: u64,
    /// GETs of anything but indexes, manifests and owner records.
    pub data_gets: u64,
    /// GETs of those.
    pub metadata_gets: u64,
    /// Requests for a page of a listing.
    pub lists: u64,
    /// PUTs of an object or a part.
    pub puts: u64,
    /// Requests to delete one object or many.
    pub deletes: u64,
    /// Bytes of objects written for data GETs.
    pub data_bytes: u64,
    /// Bytes of all response bodies written.
    pub bytes_out: u64,
    /// Bytes of all request bodies read.
    pub bytes_in: u64,
    /// Connections accepted.
    pub connections: u64,
    /// Faults injected.
    pub faults: u64,
    /// Multipart uploads begun and neither completed nor aborted.
    pub open_uploads: u64,
    /// The most keys in one bulk delete, refused or not.
    pub largest_delete: u64,
}

impl Stats {
    /// What happened after `earlier`. `open_uploads` and `largest_delete` keep their later values.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let gain = |count: fn(&Self) -> u64| count(self).saturating_sub(count(earlier));
        Self {
            requests: gain(|s| s.requests),
            data_gets: gain(|s| s.data_gets),
            metadata_gets: gain(|s| s.metadata_gets),
            lists: gain(|s| s.lists),
            puts: gain(|s| s.puts),
            deletes: gain(|s| s.deletes),
            data_bytes: gain(|s| s.data_bytes),
            bytes_out: gain(|s| s.bytes_out),
            bytes_in: gain(|s| s.bytes_in),
            connections: gain(|s| s.connections),
            faults: gain(|s| s.faults),
            ..*self
        }
    }
}

impl Sub for Stats {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.since(&earlier)
    }
}
