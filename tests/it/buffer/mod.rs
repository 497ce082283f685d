//! The read buffer, over a real tiered log.
//!
//! The simulation of the whole stack builds on the modules that are public here.

mod coverage;
pub mod interleave;
mod metrics;
mod model;
mod rig;
pub mod seeds;
mod sharing;
pub mod stack;
pub mod steps;
mod tiers;
mod truncation;
