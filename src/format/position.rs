//! A place in a log that stays meaningful after a change of leader.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How far a reader has come, and on which branch of the log.
///
/// After a failover the same offset can hold another record. The epoch tells the two apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Position {
    /// The next offset to read.
    pub offset: i64,
    /// The epoch that owns the offset before it, or `None` if nothing was read before it.
    pub epoch: Option<i32>,
}

impl Position {
    /// The position at `offset` of a reader whose previous offset belongs to `epoch`.
    pub const fn new(offset: i64, epoch: i32) -> Self {
        Self {
            offset,
            epoch: Some(epoch),
        }
    }

    /// The position of a reader that starts at `offset`, on whichever branch the log has.
    pub const fn at(offset: i64) -> Self {
        Self {
            offset,
            epoch: None,
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.epoch {
            Some(epoch) => write!(f, "offset {} (epoch {epoch})", self.offset),
            None => write!(f, "offset {}", self.offset),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_epoch_is_shown_only_when_there_is_one() {
        assert_eq!(Position::new(120, 3).to_string(), "offset 120 (epoch 3)");
        assert_eq!(Position::at(120).to_string(), "offset 120");
    }
}
