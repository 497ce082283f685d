//! The consumer of [`rounds`](crate::rounds) on every mix of partitions, budget and link, in each mode.

use std::fmt::Write;
use std::time::Duration;

use segue::prefetch::PrefetchMode::{Across, Off, Within};

use crate::rounds::{LINKS, Rounds, SEGMENT};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::FETCH;
use crate::support::report::{self, Targets, figure};
use crate::support::run::{Run, Spread};
use crate::support::s3::Model;
use crate::support::stage::side_by_side;
use crate::support::{GIB, MIB, Result, mib};
use crate::{FEW_SEEDS, TIGHT_BUDGET};

/// The longest runs first, so that the others run beside them.
const PARTITIONS: [u64; 5] = [512, 128, 32, 8, 1];
const BUDGETS: [u64; 3] = [TIGHT_BUDGET, 256 * MIB, GIB];

/// A run lasts for the longest of this many fair rounds, these seconds, and the time that the link takes for
/// these bytes. What is prefetched and unread at its end is a fixed loss, which must not decide the result.
const ROUNDS: f64 = 3.0;
const SECONDS: f64 = 4.0;
const BYTES: u64 = GIB;

const LEAST_RATIO: f64 = 0.97;

struct Cell {
    link: u32,
    partitions: u64,
    budget: u64,
    /// In mode `across`.
    rate: f64,
    /// That, over the rate of the faster other mode.
    ratio: f64,
}

pub fn sweep(options: &Options, targets: &mut Targets) -> Result<()> {
    let seeds = options.seeds.min(FEW_SEEDS);
    report::section(
        "sweep",
        format!("MiB/s of one consumer in Kafka's rounds, from a cold start, over {seeds} seeds."),
    );
    report::header(
        "Link, partitions, budget",
        &["`across`", "`within`", "`off`"],
    );
    let mut cells = Vec::new();
    for link in LINKS {
        let jobs = PARTITIONS
            .into_iter()
            .flat_map(|partitions| jobs(link, partitions, 1.0));
        let cases =
            Vec::from_iter(jobs.flat_map(|job| (1..=seeds).map(move |seed| (job.clone(), seed))));
        let model = |seed| Model::s3().with_link(link).with_seed(seed);
        let runs = side_by_side(link, &cases, |(job, seed)| job.run(model(*seed)))?;
        let median = |runs: &[Run]| Spread::of(runs.iter().map(Run::rate)).median();
        let rates = Vec::from_iter(runs.chunks(seeds as usize).map(median));
        for (partitions, rates) in PARTITIONS
            .into_iter()
            .zip(rates.chunks(1 + 2 * BUDGETS.len()))
        {
            for (budget, pair) in BUDGETS.into_iter().zip(rates[1..].chunks(2)) {
                let label = format!("{link} MiB/s, {partitions}, {} MiB", mib(budget));
                let rate = pair[0];
                let ratio = pair[0] / pair[1].max(rates[0]);
                report::row(&label, &[rate, pair[1], rates[0]]);
                if ratio < LEAST_RATIO {
                    targets.at_least(
                        format!("{label}: across / the faster other"),
                        ratio,
                        LEAST_RATIO,
                    );
                }
                cells.push(Cell {
                    link,
                    partitions,
                    budget,
                    rate,
                    ratio,
                });
            }
        }
    }
    let least = cells.iter().map(|cell| cell.ratio).fold(f64::MAX, f64::min);
    targets.at_least(
        "The worst cell: across / the faster other",
        least,
        LEAST_RATIO,
    );
    if let Some(file) = &options.plot {
        std::fs::write(file, draw(&cells)?)?;
    }
    Ok(())
}

/// The cells of the sweep in which `across` can fall behind, for longer.
pub fn steady(_: &Options, targets: &mut Targets) -> Result<()> {
    const LONGER: f64 = 5.0;
    report::section(
        "steady",
        format!("Cells of the sweep, for {LONGER} times as long."),
    );
    let figures = [
        "`across`",
        "`within`",
        "Downloaded / delivered, `across`",
        "`within`",
    ];
    report::header("Link, partitions, budget", &figures);
    let cells = [
        (25, 32, TIGHT_BUDGET),
        (25, 512, GIB),
        (100, 512, GIB),
        (600, 128, 256 * MIB),
        (600, 128, GIB),
    ];
    for (link, partitions, budget) in cells {
        let pair =
            Vec::from_iter(jobs(link, partitions, LONGER).filter(|job| job.budget == budget));
        let runs = side_by_side(link, &pair, |job| job.run(Model::s3().with_link(link)))?;
        let label = format!("{link} MiB/s, {partitions}, {} MiB", mib(budget));
        let row =
            [Run::rate, Run::amplification].map(|figure| [figure(&runs[0]), figure(&runs[1])]);
        report::row(&label, row.as_flattened());
        targets.at_least(
            format!("{label}: across / within"),
            row[0][0] / row[0][1],
            LEAST_RATIO,
        );
    }
    Ok(())
}

/// Mode `off`, which has no use for a budget; then `across` and `within` with each. They last `scale` times
/// the usual time.
fn jobs(link: u32, partitions: u64, scale: f64) -> impl Iterator<Item = Rounds> {
    let seconds =
        scale * SECONDS.max(mib(BYTES).max(ROUNDS * mib(partitions * FETCH)) / f64::from(link));
    let each = (seconds * f64::from(link)) as u64 * MIB / partitions;
    let job = move |(budget, mode): (u64, segue::prefetch::PrefetchMode)| Rounds {
        log: Log::linked(each / SEGMENT + 2, SEGMENT),
        partitions,
        budget,
        mode: mode.to_string(),
        time: Duration::from_secs_f64(seconds),
    };
    let budgeted = BUDGETS
        .into_iter()
        .flat_map(|budget| [(budget, Across), (budget, Within)]);
    [(TIGHT_BUDGET, Off)].into_iter().chain(budgeted).map(job)
}

/// A grid for each link, with partitions across and budgets down. Its colours show on light and dark
/// pages alike.
fn draw(cells: &[Cell]) -> Result<String> {
    const CELL: (usize, usize) = (120, 30);
    const PANEL: usize = 150;
    const LEFT: usize = 130;
    let caption =
        "MiB/s in mode across, and its ratio to the faster of within and off. Modelled S3.";
    let height = LINKS.len() * PANEL + 20;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" width="760" role="img" font-family="system-ui, sans-serif" font-size="12" fill="#7d8590" text-anchor="middle">
<title>{caption}</title>
<text x="380" y="{}">{caption}</text>
"##,
        height - 8
    );
    for cell in cells {
        let panel = PANEL * LINKS.iter().filter(|link| **link < cell.link).count();
        let column = PARTITIONS.iter().filter(|n| **n < cell.partitions).count();
        let row = BUDGETS
            .iter()
            .filter(|budget| **budget < cell.budget)
            .count();
        let x = LEFT + column * CELL.0;
        let y = panel + 40 + row * CELL.1;
        let (colour, strength) = if cell.ratio >= LEAST_RATIO {
            ("#2f81f7", 0.4 * cell.rate / f64::from(cell.link))
        } else {
            ("#d9650f", 0.4)
        };
        let width = CELL.0 - 2;
        let height = CELL.1 - 2;
        let middle = x + CELL.0 / 2;
        writeln!(
            svg,
            r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}" fill-opacity="{strength:.2}"/>"#
        )?;
        let mut label = |x: usize, y: usize, text: String| {
            writeln!(svg, r#"<text x="{x}" y="{y}">{text}</text>"#)
        };
        label(
            middle,
            y + 18,
            format!("{} ({:.2} ×)", figure(cell.rate), cell.ratio),
        )?;
        if row == 0 {
            let plural = if cell.partitions == 1 { "" } else { "s" };
            label(
                middle,
                y - 8,
                format!("{} partition{plural}", cell.partitions),
            )?;
        }
        if column == 0 {
            label(LEFT / 2, y + 18, format!("Budget {} MiB", mib(cell.budget)))?;
        }
        if (row, column) == (0, 0) {
            label(LEFT / 2, y - 8, format!("Link {} MiB/s", cell.link))?;
        }
    }
    Ok(svg + "</svg>\n")
}
