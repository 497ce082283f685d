//! Guesses what follows a segment from the bucket's keys, for callers who give no hint.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::time::Instant;

use super::remote::wanted_bytes;
use super::snapshot::Span;
use crate::flight::Flights;
use crate::storage::{
    Bucket, Name, RemoteLogSegmentMetadata, Successor, Successors, TopicIdPartition,
};
use crate::{ErrorKind, Result};

/// Segments whose place in a listing is remembered. Each takes about 200 bytes.
const REMEMBERED: u64 = 65_536;

/// A listing that shows no successor is cached for this long. A reader at the end of the tiered log
/// would otherwise cause one a second.
const END_OF_LOG: Duration = Duration::from_secs(10);

/// Manifests are loaded for about this many bytes of segments ahead. Loading them one at a time
/// would limit small segments to one per round trip.
const MANIFESTS_AHEAD_BYTES: u64 = 32 << 20;
const MAX_MANIFESTS_AHEAD: u64 = 32;

/// Copies by several leaders can start at or before one offset. This many are considered.
const CANDIDATES: usize = 4;

/// [`Successors`] that asks the bucket: its keys hold the start offsets, and its manifests the rest.
///
/// It is for hosts, such as Kafka today, that pass no `next_meta`. One listing serves about 300
/// segments. It knows no epoch history and prefers the newest epoch, so after a fork it can guess
/// wrong, which only wastes bytes.
pub struct ListedSuccessors {
    bucket: Bucket,
    /// By a segment's partition and start offset: a listing that has it.
    listings: Cache<ListingKey, Arc<NameListing>>,
    loads: Flights<ListingKey, Arc<NameListing>>,
}

type ListingKey = (TopicIdPartition, i64);

struct NameListing {
    /// By start offset.
    names: Vec<Name>,
    made: Instant,
}

impl ListedSuccessors {
    /// Asks `bucket`. Give it a clone of the one under the prefetcher, so that they share manifests.
    pub fn new(bucket: Bucket) -> Self {
        let listings = Cache::builder()
            .max_capacity(REMEMBERED)
            .eviction_policy(EvictionPolicy::lru());
        Self {
            bucket,
            listings: listings.build(),
            loads: Flights::default(),
        }
    }

    async fn list(&self, key: ListingKey) -> Result<Arc<NameListing>> {
        let bucket = self.bucket.clone();
        let listings = self.listings.clone();
        let own_key = key.clone();
        let load = async move {
            let names = bucket.names_from(&own_key.0, own_key.1).await?;
            let made = Instant::now();
            let listing = Arc::new(NameListing { names, made });
            let starts = listing.names.iter().map(|name| name.start_offset);
            for start in starts.chain([own_key.1]) {
                listings.insert((own_key.0.clone(), start), listing.clone());
            }
            Ok(listing)
        };
        self.loads.start_or_join(key, load, |_| {}).flight().await
    }

    /// The segment of `listing` that best continues `segment`.
    async fn choose(
        &self,
        listing: &NameListing,
        segment: &RemoteLogSegmentMetadata,
    ) -> Result<Option<RemoteLogSegmentMetadata>> {
        let offset = segment.offsets().end;
        let (before, ahead) = listing
            .names
            .split_at(listing.names.partition_point(|n| n.start_offset <= offset));
        let count = (MANIFESTS_AHEAD_BYTES / segment.size().max(1)).min(MAX_MANIFESTS_AHEAD);
        for name in ahead.iter().take(count as usize) {
            // The first poll starts the load, which goes on by itself.
            self.bucket.describe(name).now_or_never();
        }
        let is_near = |name: &&Name| name.start_offset >= segment.start_offset();
        let near = before.iter().rev().take_while(is_near);
        let others = near.filter(|name| name.id != segment.id()).take(CANDIDATES);
        let mut candidates = Vec::new();
        for found in join_all(others.map(|name| self.bucket.describe(name))).await {
            match found {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                found => candidates.push(found?),
            }
        }
        candidates.retain(|candidate| candidate.end_offset() >= offset);
        Ok(candidates
            .into_iter()
            .max_by_key(|c| (c.leader_epochs().epoch_at(offset), c.end_offset())))
    }
}

#[async_trait]
impl Successors for ListedSuccessors {
    async fn after(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        if segment.plain_key().is_some() {
            return Ok(None);
        }
        let key = (segment.partition().clone(), segment.start_offset());
        let mut next = None;
        if let Some(listing) = self.listings.get(&key) {
            next = self.choose(&listing, segment).await?;
            let is_own = listing
                .names
                .first()
                .is_none_or(|n| n.start_offset >= key.1);
            if next.is_none() && is_own && listing.made.elapsed() < END_OF_LOG {
                return Ok(None);
            }
        }
        if next.is_none() {
            next = self.choose(&*self.list(key).await?, segment).await?;
        }
        let Some(next) = next else {
            return Ok(None);
        };
        let offsets = segment.offsets().end..next.offsets().end;
        let bucket = &self.bucket;
        let segment = next;
        Ok(Some(wanted_bytes(bucket, Span { segment, offsets }).await?))
    }
}

impl fmt::Debug for ListedSuccessors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ListedSuccessors({})", self.bucket)
    }
}
