//! How long a paced reader waits at segment borders, in each prefetch mode.
//!
//! Each row is named `READER/MODE`. A fetch's wait is the time to obtain its MiB; at a border that
//! includes the manifest and, for the reader that behaves as Kafka does, the indexes.

mod plot;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::process::ExitCode;

use segue::prefetch::PrefetchMode;

use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::{PACED_SEGMENT, PAUSE, Paced, Reader, Waits};
use crate::support::report::{self, Targets};
use crate::support::run::{Run, Runs};
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{Result, mib};

/// The modes, and the borders that each crosses under one seed: fewer where each takes longer.
const MODES: [(PrefetchMode, u64); 3] = [
    (PrefetchMode::Across, 20),
    (PrefetchMode::Within, 14),
    (PrefetchMode::Off, 6),
];

/// A wait that a consumer would not tell from its own pause.
const UNNOTICED_MS: f64 = 5.0;

fn main() -> ExitCode {
    support::main(conduct, Paced::measure)
}

fn conduct(options: &Options) -> Result<()> {
    let selected =
        |reader: Reader, mode: PrefetchMode| options.selects(&format!("{reader}/{mode}"));
    let any = |reader: Reader| MODES.iter().any(|(mode, _)| selected(reader, *mode));
    if !Reader::BY_BYTE
        .into_iter()
        .chain(Reader::BY_OFFSET)
        .any(any)
    {
        return Ok(());
    }
    introduce(options);
    let mut targets = Targets::default();
    let mut drawing = None;
    for reader in Reader::BY_BYTE {
        let mut modes = [None, None, None];
        for (runs, (mode, borders)) in modes.iter_mut().zip(MODES) {
            if selected(reader, mode) {
                *runs = Some(measure(options, reader, mode, borders)?);
            }
        }
        let [Some(across), within, _] = modes else {
            continue;
        };
        judge(&mut targets, reader, &across, within.as_ref());
        if let Some(within) = within {
            drawing = Some(plot::draw(
                reader,
                &within.0[0].samples,
                &across.0[0].samples,
            ));
        }
    }
    if Reader::BY_OFFSET.into_iter().all(any) {
        let [kafka, host] =
            Reader::BY_OFFSET.map(|reader| measure(options, reader, MODES[0].0, MODES[0].1));
        let kafka = kafka?;
        let host = host?;
        let wait = |runs: &Runs| Waits::of(runs).borders.median();
        targets.at_most(
            "Median border wait, a host's format / Kafka's",
            wait(&host) / wait(&kafka),
            1.1,
        );
        targets.at_least(
            "Rate, a host's format / Kafka's",
            host.median(Run::rate) / kafka.median(Run::rate),
            0.9,
        );
    }
    targets.print();
    if let Some(path) = &options.plot {
        let drawing = drawing.ok_or("a plot needs one reader in both `within` and `across`")?;
        fs::write(path, drawing).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(())
}

fn introduce(options: &Options) {
    let size = mib(PACED_SEGMENT);
    let seeds = options.seeds;
    report::section(
        "cross_segment",
        format!(
            "{size} MiB segments under the S3 model, a pause of {PAUSE:?} after each MiB, the \
             default budget. Waits are in ms and pooled over {seeds} seeds, without each run's \
             cold first fetch. Rates are medians and counts are totals."
        ),
    );
    report::header(
        "Reader/mode",
        &[
            "Borders",
            "Border median",
            "p95",
            "p99",
            "% under 5 ms",
            "Others' median",
            "p99",
            "MiB/s",
            "Downloaded / delivered",
            "Requests",
            "Hedges",
        ],
    );
}

/// Measures and prints one row.
fn measure(options: &Options, reader: Reader, mode: PrefetchMode, usual: u64) -> Result<Runs> {
    let asked = options.borders.map(|all| all.div_ceil(options.seeds));
    let borders = match asked {
        Some(asked) if mode == PrefetchMode::Across => asked,
        Some(asked) => asked.min(usual),
        None => options.pick(usual, usual * 2 / 3),
    };
    let job = Paced {
        log: match reader {
            Reader::Whole | Reader::Kafka => Paced::log(borders),
            Reader::Pages => Log::real(borders + 1, PACED_SEGMENT),
            Reader::HostPages => Log::real(borders + 1, PACED_SEGMENT).hosts(),
        },
        reader,
        mode: mode.to_string(),
    };
    let runs = Stage::new([job.log])?.runs(&Model::s3(), options.seeds, &job)?;
    let Waits { borders, others } = Waits::of(&runs);
    report::row(
        format!("{reader}/{mode}"),
        &[
            borders.count(),
            borders.median(),
            borders.percentile(95.0),
            borders.percentile(99.0),
            borders.percent_under(UNNOTICED_MS),
            others.median(),
            others.percentile(99.0),
            runs.median(Run::rate),
            runs.median(Run::amplification),
            runs.total(Run::requests),
            runs.total(|run| run.hedges as f64),
        ],
    );
    Ok(runs)
}

fn judge(targets: &mut Targets, reader: Reader, across: &Runs, within: Option<&Runs>) {
    let borders = Waits::of(across).borders;
    targets.at_most(
        format!("{reader}: median border wait, ms"),
        borders.median(),
        2.0,
    );
    if let Some(within) = within {
        let gain = Waits::of(within).borders.median() / borders.median();
        targets.at_least(
            format!("{reader}: median border wait, within / across"),
            gain,
            20.0,
        );
    }
    let unnoticed = borders.percent_under(UNNOTICED_MS);
    targets.at_least(
        format!("{reader}: % of borders under 5 ms"),
        unnoticed,
        95.0,
    );
    let amplification = across.median(Run::amplification);
    targets.at_most(
        format!("{reader}: downloaded / delivered"),
        amplification,
        1.1,
    );
}
