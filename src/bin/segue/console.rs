//! All that goes to stderr: notes, warnings, errors, the log and progress bars.
//!
//! They share one path, so that a line never lands in the middle of a bar. A failure to write here
//! is ignored, since there is nowhere left to report it.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::text::printable;

/// What a progress bar counts.
#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Offsets,
    Segments,
}

#[derive(Clone)]
pub struct Console {
    /// Hidden unless stderr is a terminal.
    bars: MultiProgress,
    quiet: bool,
}

impl Console {
    pub fn new(quiet: bool) -> Self {
        let bars = MultiProgress::with_draw_target(if quiet {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        });
        Self { bars, quiet }
    }

    pub fn install_logger(&self, verbosity: u8) {
        let filter = log_filter(verbosity, std::env::var("RUST_LOG").ok().as_deref());
        let console = self.clone();
        let lines = tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .with_writer(move || LogWriter(console.clone()));
        tracing_subscriber::registry()
            .with(lines)
            .with(filter)
            .init();
    }

    /// Says what is going on, unless `--quiet` was given.
    pub fn note(&self, message: impl Display) {
        if !self.quiet {
            self.line(&message.to_string());
        }
    }

    pub fn warn(&self, message: impl Display) {
        self.line(&format!("warning: {message}"));
    }

    pub fn error(&self, message: impl Display) {
        self.line(&format!("error: {message}"));
    }

    /// A bar that is shown until it is dropped.
    pub fn bar(&self, label: impl Display, unit: Unit) -> ProgressBar {
        let counts = match unit {
            Unit::Bytes => "{binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}",
            Unit::Offsets => "{human_pos}/{human_len} offsets",
            Unit::Segments => "{human_pos}/{human_len} segments",
        };
        let template = format!("{{prefix}} {{wide_bar}} {counts}, {{eta}} left");
        let style = ProgressStyle::with_template(&template);
        let bar = ProgressBar::hidden()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_prefix(label.to_string());
        self.bars.add(bar)
    }

    /// Shows a bar of bytes, and returns a function that updates it with the bytes done and the
    /// total.
    pub fn byte_progress(&self, label: &dyn Display) -> impl Fn(u64, u64) + Send + Sync + use<> {
        let bar = self.bar(label, Unit::Bytes);
        move |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        }
    }

    /// Messages quote keys and file names, which others chose, so they are escaped.
    fn line(&self, text: &str) {
        let text = printable(text.as_bytes()) + "\n";
        let write = || io::stderr().write_all(text.as_bytes());
        // The bars' own `println` pads a line in place of ending it. `suspend` panics on a terminal
        // that has hung up, so that is checked each time.
        let _ = if io::stderr().is_terminal() {
            self.bars.suspend(write)
        } else {
            write()
        };
    }
}

/// The AWS crates are silent unless `rust_log` names them: they log the stderr of a failing
/// `credential_process`, which may hold a secret.
fn log_filter(verbosity: u8, rust_log: Option<&str>) -> Targets {
    let default = match verbosity {
        0 => "segue=warn",
        1 => "warn,segue=info",
        2 => "info,segue=debug",
        _ => "info,segue=trace",
    };
    let given = rust_log.filter(|text| !text.is_empty());
    let targets = given
        .into_iter()
        .chain([default])
        .find_map(|text| text.parse::<Targets>().ok());
    // A target matches by its prefix, and the longest match decides.
    let targets = targets.unwrap_or_default();
    let aws = targets
        .iter()
        .find(|(target, _)| *target == "aws")
        .map(|(_, level)| level);
    targets.with_target("aws", aws.unwrap_or(LevelFilter::OFF))
}

/// Takes the logger's events, each of which comes in one write.
struct LogWriter(Console);

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.0.line(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    /// Whether a warning is logged from segue, and from aws-config.
    fn warns(verbosity: u8, rust_log: Option<&str>) -> (bool, bool) {
        let logger = tracing_subscriber::registry().with(log_filter(verbosity, rust_log));
        tracing::subscriber::with_default(logger, || {
            let own = tracing::enabled!(target: "segue::storage", Level::WARN);
            let aws = tracing::enabled!(target: "aws_config::meta", Level::WARN);
            (own, aws)
        })
    }

    #[test]
    fn the_aws_crates_log_only_if_rust_log_names_them() {
        for verbosity in 0..=3 {
            assert_eq!(warns(verbosity, None), (true, false), "{verbosity}");
        }
        assert_eq!(warns(0, Some("trace")), (true, false));
        assert_eq!(warns(0, Some("aws_config=warn")), (false, true));
    }
}
