//! Decides which is live: a writer's epoch history or the bucket's. It has no I/O.

use super::{Inventory, Outline};
use crate::format::EpochHistory;
use crate::log::snapshot::{Snapshot, covers};
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone)]
pub(super) struct Branch {
    /// The bucket under the writer's history, with what the bucket knows of the time before that.
    pub(super) snapshot: Snapshot,
    /// If the bucket has a later leader's log: the offset at which the writer's leaves it.
    pub(super) dead_from: Option<i64>,
    pub(super) warnings: Vec<String>,
    /// The bucket's own.
    pub(super) stored: EpochHistory,
}

impl Branch {
    /// `stored` is under the bucket's own history.
    pub(super) fn of(local: &Inventory, stored: &Snapshot) -> Result<Self> {
        let ours = &local.history;
        let theirs = stored.history();
        let tiered = stored.offsets();
        let is_deposed = !ours.is_empty() && ours.latest_epoch() < stored.contents.epoch();
        let shared = ours.last_shared_epoch(theirs);
        if shared.is_none() {
            check_unrelated(local, stored, is_deposed)?;
        }
        let mut snapshot = match shared.filter(|_| stored.view().is_ok()) {
            Some(shared) if !is_deposed => {
                stored.under(&theirs.continued_after(last_common(local, theirs, shared)?, ours))
            }
            Some(_) => stored.under(&theirs.continued_by(ours)),
            None if ours.is_empty() => stored.view().map(|_| stored.clone())?,
            None => stored.under(&theirs.extended(ours)),
        };
        // Batches that are not tiered yet know better than the bucket where a shared epoch starts.
        let is_tiered = |file: &Outline| covers(&snapshot.layout.live, &file.offsets);
        let fits = |file: &Outline| is_tiered(file) || file.agrees_with(snapshot.history());
        if !local.files.iter().all(fits) {
            snapshot = stored.under(&theirs.extended(ours));
        }

        let history = snapshot.history();
        let mut warnings = Vec::new();
        let dead_from = is_deposed.then(|| shared.and_then(|_| ours.leaves(theirs)).unwrap_or(0));
        let fork = theirs.first_difference(history, 0..tiered.end);
        let begins = ours.start().unwrap_or(0);
        if let Some(fork) = dead_from {
            if local.files.last().map(|file| file.end) > Some(fork.max(tiered.start)) {
                warnings.push(format!(
                    "the bucket has a newer leader's log from offset {fork}; the local one is left out"
                ));
            }
        } else if let Some(fork) = fork.filter(|_| history.latest_epoch() > theirs.latest_epoch()) {
            let first = fork.max(tiered.start);
            let last = tiered.end - 1;
            warnings.extend((first <= last).then(|| format!(
                "the log has forked: what the bucket has at offsets {first} to {last} is a dead branch, \
                 and is no longer served"
            )));
        }
        if fork == Some(begins) && begins > tiered.start && shared.is_none() && !is_deposed {
            warnings.push(format!(
                "the log forked at or before offset {begins}, where the local history begins; what the \
                 bucket has just below that may be a dead branch, and is still served"
            ));
        }
        Ok(Self {
            snapshot,
            dead_from,
            warnings,
            stored: theirs.clone(),
        })
    }

    /// The bucket as its readers see it.
    pub(super) fn live_snapshot(&self) -> Snapshot {
        match self.dead_from {
            Some(_) => self.snapshot.under(&self.stored),
            None => self.snapshot.clone(),
        }
    }

    /// Fails as [`Diverged`](ErrorKind::Diverged) if the bucket has a later leader.
    pub(super) fn require_current(&self) -> Result<()> {
        if self.dead_from.is_none() {
            return Ok(());
        }
        let ours = self.snapshot.history().latest_epoch().unwrap_or(-1);
        let theirs = self.snapshot.contents.epoch().unwrap_or(-1);
        let message =
            format!("the leader of epoch {ours} is deposed: the bucket has epoch {theirs}");
        Err(Error::new(ErrorKind::Diverged, message).context(self.snapshot.partition()))
    }
}

/// The bucket's last epoch that is also the writer's. One that the writer lacks is no fork if it has no
/// batch there: compaction has taken all of that epoch, or it had no writes.
fn last_common(local: &Inventory, theirs: &EpochHistory, shared: i32) -> Result<i32> {
    let Some(&(next, parts)) = local.history.after(shared).first() else {
        return Ok(shared);
    };
    let mut common = shared;
    for &(epoch, start) in theirs.after(shared).iter().take_while(|e| e.0 < next) {
        let is_empty = local.is_empty_at(start..parts);
        if !is_empty.map_err(|error| error.context("cannot tell where the log has forked"))? {
            break;
        }
        common = epoch;
    }
    Ok(common)
}

/// Logs that share no epoch have forked at their first offset, unless the topic may have been made again.
fn check_unrelated(local: &Inventory, stored: &Snapshot, is_deposed: bool) -> Result<()> {
    let partition = stored.partition();
    let tiered = stored.offsets();
    let collides = if is_deposed {
        local.outlines().any(|file| file.end > tiered.start)
    } else {
        !tiered.is_empty() && local.history.start().unwrap_or(i64::MAX) <= tiered.start
    };
    if !collides || !local.may_be_other_than(partition) {
        return Ok(());
    }
    let [ours, theirs] = [&local.history, stored.history()].map(|h| h.latest_epoch().unwrap_or(-1));
    Err(conflict(format_args!(
        "the local leader epochs end at {ours} and the bucket's at {theirs}, and they share none"
    )))
}

/// The error for a writer that has another log than the bucket.
pub(super) fn conflict(difference: impl std::fmt::Display) -> Error {
    let message = format!(
        "{difference}, so this is not the log that was tiered: the topic was made again, or the disk \
         went back in time; nothing was changed; tier it under another prefix, or delete the old log \
         from the bucket"
    );
    Error::new(ErrorKind::Conflict, message)
}
