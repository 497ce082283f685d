//! The `segue` command: a file a subcommand, on the library's public API alone.
//!
//! Data goes to stdout through [`output`], and all else to stderr through [`console`]. A subcommand
//! returns a [`Failure`], which decides the exit code, and never exits by itself.

mod bench;
mod cat;
mod check;
mod completions;
mod console;
mod cursor;
mod demo;
mod failure;
mod ls;
mod measure;
mod output;
mod owner;
mod replicate;
mod restore;
mod retain;
mod select;
mod signal;
mod start_at;
mod status;
mod store;
mod text;
mod upload;
mod values;
mod verify;

use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgAction, Parser, Subcommand};

use self::console::Console;
use self::failure::{Failure, Outcome};
use self::signal::Stop;

/// How long file operations that are under way get at the end: enough to finish a write or remove
/// a temporary file, and not enough to hold up Ctrl-C for the scan of a segment.
const SHUTDOWN: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  segue demo
  segue upload /var/lib/kafka/orders-0 s3://archive/kafka
  segue ls s3://archive/kafka
  segue cat s3://archive/kafka orders-0 --from 500 --format json

A STORE is s3://bucket[/prefix], the same with gs:// or az://, a file:// URL or a folder.
Credentials are found as each cloud's own tools find them.
Exit codes: 0 done, 1 failed, 2 bad usage, 3 stopped at a fork, 130 Ctrl-C, 143 SIGTERM.";

/// Tiers Kafka partitions to an object store or a folder, and reads them back with prefetch across segments
#[derive(Parser)]
#[command(name = "segue", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Log more on stderr; repeat it for more still. RUST_LOG overrides it
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Logging")]
    verbose: u8,

    /// Show no progress and no notes, only warnings and errors
    #[arg(short, long, global = true, help_heading = "Logging")]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show what prefetch does, on a generated log under simulated S3 latency
    Demo(demo::Demo),
    /// Try each thing that segue needs of a store, under a scratch key
    Check(check::Check),
    /// Tier the closed segments of partition folders
    Upload(upload::Upload),
    /// List the partitions of a store, or the segments of one
    Ls(ls::Ls),
    /// Write a partition's records to stdout
    Cat(cat::Cat),
    /// Read everything, a backup too, and report damage, holes and orphaned objects
    Verify(verify::Verify),
    /// Delete a partition's oldest segments
    Retain(retain::Retain),
    /// Bring a lost Kafka cluster back from its store, into newly formatted folders
    Restore(restore::Restore),
    /// Show each topic's owner, and the times that a backup can be restored to
    Status(status::Status),
    /// Give topics back to a cluster that a restore took them from
    Owner(owner::Owner),
    /// Rebuild a partition folder from a store, and keep it current
    Replicate(replicate::Replicate),
    /// Set, get or remove the policies that say where a new cursor starts
    StartAt(start_at::Policies),
    /// List, reset or remove replication cursors
    Cursor(cursor::Cursors),
    /// Measure border waits, throughput and requests on your own store; it only reads
    Bench(bench::Bench),
    /// Write a shell's completion script to stdout
    Completions(completions::Completions),
}

impl Command {
    /// A signal drops the subcommand, unless that has something to put in order first.
    async fn run(self, console: &Console) -> Outcome {
        let stop = Stop::listen()?;
        match self {
            Self::Upload(command) => command.run(console, &stop).await,
            Self::Replicate(command) => command.run(console, &stop).await,
            Self::Demo(command) => stop.cancels(command.run(console)).await,
            Self::Check(command) => stop.cancels(command.run(console)).await,
            Self::Ls(command) => stop.cancels(command.run(console)).await,
            Self::Cat(command) => stop.cancels(command.run(console)).await,
            Self::Verify(command) => stop.cancels(command.run(console)).await,
            Self::Restore(command) => stop.cancels(command.run(console)).await,
            Self::Status(command) => stop.cancels(command.run(console)).await,
            Self::Owner(command) => stop.cancels(command.run()).await,
            Self::Retain(command) => stop.cancels(command.run(console)).await,
            Self::StartAt(command) => stop.cancels(command.run(console)).await,
            Self::Cursor(command) => stop.cancels(command.run(console)).await,
            Self::Bench(command) => stop.cancels(command.run(console)).await,
            Self::Completions(command) => command.run(),
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let console = Console::new(cli.quiet);
    console.install_logger(cli.verbose);
    let outcome = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let outcome = runtime.block_on(Box::pin(cli.command.run(&console)));
            runtime.shutdown_timeout(SHUTDOWN);
            outcome
        }
        Err(error) => Err(Failure::io("start threads", &error)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            failure.report(&console);
            failure.exit_code().into()
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_help_has_examples() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string);
            let has_examples = help.is_some_and(|help| help.contains("Examples:"));
            assert!(has_examples, "{}", command.get_name());
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
