//! Reads the checked batches of a remote segment from a stream of its bytes.

use futures::TryStreamExt;

use super::bookmarks::Bookmark;
use super::source::check_epoch;
use super::splitter::{Split, Splitter};
use crate::storage::{RemoteLogSegmentMetadata, SegmentStream};
use crate::{Error, ErrorKind, Result};

pub(super) struct Scanner {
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
            match self
                .splitter
                .next(room)
                .map_err(|error| error.context(&self.segment))?
            {
                Split::NeedsMore => {
                    let piece = self.bytes.try_next().await?.ok_or_else(|| {
                        let message = format!("{}: its stream ended early", self.segment);
                        Error::new(ErrorKind::Unavailable, message)
                    })?;
                    self.splitter.push(piece);
                }
                Split::Batch(batch) => {
                    return match check_epoch(&batch, self.segment.leader_epochs()) {
                        Ok(()) => Ok(Split::Batch(batch)),
                        Err(error) => {
                            Err(error
                                .context(format_args!("{}: position {position}", self.segment)))
                        }
                    };
                }
                other => return Ok(other),
            }
        }
    }
}
