//! Reads the checked batches of a remote segment from a stream of its bytes.

use futures::TryStreamExt;

use super::bookmarks::Bookmark;
use super::source::check_epoch;
use crate::format::{Batch, Format, Split, Splitter};
use crate::storage::{RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream};
use crate::{Error, ErrorKind, Result};

/// Refuses a segment that is known to be in another format than `format`.
pub(super) fn check_format(format: Format, segment: &RemoteLogSegmentMetadata) -> Result<()> {
    let name = |name: Option<&str>| {
        name.map_or("Kafka's format".to_owned(), |n| format!("the format {n:?}"))
    };
    let message = if segment.is_opaque() && format.is_kafka() {
        "it is in a broker's own format, and has no record batches".to_owned()
    } else if !segment.is_opaque() && segment.format() != format.stored_name() {
        let stored = name(segment.format());
        let given = name(format.stored_name());
        format!("it is in {stored}, and the log was opened with {given}")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Unsupported, message).context(segment))
}

pub(crate) struct Scanner {
    segment: RemoteLogSegmentMetadata,
    bytes: SegmentStream,
    splitter: Splitter,
}

impl Scanner {
    /// `bytes` run from `from` to the end of `segment`.
    pub(super) fn new(
        format: Format,
        segment: RemoteLogSegmentMetadata,
        from: Bookmark,
        bytes: SegmentStream,
    ) -> Result<Self> {
        check_format(format, &segment)?;
        let offsets = from.offset..segment.offsets().end;
        Ok(Self {
            splitter: Splitter::new(format, from.position..segment.size(), offsets),
            segment,
            bytes,
        })
    }

    /// Reads all of a segment of Kafka's.
    pub(crate) async fn of_kafka(
        storage: &dyn RemoteStorageManager,
        segment: &RemoteLogSegmentMetadata,
    ) -> Result<Self> {
        let from = Bookmark::start_of(segment);
        let bytes = storage.fetch_range(segment, 0, None);
        Self::new(Format::default(), segment.clone(), from, bytes.await?)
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
                Split::Batch(mut batch) => {
                    let place = format_args!("{}: position {position}", self.segment);
                    check_epoch(&batch, self.segment.leader_epochs())
                        .map_err(|e| e.context(place))?;
                    batch.adopt_epoch(self.segment.leader_epochs());
                    return Ok(Split::Batch(batch));
                }
                other => return Ok(other),
            }
        }
    }
}
