//! The ways in which a subcommand ends early, and the exit code of each.

use std::fmt::{self, Display};
use std::io;

use segue::storage::Bucket;
use segue::{Error, ErrorKind};

use crate::console::Console;

/// The remedy for damage.
pub const REPAIR: &str =
    "`segue upload --repair` puts a segment back from a folder that still has it";

/// The last resort for it.
pub const ACCEPT: &str = "if no copy is left, `segue verify --accept-holes` accepts the loss";

pub type Outcome<T = ()> = Result<T, Failure>;

/// A signal that stops a subcommand.
#[derive(Debug, Clone, Copy)]
pub enum Signal {
    Interrupt,
    #[cfg(unix)]
    Terminate,
}

impl Signal {
    /// What a shell reports for a process that the signal killed.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Interrupt => 130,
            #[cfg(unix)]
            Self::Terminate => 143,
        }
    }
}

#[derive(Debug)]
pub enum Failure {
    Failed(String),
    Usage(String),
    Fork(String),
    Stopped(Signal),
    /// The reader of stdout has closed the pipe.
    PipeClosed,
}

impl Failure {
    /// A failure to `action`, such as "write to stdout".
    pub fn io(action: impl Display, error: &io::Error) -> Self {
        Self::Failed(format!("cannot {action}: {error}"))
    }

    /// For a call in which `InvalidInput` can only come from the command's arguments.
    pub fn of_arguments(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            _ => error.into(),
        }
    }

    /// For stored data that is damaged or lost.
    pub fn of_damage(error: Error) -> Self {
        Self::from(error)
            .advise("`segue verify` lists all that is damaged")
            .advise(REPAIR)
    }

    /// For a partition whose folder remains after its last file was deleted. In S3, such a
    /// partition is not found.
    pub fn no_segments(bucket: &Bucket, partition: impl Display) -> Self {
        Self::Failed(format!("{bucket} has no segments of {partition}"))
    }

    /// Adds what to do about it, in the terms of the command line.
    pub fn advise(mut self, advice: impl Display) -> Self {
        if let Self::Failed(message) | Self::Usage(message) | Self::Fork(message) = &mut self {
            *message = format!("{message}; {advice}");
        }
        self
    }

    /// Ignores a closed pipe, so that the rest of the job is still done and reported.
    pub fn unless_pipe_closed(self) -> Outcome {
        match self {
            Self::PipeClosed => Ok(()),
            other => Err(other),
        }
    }

    pub fn report(&self, console: &Console) {
        if let Self::Failed(message) | Self::Usage(message) | Self::Fork(message) = self {
            console.error(message);
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::PipeClosed => 0,
            Self::Failed(_) => 1,
            Self::Usage(_) => 2,
            Self::Fork(_) => 3,
            Self::Stopped(signal) => signal.exit_code(),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(message) | Self::Usage(message) | Self::Fork(message) => {
                f.write_str(message)
            }
            Self::Stopped(_) | Self::PipeClosed => f.write_str("stopped"),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error.kind() {
            ErrorKind::Diverged => Self::Fork(message),
            ErrorKind::Unavailable | ErrorKind::Throttled => {
                Self::Failed(message).advise("run it again, or wait longer with --deadline")
            }
            _ => Self::Failed(message),
        }
    }
}
