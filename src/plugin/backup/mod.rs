//! Writes a broker's part of the cluster's [backup](crate::backup).
//!
//! Each time the broker reports its state, the [`writer`] reads what its [`logs`] have gained, and stores that as a pack.
//! Beside it, [`segments`] tiers the closed files that Kafka does not, and [`tidy`] merges packs. Both delete what the
//! window has passed, by one rule: the [`horizon`].
//!
//! It only reads the broker's files, so the broker never waits for it.

mod horizon;
mod logs;
mod merge;
mod replay;
mod segments;
mod tidy;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::horizon::Horizon;
use super::BrokerContext;
use crate::backup::journal::Journal;
use crate::backup::window::Window;
use crate::task::Tasks;
use crate::{Error, Result};

/// A pack takes batches until it has this many bytes. One connection sends them in a fifth of a second.
const PACK_BYTES: usize = 16 << 20;

/// What the parts of a broker's backup share.
#[derive(Debug)]
pub(super) struct BrokerBackup {
    context: Arc<BrokerContext>,
    pub(super) window: Window,
    progress: Mutex<BackupProgress>,
    horizon: Mutex<Option<Arc<Horizon>>>,
}

#[derive(Debug, Clone, Default)]
struct BackupProgress {
    /// This run's journal, and the time of its last cut that is stored.
    journal: Option<(Journal, i64)>,
    /// All that the broker's partitions had by this time is stored.
    complete_to: Option<i64>,
}

impl BrokerBackup {
    pub(super) fn start(
        context: Arc<BrokerContext>,
        window: Window,
        tasks: &Tasks,
    ) -> Result<Arc<Self>> {
        if !context.segue.bucket().reads_its_writes() {
            return Err(Error::invalid(
                "a backup merges what it has stored, so it needs the private key too",
            ));
        }
        let shared = Arc::new(Self {
            context,
            window,
            progress: Mutex::default(),
            horizon: Mutex::default(),
        });
        tasks.detach(writer::run(shared.clone()));
        tasks.detach(tidy::run(shared.clone()));
        Ok(shared)
    }

    /// Sets the metric, which must rise even while the writer waits for the store.
    pub(super) fn report_lag(&self, now: i64) {
        let since = *self.progress.lock().complete_to.get_or_insert(now);
        let lag = self
            .context
            .require_writable()
            .map_or(0, |()| (now - since).max(0));
        metrics::gauge!(crate::metrics::BACKUP_LAG).set(lag as f64 / 1000.0);
    }
}

pub(super) fn duration(milliseconds: i64) -> Duration {
    Duration::from_millis(milliseconds.unsigned_abs())
}
