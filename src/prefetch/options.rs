//! A prefetcher's settings.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use super::cache::UNIT;
use crate::storage::Successors;
use crate::{Error, Result};

/// From room for a few of the smallest requests, to what the cache's weights can count.
const BUDGETS: RangeInclusive<u64> = (128 << 10)..=(1 << 40);

/// How far a prefetcher reads ahead.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PrefetchMode {
    /// Into the following segments.
    #[default]
    Across,
    /// To the end of the current segment.
    Within,
    /// Not at all: each fetch is one plain ranged request, and no data or index is cached.
    Off,
}

impl fmt::Display for PrefetchMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Across => "across",
            Self::Within => "within",
            Self::Off => "off",
        })
    }
}

impl FromStr for PrefetchMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut modes = [Self::Across, Self::Within, Self::Off].into_iter();
        modes
            .find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                Error::invalid(format!(
                    "{text:?} is not a prefetch mode: use across, within or off"
                ))
            })
    }
}

/// Settings for a [`Prefetcher`](super::Prefetcher). How far it reads ahead, request sizes and hedging adapt by
/// themselves and have no settings.
#[derive(Clone)]
#[must_use]
pub struct PrefetchOptions {
    memory: u64,
    pub(super) mode: PrefetchMode,
    pub(super) successors: Option<Arc<dyn Successors>>,
}

impl Default for PrefetchOptions {
    fn default() -> Self {
        Self {
            memory: 256 << 20,
            mode: PrefetchMode::default(),
            successors: None,
        }
    }
}

impl PrefetchOptions {
    /// The bytes that downloads in flight, unread data, cached data and indexes may take together.
    /// The default is 256 MiB, and it may be from 128 KiB to 1 TiB. Bytes that a caller holds are not counted.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }

    /// How far to read ahead. The default is [`PrefetchMode::Across`].
    pub fn mode(mut self, mode: PrefetchMode) -> Self {
        self.mode = mode;
        self
    }

    /// Where to look up the segment that follows another. A fetch's `next_meta` takes precedence.
    pub fn successors(mut self, successors: Arc<dyn Successors>) -> Self {
        self.successors = Some(successors);
        self
    }

    pub(super) fn budget(&self) -> Result<u64> {
        if !BUDGETS.contains(&self.memory) {
            let memory = self.memory;
            let message = format!("a memory budget of {memory} B is not within 128 KiB to 1 TiB");
            return Err(Error::invalid(message));
        }
        Ok(self.memory / UNIT * UNIT)
    }
}

impl fmt::Debug for PrefetchOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrefetchOptions")
            .field("memory", &self.memory)
            .field("mode", &self.mode)
            .finish_non_exhaustive()
    }
}
