//! Feeds replicas from a log: a read buffer that they share, cursors that know their timeline,
//! acknowledgements in constant time, and a choice of where to start.
//!
//! A [`Replicator`] reads through a [`ReadBuffer`], ships batches to a [`Sink`], and saves the
//! acknowledged position in a [`Cursor`]. Each part also works alone.

mod acks;
mod budget;
mod buffer;
mod folder_sink;
mod replicator;
mod state;

pub use acks::{AckLimits, AckTracker, Acknowledger, Admission, BatchKey};
pub use budget::{BudgetStats, ReplicationBudget};
pub use buffer::{Delivery, ReadBuffer, Truncation};
pub use folder_sink::FolderSink;
pub use replicator::{
    Beginning, OnFork, Progress, Receipt, Replicator, ReplicatorBuilder, Shipment, Sink,
};
#[cfg(fuzzing)]
pub(crate) use state::fuzz;
pub use state::{Cursor, PolicyScope, SavedCursor, StartAt, State, StateStore, StateValue};
