//! Logs by offset: the catalog, the remote, local and tiered logs, tiering and retention; and the
//! two aids for hosts such as Kafka, listed successors and the blocking front.

mod blocking;
mod catalog;
mod damage;
pub mod fixtures;
mod folders;
mod harness;
mod kafka;
mod listed;
mod local;
mod remote;
mod retention;
mod tiered;
mod tiering;
mod transactions;
