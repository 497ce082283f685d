//! Serves Kafka a segment that has no checksums: Aiven's, or one from before 0.3.
//!
//! Kafka believes a batch's offset and length, which its CRC leaves out, and every index entry.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use futures::{TryStreamExt, stream};

use crate::format::{
    Format, Hints, Split, Splitter, encode_transaction_index, parse_transaction_index,
};
use crate::log::confirm_aborts;
use crate::storage::{
    IndexType, RemoteLogSegmentMetadata as Segment, RemoteStorageManager, SegmentStream,
};
use crate::{Error, ErrorKind, Result, Segue};

/// Passes on `bytes`, which are `range` of `segment` and begin with a batch, once they have proved to be sound batches
/// in order. It fails as soon as damage has arrived.
pub(super) async fn batches(
    segue: &Segue,
    segment: &Segment,
    range: Range<u64>,
    bytes: SegmentStream,
) -> Result<SegmentStream> {
    let stored = segue.bucket().described(segment).await?;
    let batches = Batches {
        splitter: Splitter::new(
            Format::default(),
            range.start..segment.size(),
            stored.offsets(),
        ),
        segue: segue.clone(),
        segment: segment.clone(),
        held: VecDeque::new(),
        rest: range,
        bytes,
    };
    let pieces = stream::try_unfold(batches, |mut batches| async {
        Ok(batches.next().await?.map(|piece| (piece, batches)))
    });
    SegmentStream::new(pieces).begun().await
}

struct Batches {
    segue: Segue,
    segment: Segment,
    bytes: SegmentStream,
    splitter: Splitter,
    /// What has arrived of `rest`.
    held: VecDeque<Bytes>,
    rest: Range<u64>,
}

impl Batches {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.rest.is_empty() {
            let split = self.split();
            let sound = self.splitter.position().min(self.rest.end) - self.rest.start;
            if let Some(first) = self.held.front_mut().filter(|_| sound > 0) {
                let piece = first.split_to(first.len().min(sound as usize));
                self.held.pop_front_if(|first| first.is_empty());
                self.rest.start += piece.len() as u64;
                split.inspect_err(|_| self.segue.forget(&self.segment))?;
                return Ok(Some(piece));
            }
            // The damage may be that of one response, so Kafka's next attempt reads it again.
            split.inspect_err(|_| self.segue.forget(&self.segment))?;
            let piece = self.receive().await?;
            self.splitter.push(piece.clone());
            self.held.push_back(piece);
        }
        Ok(None)
    }

    /// Checks the batches that have arrived.
    fn split(&mut self) -> Result<()> {
        let damaged = |error: Error| error.context(&self.segment);
        while self.splitter.position() < self.rest.end
            && let Split::Batch(_) = self.splitter.next(u64::MAX).map_err(damaged)?
        {}
        Ok(())
    }

    /// The last batch may need bytes from beyond the range.
    async fn receive(&mut self) -> Result<Bytes> {
        if let Some(piece) = self.bytes.try_next().await? {
            return Ok(piece);
        }
        let position = self.segment.size() - self.splitter.unread();
        self.bytes = self
            .segue
            .fetch_range(&self.segment, position, None)
            .await?;
        let early = || Error::new(ErrorKind::Internal, "a download ended early");
        self.bytes.try_next().await?.ok_or_else(early)
    }
}

/// The index to serve in place of the `stored` one.
pub(super) async fn index(
    segue: &Segue,
    segment: &Segment,
    index: IndexType,
    stored: Bytes,
) -> Result<Bytes> {
    match index {
        IndexType::Offset => Ok(Hints::Offsets.cautious(&stored)),
        IndexType::Timestamp => Ok(Hints::Times.cautious(&stored)),
        IndexType::Transaction if !stored.is_empty() => {
            let aborts = confirmed_aborts(segue, segment, &stored).await;
            aborts.map_err(|error| {
                segue.forget(segment);
                // Kafka takes "not found" for "no aborts", and remembers it.
                if error.kind() == ErrorKind::NotFound {
                    return Error::corrupt(format!("its aborts cannot be confirmed: {error}"));
                }
                error
            })
        }
        _ => Ok(stored),
    }
}

async fn confirmed_aborts(segue: &Segue, segment: &Segment, stored: &[u8]) -> Result<Bytes> {
    let indexed = parse_transaction_index(stored).map_err(|error| error.context(segment))?;
    // A restore may have told Kafka of other offsets and epochs than the segment's own.
    let own = segue.bucket().described(segment).await?.to_builder();
    let own = own.custom_metadata(segment.custom_metadata().cloned());
    let log = segue.unloaded_log(segment.partition().clone());
    let snapshot = log.known_snapshot().await?;
    let aborts = confirm_aborts(&log, &snapshot, &own.build()?, indexed).await?;
    Ok(encode_transaction_index(&aborts))
}
