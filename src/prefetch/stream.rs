//! One fetch's view of the prefetcher.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use ::metrics::{counter, histogram};
use bytes::Bytes;
use futures::Stream;
use tokio::time::Instant;

use super::driver::Driver;
use super::planner::{Fetch, Place, ReaderId};
use crate::storage::{RemoteLogSegmentMetadata, Successors, Version};
use crate::{ErrorKind, Result, metrics};

pub(super) struct ReaderStream {
    driver: Arc<Driver>,
    /// `None` once the last byte is out: the reader is then free for the caller's next fetch.
    reader: Option<ReaderId>,
    segment: RemoteLogSegmentMetadata,
    /// That of the pieces so far. Each chunk of a plain object could be of another.
    version: Option<Version>,
    left: u64,
    /// Where it began, until its first piece is out.
    place: Option<Place>,
    waiting_since: Option<Instant>,
    /// Kept alive here, since the planner holds only a weak reference.
    _successors: Option<Arc<dyn Successors>>,
}

impl ReaderStream {
    pub(super) fn open(
        driver: &Arc<Driver>,
        fetch: &Fetch<'_>,
        successors: Option<Arc<dyn Successors>>,
    ) -> Result<Self> {
        let (reader, place) = driver.open(fetch)?;
        Ok(Self {
            driver: driver.clone(),
            reader: Some(reader),
            segment: fetch.segment.clone(),
            version: None,
            left: fetch.range.end - fetch.range.start,
            place: Some(place),
            waiting_since: None,
            _successors: successors,
        })
    }

    /// Fails if the object has changed, and drops its chunks so that the next fetch starts afresh.
    fn pin(&mut self, outcome: Result<(Bytes, Option<Version>)>) -> Result<Bytes> {
        let outcome = outcome.and_then(|(piece, version)| {
            let pinned = Version::pin(&mut self.version, version);
            pinned
                .map(|()| piece)
                .map_err(|error| error.context(&self.segment))
        });
        if matches!(&outcome, Err(error) if error.kind() == ErrorKind::Conflict) {
            self.close();
            let key = self.segment.key();
            self.driver.update_planner(|planner| planner.forget(key));
        }
        outcome
    }

    fn record_wait(&mut self) {
        let place = self.place.take();
        let waited = self.waiting_since.take();
        if place.is_some() {
            let result = if waited.is_some() { "miss" } else { "hit" };
            counter!(metrics::FETCHES, "what" => "data", "result" => result).increment(1);
        }
        let label = match place {
            Some(Place::Seek) => "seek",
            Some(Place::Border) => "border",
            Some(Place::Inside) => "inside",
            None if waited.is_some() => "inside",
            None => return,
        };
        let waited = waited.map(|since| since.elapsed()).unwrap_or_default();
        histogram!(metrics::READ_WAIT, "place" => label).record(waited);
    }

    fn close(&mut self) {
        if let Some(reader) = self.reader.take() {
            self.driver.close(reader);
        }
    }
}

impl Stream for ReaderStream {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(reader) = self.reader else {
            return Poll::Ready(None);
        };
        // A reader that never has to wait must still yield its thread to the downloads.
        let coop = std::task::ready!(tokio::task::coop::poll_proceed(cx));
        let Poll::Ready(outcome) = self.driver.poll(reader, cx.waker()) else {
            self.waiting_since.get_or_insert_with(Instant::now);
            return Poll::Pending;
        };
        coop.made_progress();
        self.record_wait();
        let outcome = self.pin(outcome);
        self.left = outcome
            .as_ref()
            .map_or(0, |piece| self.left - piece.len() as u64);
        if self.left == 0 {
            self.close();
        }
        Poll::Ready(Some(outcome))
    }
}

impl Drop for ReaderStream {
    fn drop(&mut self) {
        self.close();
    }
}
