//! Keeps a partition's [`Contents`] up to date, from the bucket or from a catalog of the host's.

mod host;
mod listing;
mod mirror;
mod stored;
mod summary;

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

pub(super) use self::host::HostCatalog;
pub use self::host::{Extent, MemoryCatalog, SegmentCatalog};
pub(crate) use self::mirror::Depth;
pub(crate) use self::stored::{OpenCatalogs, StoredCatalog};
use super::snapshot::{Contents, Key};
use crate::Result;
use crate::storage::{RemoteLogSegmentMetadata, SegmentState};

/// How often a catalog is refreshed while a reader follows the log. Segments are tiered minutes apart.
const POLL: Duration = Duration::from_secs(2);

pub(crate) enum Catalog {
    Stored(Arc<StoredCatalog>),
    Host(HostCatalog),
    /// It never changes.
    Fixed(Arc<Contents>),
}

impl Catalog {
    /// Contents that are valid for reads at `through` and below.
    pub(super) async fn contents(&self, through: i64) -> Result<Arc<Contents>> {
        match self {
            Self::Stored(stored) => stored.contents(through).await,
            Self::Host(host) => host.contents().await,
            Self::Fixed(contents) => Ok(contents.clone()),
        }
    }

    /// Catches up with what others had done when it was called.
    pub(crate) async fn refresh(&self, depth: Depth) -> Result<()> {
        match self {
            Self::Stored(stored) => stored.refresh(depth).await,
            Self::Host(host) => host.refresh().await,
            Self::Fixed(_) => Ok(()),
        }
    }

    /// Only a bucket keeps records, marks and a summary.
    pub(super) fn stored(&self) -> Option<&StoredCatalog> {
        match self {
            Self::Stored(stored) => Some(stored),
            _ => None,
        }
    }

    /// Notes that this process has brought a segment to `state`.
    pub(super) async fn enter(
        &self,
        segment: &RemoteLogSegmentMetadata,
        state: SegmentState,
    ) -> Result<()> {
        let segment = segment.to_builder().state(state).build()?;
        match (self, state) {
            (Self::Host(host), _) => host.enter(segment).await?,
            (Self::Stored(stored), SegmentState::CopyFinished) => {
                stored.edit(move |contents| contents.insert(segment.clone()));
            }
            (Self::Stored(stored), SegmentState::DeleteFinished) => {
                stored.edit(move |contents| contents.remove(Key::of(&segment)));
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns at the first change after this call, or once a refresh that was due has been made.
    /// All waiters share one timer, so neither their number nor their time-outs affect it.
    pub(super) fn changed(&self) -> impl Future<Output = Result<()>> {
        let change = self.stored().map(|stored| stored.changed());
        async move {
            let polled: &Mutex<Instant> = match self {
                Self::Stored(stored) => stored.polled(),
                Self::Host(host) => &host.polled,
                Self::Fixed(_) => return std::future::pending().await,
            };
            let last = *polled.lock();
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(change) => return Ok(()),
                () = sleep_until(last + POLL) => {}
            }
            let claim = |polled: &mut Instant| (*polled == last).then(|| *polled = Instant::now());
            if claim(&mut polled.lock()).is_some() {
                self.refresh(Depth::NEWEST).await?;
            }
            Ok(())
        }
    }
}
