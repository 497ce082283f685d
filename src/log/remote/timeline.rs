//! Which branch of the catalog is the log: the host's, or else the one that the bucket tells of.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::audit::Audited;
use crate::format::{EpochHistory, offset_index_ceiling, offset_index_floor};
use crate::log::LogSource;
use crate::log::catalog::{Catalog, Depth};
use crate::log::snapshot::{Contents, Layout, Snapshot, Span};
use crate::storage::{
    IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, Successor, Successors,
    TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// Retention or a replacement can delete the newest segment while its history is read, but rarely
/// this many times in a row.
const HEADS_TRIED: usize = 3;

/// What the clones of a [`RemoteLog`](super::RemoteLog) share.
pub(crate) struct Timeline {
    pub(crate) storage: Arc<dyn RemoteStorageManager>,
    pub(crate) catalog: Catalog,
    pub(super) partition: TopicIdPartition,
    /// The hot log that it was joined to, which tells of deleted records.
    pub(crate) hot: Mutex<Option<Weak<dyn LogSource>>>,
    pub(super) audited: Audited,
    known: Mutex<Known>,
    /// Cancelled when the last handle on the log is dropped. A prefetcher that is asking for a
    /// successor would otherwise keep itself alive through `storage`.
    pub(super) closed: CancellationToken,
}

#[derive(Default)]
struct Known {
    host: Option<EpochHistory>,
    /// The highest epoch and end of any segment whose history was read, and that history.
    head: Option<((i32, i64), EpochHistory)>,
    /// The last layout under the bucket's history, with the version of the contents that it is of.
    stored: Option<(u64, Arc<Layout>)>,
    /// The same under another history.
    hosted: Option<(u64, Arc<Layout>)>,
}

impl Known {
    fn lay_out(&self, contents: &Contents, history: EpochHistory) -> Layout {
        let last = self.hosted.iter().chain(&self.stored).max_by_key(|l| l.0);
        let ended = last.map_or(0, |(_, layout)| layout.view.high_watermark);
        Layout::new(contents, history, ended)
    }
}

impl Timeline {
    pub(super) fn new(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Catalog,
        partition: TopicIdPartition,
    ) -> Self {
        Self {
            storage,
            catalog,
            partition,
            hot: Mutex::default(),
            audited: Audited::default(),
            known: Mutex::default(),
            closed: CancellationToken::new(),
        }
    }

    pub(super) fn set_history(&self, history: EpochHistory) {
        self.known.lock().host = Some(history);
    }

    pub(super) fn host_history(&self) -> Option<EpochHistory> {
        self.known.lock().host.clone()
    }

    /// Whether `history` is still the one in force, as far as is known without I/O.
    pub(super) fn is_current(&self, history: &EpochHistory) -> bool {
        let known = self.known.lock();
        let stored = known.stored.as_ref().map(|last| &last.1.view.history);
        known.host.as_ref().or(stored) == Some(history)
    }

    pub(super) async fn under(&self, history: EpochHistory, through: i64) -> Result<Snapshot> {
        let contents = self.catalog.contents(through).await?;
        let mut known = self.known.lock();
        let layout = match &known.hosted {
            Some((version, last))
                if *version == contents.version && last.view.history == history =>
            {
                last.clone()
            }
            _ => Arc::new(known.lay_out(&contents, history)),
        };
        known.hosted = Some((contents.version, layout.clone()));
        Ok(Snapshot { contents, layout })
    }

    /// The log under the history that the bucket gives, or under a guess if that cannot be read.
    pub(crate) async fn stored(&self, through: i64) -> Result<Snapshot> {
        let mut attempts = 1;
        let (contents, history) = loop {
            let contents = self.catalog.contents(through).await?;
            if let Some((version, layout)) = self.known.lock().stored.clone()
                && version == contents.version
            {
                return Ok(Snapshot { contents, layout });
            }
            match self.history_of(&contents).await {
                // It may be that of a segment which is being deleted.
                Err(error) if error.is_loss() && attempts < HEADS_TRIED => {}
                Err(error) if !error.is_damage() && !error.is_missing_key() => return Err(error),
                history => break (contents, history),
            }
            attempts += 1;
            self.catalog.refresh(Depth::WHOLE).await?;
        };
        let mut known = self.known.lock();
        let doubt = history.clone().err();
        let history = history.unwrap_or_else(|_| contents.guess_history().0);
        let mut layout = known.lay_out(&contents, history);
        (layout.is_inferred, layout.doubt) = (contents.records().is_empty(), doubt);
        let layout = Arc::new(layout);
        if known.stored.as_ref().map(|last| last.0) < Some(contents.version) {
            known.stored = Some((contents.version, layout.clone()));
        }
        Ok(Snapshot { contents, layout })
    }

    /// The history of the record or the segment with the highest epoch. It never moves back.
    fn history_of<'a>(&'a self, contents: &'a Contents) -> BoxFuture<'a, Result<EpochHistory>> {
        Box::pin(async move {
            let head = contents.head();
            let epoch = head.map(|((epoch, _), _)| epoch);
            if let Some(record) = contents.newest_record()
                && Some(record.bounds.epoch) >= epoch
                && (record.history.is_ok() || Some(record.bounds.epoch) > epoch)
            {
                // Older segments may have been added since it was written.
                let (older, _) = contents.guess_history();
                return Ok(older.extended(&record.history.clone()?));
            }
            let known = self.known.lock().head.clone();
            let Some((at, segment)) =
                head.filter(|(at, _)| known.as_ref().is_none_or(|k| *at > k.0))
            else {
                return Ok(known.unwrap_or_default().1);
            };
            let history = match self.indexed_history(segment).await {
                Err(error) if error.kind() == ErrorKind::Corrupt || error.is_missing_key() => {
                    let (guess, is_certain) = contents.guess_history();
                    let doubt = "the log has forked, and there is no telling which branch is live";
                    is_certain
                        .then_some(guess)
                        .ok_or_else(|| error.context(doubt))?
                }
                history => history?,
            };
            self.known.lock().head = Some((at, history.clone()));
            Ok(history)
        })
    }

    async fn indexed_history(&self, segment: &RemoteLogSegmentMetadata) -> Result<EpochHistory> {
        let storage = &self.storage;
        let index = storage.fetch_index(segment, IndexType::LeaderEpoch).await?;
        let own = segment.leader_epochs();
        let last = segment.end_offset();
        let history = EpochHistory::parse(&index).ok().filter(|history| {
            history.epoch_at(last) == own.epoch_at(last)
                && history.first_difference(own, segment.offsets()).is_none()
        });
        history.ok_or_else(|| Error::corrupt("its leader epoch index is damaged").context(segment))
    }

    async fn successor(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        let snapshot = match self.host_history() {
            Some(history) => self.under(history, segment.start_offset()).await?,
            None => self.stored(segment.start_offset()).await?,
        };
        let span = snapshot.find(snapshot.live(segment).end);
        drop(snapshot);
        match span {
            Some(span) => wanted_bytes(&*self.storage, span).await.map(Some),
            None => Ok(None),
        }
    }
}

#[async_trait]
impl Successors for Timeline {
    async fn after(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        let found = self.closed.run_until_cancelled(self.successor(segment));
        found.await.unwrap_or(Ok(None))
    }
}

/// An index that is only a hint, so that one that is damaged or missing is returned as empty.
pub(super) async fn hints(
    storage: &dyn RemoteStorageManager,
    segment: &RemoteLogSegmentMetadata,
    index: IndexType,
) -> Result<Bytes> {
    match storage.fetch_index(segment, index).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
            Ok(Bytes::new())
        }
        fetched => fetched,
    }
}

/// The bytes that a reader of `span` will want, by the segment's index if it does not want them all.
pub(crate) async fn wanted_bytes(
    storage: &dyn RemoteStorageManager,
    span: Span,
) -> Result<Successor> {
    let Span { segment, offsets } = span;
    if offsets == segment.offsets() || segment.is_opaque() {
        return Ok(Successor::new(segment));
    }
    let index = hints(storage, &segment, IndexType::Offset).await?;
    let base = segment.start_offset();
    let start = offset_index_floor(&index, base, offsets.start).unwrap_or(0);
    let end = offset_index_ceiling(&index, base, offsets.end).unwrap_or(u64::MAX);
    Ok(Successor::new(segment).with_bytes(start..end))
}
