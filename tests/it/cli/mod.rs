//! The `segue` command, run as a user runs it.

mod cat;
mod inspect;
mod kills;
mod replicate;
pub mod restore;
mod retain;
#[cfg(feature = "s3")]
mod s3;
pub mod shell;
mod state;
mod upload;
mod usage;
