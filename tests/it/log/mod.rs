//! Logs by offset: the catalog, the remote, local and tiered logs, tiering and retention; and the
//! two aids for hosts such as Kafka, listed successors and the blocking front.

mod blocking;
mod catalog;
mod damage;
pub mod fixtures;
mod folders;
mod fresh;
pub mod harness;
mod kafka;
mod legacy;
mod listed;
mod local;
mod reconcile;
mod remote;
mod repair;
mod retention;
mod summary;
mod tiered;
mod tiering;
mod transactions;
