//! The command line. Cargo hands the same arguments to every benchmark, so each accepts them all.

use std::env;
use std::num::NonZeroU64;
use std::path::PathBuf;

use super::Result;

const USAGE: &str = "usage: cargo bench --bench NAME -- [FILTER]... [OPTION]...

  FILTER       run only what has this in its name
  --seeds N    seeds of the S3 model for each measurement (default 5)
  --quick      one seed and less data
  --borders N  cross_segment, replay paced: borders to cross over all seeds
  --plot FILE  cross_segment, replay sweep: draw the result as SVG
  --minutes N  soak: run, and for this long";

/// The fewest whose median shrugs off two unlucky runs.
const SEEDS: u64 = 5;

/// What was asked for.
#[derive(Debug, Default)]
pub struct Options {
    pub filters: Vec<String>,
    pub seeds: u64,
    pub quick: bool,
    pub borders: Option<u64>,
    pub plot: Option<PathBuf>,
    pub minutes: Option<u64>,
}

impl Options {
    /// Reads this process's arguments.
    pub fn parse() -> Result<Self> {
        let mut options = Self::default();
        let mut seeds = None;
        let mut args = env::args().skip(1).filter(|arg| arg != "--bench");
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--quick" => options.quick = true,
                "--seeds" => seeds = Some(count(&arg, args.next())?),
                "--borders" => options.borders = Some(count(&arg, args.next())?),
                "--minutes" => options.minutes = Some(count(&arg, args.next())?),
                "--plot" => options.plot = Some(args.next().ok_or("--plot needs a file")?.into()),
                flag if flag.starts_with('-') => {
                    return Err(format!("{flag} is not an option\n\n{USAGE}").into());
                }
                filter => options.filters.push(filter.to_owned()),
            }
        }
        options.seeds = seeds.unwrap_or(options.pick(SEEDS, 1));
        Ok(options)
    }

    /// Whether the filters let `name` run.
    pub fn selects(&self, name: &str) -> bool {
        let name = format!("{}/{name}", env!("CARGO_CRATE_NAME"));
        self.filters.is_empty() || self.filters.iter().any(|part| name.contains(part.as_str()))
    }

    /// `full`, or `quick` under `--quick`.
    pub fn pick<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }
}

fn count(flag: &str, value: Option<String>) -> Result<u64> {
    let count = value.and_then(|text| text.parse::<NonZeroU64>().ok());
    let count = count.ok_or_else(|| format!("{flag} needs a whole number above 0"))?;
    Ok(count.get())
}
