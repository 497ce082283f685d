//! Finds where a reader's branch left the source's, and what to do about it.
//!
//! A position alone shows that there is a fork. Locating it takes the reader's own epochs: its last
//! one may be unknown to the source, and may have begun before the source's answer for it ends.

use std::ops::Range;

use crate::format::{EpochHistory, Position};
use crate::log::LogView;
use crate::replication::SavedCursor;
use crate::{Error, ErrorKind, Result};

/// What a replicator does when what it has delivered turns out to be on a dead branch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFork {
    /// Fail with [`Diverged`](ErrorKind::Diverged), whose offsets are those on the dead branch.
    #[default]
    Stop,
    /// Go back to the fork, and have the sink [discard](super::Sink::rewind) the dead branch.
    ///
    /// This fails with [`BelowStart`](ErrorKind::BelowStart) if retention has passed the fork.
    Rewind,
    /// Go on at the same offset of the new branch, and log that. If the new branch is too short to
    /// have that offset, stop.
    ///
    /// The sink keeps the dead records, and never gets those that replaced them. It may
    /// [refuse](super::Sink::continue_past).
    Continue,
}

/// How a reader can continue. `dead` is what it read of a dead branch.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Valid,
    Rewind { to: i64, dead: Range<i64> },
    Continue { dead: Range<i64> },
}

/// How far a cursor's owner has read, which may be further than it has saved.
pub(super) struct ReadState<'a> {
    pub cursor: &'a SavedCursor,
    pub position: Position,
    pub history: &'a EpochHistory,
}

impl ReadState<'_> {
    /// Decides how to continue in the log that `view` describes, or why that cannot be done.
    pub(super) fn check_branch(&self, view: &LogView, on_fork: OnFork) -> Result<Verdict> {
        let verdict = match view.check(self.position) {
            Ok(()) => Ok(Verdict::Valid),
            Err(error) if error.kind() == ErrorKind::Diverged => self.at_fork(view, on_fork),
            Err(error) => Err(error),
        };
        let partition = &self.cursor.partition;
        let name = &self.cursor.name;
        verdict.map_err(|error| error.context(format_args!("{partition}: the cursor {name}")))
    }

    fn at_fork(&self, view: &LogView, on_fork: OnFork) -> Result<Verdict> {
        let position = self.position;
        let start = view.start;
        let epoch = position.epoch.unwrap_or_default();
        let answer = view.history.end_of_epoch(epoch, view.high_watermark);
        let (epoch, epoch_end) = answer.unwrap_or((epoch, position.offset));
        let fork = self.locate(view, epoch_end);
        let dead = fork..position.offset;

        // If the histories differ from the first offset that the source describes, they may have
        // diverged anywhere below it. Neither matters if all that was delivered is to be discarded.
        let described = view.history.start().unwrap_or(start);
        let out_of_reach =
            (fork < start || fork == described) && start.max(described) > self.cursor.origin;

        let advice = match on_fork {
            OnFork::Continue if position.offset <= view.high_watermark => {
                return Ok(Verdict::Continue { dead });
            }
            OnFork::Rewind if !out_of_reach => {
                let to = fork.max(start);
                return Ok(Verdict::Rewind { to, dead });
            }
            _ if out_of_reach => format!(
                "the source starts at {start}, too late to rewind to the fork, so reset the cursor \
                 and rebuild its destination"
            ),
            OnFork::Continue => format!(
                "the new branch ends at {}, too early to continue, so rewind to discard them",
                view.high_watermark
            ),
            _ => "rewind to discard them".to_owned(),
        };
        let message = format!(
            "{position} is on a dead branch: in the source, epoch {epoch} ends at {epoch_end}, and \
             offsets {dead:?} are not the ones that were read; {advice}"
        );
        Err(match on_fork {
            OnFork::Rewind => {
                Error::new(ErrorKind::BelowStart, message).with_offsets(fork.min(start)..start)
            }
            _ => Error::new(ErrorKind::Diverged, message).with_offsets(dead),
        })
    }

    /// The first offset at which the two branches are known to differ.
    fn locate(&self, view: &LogView, epoch_end: i64) -> i64 {
        let offset = self.position.offset;
        let difference = self.history.first_difference(&view.history, 0..offset);
        match difference {
            Some(difference) => difference.min(epoch_end),
            None if epoch_end < offset => epoch_end,
            // With no epochs to compare, nothing that the cursor read can be trusted.
            None => self.cursor.origin.min(offset),
        }
    }
}
