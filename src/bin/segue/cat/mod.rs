//! `segue cat`: writes a partition's records to stdout.
//!
//! It asks for the next batch only if it may need it, so damage beyond `--to` or `--count` does not
//! fail it. Whatever was read before an error is written before the error is reported.

mod encode;

use std::io::{self, IsTerminal};
use std::ops::Range;
use std::time::Duration;

use futures::StreamExt;
use indicatif::ProgressBar;
use segue::format::{Batch, Record};
use segue::log::{LogSource, RemoteLog};
use segue::{Error, ErrorKind};
use tokio::time::timeout;

use self::encode::Encoder;
use crate::console::{Console, Unit};
use crate::failure::{Failure, Outcome, REPAIR};
use crate::output::Output;
use crate::select::PartitionArgs;
use crate::store::{PrefetchFlags, StoreArgs};
use crate::values::Place;

/// What has been read is written once the store has kept it waiting this long. A write for every wait would be costly.
const LINGER: Duration = Duration::from_millis(50);

const EXAMPLES: &str = "\
Examples:
  segue cat s3://archive/kafka orders-0
  segue cat s3://archive/kafka orders-0 --from 500 --count 10 --format json
  segue cat ./store orders-0 --from 2025-01-31T12:00:00Z --to 2025-02-01 --read-committed
  segue cat ./store orders-0 --format raw > orders-0.log";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Each record's value and a newline; a null value is an empty line
    Value,
    /// A line of JSON a record; bytes that are not UTF-8 are {"base64":"..."}
    Json,
    /// Whole batches exactly as stored, from the one that holds the first offset
    Raw,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Cat {
    #[command(flatten)]
    store: StoreArgs,

    #[command(flatten)]
    partition: PartitionArgs,

    /// Where to start: earliest, latest, an offset, or the first record at or after a date or time
    #[arg(long, value_name = "PLACE", default_value = "earliest", value_parser = Place::parse)]
    #[arg(allow_negative_numbers = true)]
    from: Place,

    /// Stop before this offset, or before the first record at or after a date or time
    #[arg(long, value_name = "OFFSET|TIME", value_parser = Place::parse)]
    #[arg(allow_negative_numbers = true)]
    to: Option<Place>,

    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    count: Option<u64>,

    /// How to write the records
    #[arg(long, value_enum, default_value = "value", ignore_case = true)]
    format: Format,

    /// Leave out aborted transactions, and stop at one that is still open
    #[arg(long)]
    read_committed: bool,

    #[command(flatten)]
    prefetch: PrefetchFlags,
}

impl Cat {
    pub async fn run(self, console: &Console) -> Outcome {
        let terminal = io::stdout().is_terminal();
        self.check(terminal)?;
        let segue = self.prefetch.stack(self.store.open().await?)?;
        let log = self.partition.open(&segue).await?;
        // The first records do not wait for a listing of the last.
        let view = match self.from {
            Place::Earliest => log.view_at(-1).await?,
            Place::Offset(offset) => log.view_at(offset).await?,
            Place::Latest | Place::Time(_) => log.view().await?,
        };
        let name = log.partition();
        match (view.start, view.high_watermark) {
            (_, 0) => return Err(Failure::no_segments(segue.bucket(), name)),
            (start, end) if start == end => {
                console.note(format_args!("{name} is empty at offset {end}"))
            }
            _ => {}
        }
        let from = self.from.resolve(&log, &view, "--from").await?;
        let end = match self.to {
            None | Some(Place::Latest) => i64::MAX,
            Some(Place::Offset(offset)) => offset,
            Some(place) => place.resolve(&log, &log.view().await?, "--to").await?,
        };
        if matches!(self.from, Place::Time(_)) && from == view.high_watermark {
            console.note(format_args!("{name} has no record at or after that time"));
        }

        let bar = if terminal {
            ProgressBar::hidden()
        } else {
            console.bar(name, Unit::Offsets)
        };
        bar.set_length(end.min(view.high_watermark).abs_diff(from));
        let mut transfer = Printer {
            offsets: from..end,
            remaining: self.count,
            encoder: match self.format {
                Format::Value => Some(Encoder::values(terminal)),
                Format::Json => Some(Encoder::json(terminal)),
                Format::Raw => None,
            },
            output: Output::open()?,
        };
        let outcome = if self.read_committed {
            transfer.run_committed(&log, &bar).await
        } else {
            transfer.run(&log, false, &bar).await.map(|()| None)
        };
        if let Some(stable) = transfer.output.finish().await.and(outcome)? {
            console.warn(format_args!(
                "{name}: stopped at an open transaction, which began at offset {stable} and has not \
                 ended in the tiered log; tier more, or read without --read-committed"
            ));
        }
        Ok(())
    }

    fn check(&self, terminal: bool) -> Outcome {
        let problem = match (self.from, self.to) {
            (Place::Offset(from), Some(Place::Offset(to))) if to < from => {
                format!("--to {to} is below --from {from}")
            }
            (Place::Time(from), Some(Place::Time(to))) if to < from => {
                "the time of --to is before that of --from".to_owned()
            }
            _ if terminal && self.format == Format::Raw => {
                "--format raw is binary, and stdout is a terminal; redirect it to a file or a pipe"
                    .to_owned()
            }
            _ => return Ok(()),
        };
        Err(Failure::Usage(problem))
    }
}

struct Printer {
    /// The offsets that are still wanted.
    offsets: Range<i64>,
    /// How many more records are wanted, if there is a limit.
    remaining: Option<u64>,
    /// `None` for whole batches.
    encoder: Option<Encoder>,
    output: Output,
}

impl Printer {
    /// If an open transaction stopped the read, returns its first offset.
    async fn run_committed(&mut self, log: &RemoteLog, bar: &ProgressBar) -> Outcome<Option<i64>> {
        let mut known = self.offsets.start;
        loop {
            self.run(log, true, bar).await?;
            if self.remaining == Some(0) || self.offsets.is_empty() {
                return Ok(None);
            }
            // The transaction may have ended in a segment that was tiered meanwhile.
            let end = log.view().await?.high_watermark;
            let stable = log.last_stable_offset().await?;
            if stable <= known.max(self.offsets.start) {
                return Ok((stable < end.min(self.offsets.end)).then_some(stable));
            }
            known = stable;
        }
    }

    async fn run(&mut self, log: &RemoteLog, committed: bool, bar: &ProgressBar) -> Outcome {
        let from = self.offsets.start;
        let end = self.offsets.end;
        let mut batches = if committed {
            log.committed_batches(from)
        } else {
            log.batches(from)
        };
        while self.offsets.start < end && self.remaining != Some(0) {
            let next = match timeout(LINGER, batches.next()).await {
                Ok(next) => next,
                Err(_) => {
                    self.output.flush().await?;
                    batches.next().await
                }
            };
            let batch = match next {
                Some(Ok(batch)) if batch.base_offset() < end => batch,
                Some(Err(error)) if !is_hole_from(&error, end) => return Err(explain(error)),
                _ => break,
            };
            match self.encoder {
                Some(encoder) => self.write_records(log, &batch, encoder).await?,
                None => self.write_batch(log, &batch).await?,
            }
            bar.inc(batch.next_offset().abs_diff(self.offsets.start));
            self.offsets.start = batch.next_offset();
        }
        Ok(())
    }

    async fn write_records(&mut self, log: &RemoteLog, batch: &Batch, encoder: Encoder) -> Outcome {
        for record in self.take_records(log, batch)? {
            if is_large(&record) {
                self.output
                    .stream(move |out| encoder.encode(&record, out))
                    .await?;
                continue;
            }
            let encoded = encoder.encode(&record, self.output.buffer());
            encoded.map_err(|error| Failure::io("encode a record", &error))?;
            self.output.flush_if_full().await?;
        }
        Ok(())
    }

    async fn write_batch(&mut self, log: &RemoteLog, batch: &Batch) -> Outcome {
        match self.remaining {
            // Only the first batch can hold records that do not count.
            Some(_) if batch.base_offset() < self.offsets.start => {
                self.take_records(log, batch)?;
            }
            Some(remaining) if !batch.is_control() => {
                self.remaining = Some(remaining.saturating_sub(batch.record_count().into()));
            }
            _ => {}
        }
        self.output.buffer().extend_from_slice(batch.bytes());
        self.output.flush_if_full().await
    }

    /// The batch's records that are wanted, which are subtracted from `remaining`.
    fn take_records(&mut self, log: &RemoteLog, batch: &Batch) -> Outcome<Vec<Record>> {
        if batch.is_control() {
            return Ok(Vec::new());
        }
        let records = batch.records();
        let mut records = records.map_err(|error| explain(error.context(log.partition())))?;
        records.retain(|record| self.offsets.contains(&record.offset));
        if let Some(remaining) = &mut self.remaining {
            records.truncate(usize::try_from(*remaining).unwrap_or(usize::MAX));
            *remaining -= records.len() as u64;
        }
        Ok(records)
    }
}

/// Whether a record's line, which can be six times its size, is too large to be held whole.
fn is_large(record: &Record) -> bool {
    let headers = record.headers.iter();
    let headers = headers.map(|h| h.key.len() + h.value.as_ref().map_or(0, |value| value.len()));
    let fields = [&record.key, &record.value].into_iter().flatten();
    fields
        .map(|field| field.len())
        .chain(headers)
        .sum::<usize>()
        > 1 << 20
}

/// After a compacted or aborted stretch, the search for the next batch can run on past the end.
fn is_hole_from(error: &Error, end: i64) -> bool {
    let unreadable = matches!(error.kind(), ErrorKind::Missing | ErrorKind::Corrupt);
    unreadable && error.offsets().is_some_and(|hole| hole.start >= end)
}

fn explain(error: Error) -> Failure {
    let skip = |gone: Range<i64>| format!("--from {} reads what follows", gone.end);
    match (error.kind(), error.offsets()) {
        (ErrorKind::BelowStart, Some(gone)) => Failure::from(error).advise(skip(gone)),
        (ErrorKind::Missing, Some(gone)) => Failure::from(error).advise(skip(gone)).advise(REPAIR),
        (ErrorKind::Corrupt, _) => Failure::of_damage(error),
        _ => error.into(),
    }
}
