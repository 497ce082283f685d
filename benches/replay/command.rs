//! The real `segue cat`, from the start of its process to its exit, with every byte compared.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use segue::prefetch::PrefetchMode;

use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::report::{self, Targets};
use crate::support::run::{Run, Runs, resident};
use crate::support::s3::{Faults, Model};
use crate::support::stage::{BUCKET, Stage};
use crate::support::{MIB, Result, mib};
use crate::{DEFAULT_BUDGET, check_memory};

/// A process's peak memory is gone once it exits, so it is read after each this many bytes.
const SAMPLE_EVERY: u64 = 4 * MIB;

fn raw_cat(stage: &Stage, log: Log) -> Command {
    let mut command = stage.command(env!("CARGO_BIN_EXE_segue"));
    command
        .args(["cat", &format!("s3://{BUCKET}"), &log.name()])
        .args(["--format", "raw"])
        .stdin(Stdio::null());
    command
}

fn cat(stage: &Stage, log: Log, mode: PrefetchMode) -> Result<Run> {
    let mut command = raw_cat(stage, log);
    command
        .args(["--prefetch", &mode.to_string()])
        .stdout(Stdio::piped());
    let before = stage.server.stats();
    let began = Instant::now();
    let mut child = command.spawn()?;
    let drained = drain(&mut child, log);
    let status = child.wait()?;
    let seconds = began.elapsed().as_secs_f64();
    let run = drained?;
    if !status.success() {
        return Err(format!("segue cat failed ({status})").into());
    }
    log.check_length(run.delivered)?;
    Ok(Run {
        seconds,
        server: stage.server.stats() - before,
        ..run
    })
}

/// Checks and counts the child's output. Returning closes the pipe, which ends the child.
fn drain(child: &mut Child, log: Log) -> Result<Run> {
    let mut output = child.stdout.take().ok_or("the child has no pipe")?;
    let mut buffer = vec![0; MIB as usize];
    let mut run = Run::default();
    let mut next_sample = 0;
    loop {
        let count = output.read(&mut buffer)?;
        if count == 0 {
            return Ok(run);
        }
        log.check(run.delivered, &buffer[..count])?;
        run.delivered += count as u64;
        if run.delivered >= next_sample {
            next_sample += SAMPLE_EVERY;
            run.peak_rss = resident(child.id(), "VmHWM").unwrap_or(run.peak_rss);
        }
    }
}

fn seconds(runs: &Runs) -> f64 {
    runs.median(|run| run.seconds)
}

fn header(label: &str) {
    let figures = [
        "Seconds",
        "MiB/s",
        "Requests",
        "Faults",
        "Downloaded / delivered",
        "Peak RSS, MiB",
    ];
    report::header(label, &figures);
}

/// Measures and prints one row.
fn enter(label: &str, stage: &Stage, log: Log, mode: PrefetchMode, seeds: u64) -> Result<Runs> {
    let runs = Runs::over(seeds, |seed| {
        stage.server.set_model(Model::s3().with_seed(seed));
        cat(stage, log, mode)
    })?;
    let figures = [
        seconds(&runs),
        runs.median(Run::rate),
        runs.median(Run::requests),
        runs.median(|run| run.server.faults as f64),
        runs.median(Run::amplification),
        runs.peak_rss(),
    ];
    report::row(label, &figures);
    Ok(runs)
}

/// `segue cat` into the null device, as the peers discard their bytes. Its CPU time is that of this process's children
/// meanwhile, so nothing else may end.
pub fn discarding(stage: &Stage, log: Log, budget: u64) -> Result<Run> {
    let children_seconds = || -> Result<f64> {
        let stat = std::fs::read_to_string("/proc/self/stat")?;
        let (_, fields) = stat
            .rsplit_once(") ")
            .ok_or("/proc/self/stat is malformed")?;
        let ticks = fields.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<std::result::Result<f64, _>>()? / 100.0)
    };
    let mut command = raw_cat(stage, log);
    command
        .args(["--memory", &budget.to_string()])
        .stdout(Stdio::null());
    let before = stage.server.stats();
    let cpu = children_seconds()?;
    let began = Instant::now();
    let mut child = command.spawn()?;
    let mut peak_rss = 0;
    let status = loop {
        peak_rss = resident(child.id(), "VmHWM").unwrap_or(peak_rss);
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(std::time::Duration::from_millis(5)),
        }
    };
    let seconds = began.elapsed().as_secs_f64();
    let server = stage.server.stats() - before;
    if !status.success() || server.data_bytes < log.bytes() {
        return Err(format!("segue cat did not read the log ({status})").into());
    }
    Ok(Run {
        delivered: log.bytes(),
        seconds,
        cpu_seconds: children_seconds()? - cpu,
        peak_rss,
        server,
        ..Run::default()
    })
}

/// What crossing borders gains on small segments.
pub fn small(options: &Options, targets: &mut Targets) -> Result<()> {
    let log = Log::real(options.pick(384, 192), MIB);
    report::section(
        "small",
        format!(
            "`segue cat --format raw` on {} segments of 1 MiB. Mode `within` has one seed, since \
             its time is already the sum of as many requests.",
            log.segments
        ),
    );
    header("Mode");
    let stage = Stage::new([log])?;
    let across = enter("across", &stage, log, PrefetchMode::Across, options.seeds)?;
    let within = enter("within", &stage, log, PrefetchMode::Within, 1)?;
    targets.at_least(
        "Speed, across / within",
        seconds(&within) / seconds(&across),
        8.0,
    );
    check_memory(targets, "across", &across, DEFAULT_BUDGET);
    Ok(())
}

/// What a misbehaving store costs.
pub fn faults(options: &Options, targets: &mut Targets) -> Result<()> {
    let log = Log::real(options.pick(50, 10), 15 * MIB);
    let faults = Faults {
        throttle: 0.10,
        cut: 0.05,
        silent: 0.02,
        ..Faults::default()
    };
    report::section(
        "faults",
        format!(
            "`segue cat --format raw` on {} MiB, with {}% of requests answered 503, {}% of bodies \
             cut and {}% gone silent.",
            mib(log.bytes()),
            report::figure(100.0 * faults.throttle),
            report::figure(100.0 * faults.cut),
            report::figure(100.0 * faults.silent)
        ),
    );
    header("Store");
    let stage = Stage::new([log])?;
    let sound = enter("Sound", &stage, log, PrefetchMode::Across, options.seeds)?;
    stage.server.set_faults(faults);
    let faulty = enter("Faulty", &stage, log, PrefetchMode::Across, options.seeds)?;
    targets.at_most(
        "Time, faulty / sound",
        seconds(&faulty) / seconds(&sound),
        4.0,
    );
    check_memory(targets, "Sound", &sound, DEFAULT_BUDGET);
    check_memory(targets, "Faulty", &faulty, DEFAULT_BUDGET);
    Ok(())
}
