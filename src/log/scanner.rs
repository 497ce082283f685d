//! Reads the checked batches of a remote segment from a stream of its bytes.

use futures::TryStreamExt;

use super::bookmarks::Bookmark;
use super::source::check_epoch;
use crate::format::{Batch, Split, Splitter};
use crate::storage::{RemoteLogSegmentMetadata, SegmentStream};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Scanner {
    segment: RemoteLogSegmentMetadata,
    bytes: SegmentStream,
    splitter: Splitter,
}

impl Scanner {
    /// `bytes` run from `from` to the end of `segment`.
    pub(super) fn new(
        segment: RemoteLogSegmentMetadata,
        from: Bookmark,
        bytes: SegmentStream,
    ) -> Self {
        let splitter = Splitter::new(
            from.position..segment.size(),
            from.offset..segment.offsets().end,
        );
        Self {
            segment,
            bytes,
            splitter,
        }
    }

    /// `bytes` are all of `segment`.
    pub(crate) fn whole(segment: &RemoteLogSegmentMetadata, bytes: SegmentStream) -> Self {
        Self::new(segment.clone(), Bookmark::start_of(segment), bytes)
    }

    pub(crate) async fn next_batch(&mut self) -> Result<Option<Batch>> {
        Ok(match self.next(u64::MAX).await? {
            Split::Batch(batch) => Some(batch),
            _ => None,
        })
    }

    /// Where the next batch is.
    pub(super) fn bookmark(&self) -> Bookmark {
        Bookmark {
            offset: self.splitter.next_offset(),
            position: self.splitter.position(),
        }
    }

    /// The next batch, if it has at most `room` bytes. Never [`Split::NeedsMore`].
    pub(super) async fn next(&mut self, room: u64) -> Result<Split> {
        if self.segment.is_opaque() {
            let message = "it is in a broker's own format, and has no record batches";
            return Err(Error::new(ErrorKind::Unsupported, message).context(&self.segment));
        }
        loop {
            let position = self.splitter.position();
            let split = self.splitter.next(room);
            match split.map_err(|error| error.context(&self.segment))? {
                Split::NeedsMore => {
                    let offset = self.splitter.next_offset();
                    let piece = self
                        .bytes
                        .try_next()
                        .await
                        .map_err(|error| match error.kind() {
                            ErrorKind::Corrupt => {
                                Error::corrupt(format!("{error}, at offset {offset}"))
                            }
                            _ => error,
                        });
                    let piece = piece?.ok_or_else(|| {
                        let message = format!("{}: its stream ended early", self.segment);
                        Error::new(ErrorKind::Unavailable, message)
                    })?;
                    self.splitter.push(piece);
                }
                Split::Batch(batch) => {
                    let place = format_args!("{}: position {position}", self.segment);
                    check_epoch(&batch, self.segment.leader_epochs())
                        .map_err(|e| e.context(place))?;
                    return Ok(Split::Batch(batch));
                }
                other => return Ok(other),
            }
        }
    }
}
