//! The real `segue restore`, on a bucket of many partitions that a broker tiered.

use std::fs;
use std::process::Stdio;
use std::time::Instant;

use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::report::{self, Targets};
use crate::support::s3::Model;
use crate::support::stage::{BUCKET, Stage};
use crate::support::{KIB, Result};

const SEGMENTS: u64 = 100;

pub fn restore(options: &Options, targets: &mut Targets) -> Result<()> {
    report::section(
        "restore",
        "From the start of the command to its exit, for one broker. The bucket has no summaries.",
    );
    let log = Log::linked(SEGMENTS, 16 * KIB);
    let partitions = options.pick(1000, 100);
    let stage = Stage::new((0..partitions).map(|number| log.partition(number)))?;
    let node = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    fs::write(
        node.path().join("meta.properties"),
        "node.id=1\ncluster.id=bench\nversion=1\n",
    )?;
    let mut command = stage.command(env!("CARGO_BIN_EXE_segue"));
    command
        .args([
            "restore",
            &format!("s3://{BUCKET}"),
            "--brokers=1",
            "--log-dir",
        ])
        .arg(node.path())
        .stdout(Stdio::null());

    // The model reads a folder's names once.
    stage.server.set_model(Model::instant());
    let mut run = || -> Result<_> {
        let before = stage.server.stats();
        let began = Instant::now();
        let output = command.output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        Ok((began.elapsed().as_secs_f64(), stage.server.stats() - before))
    };
    run()?;
    stage.server.set_model(Model::s3());
    let (seconds, stats) = run()?;

    report::header("Partitions", &["Seconds", "Requests", "GETs of data"]);
    let label = format!("{partitions} of {SEGMENTS} segments");
    let data_gets = stats.data_gets as f64;
    report::row(&label, &[seconds, stats.requests as f64, data_gets]);
    targets.under(format!("{label}: seconds"), seconds, 60.0);
    targets.at_most(format!("{label}: GETs of data"), data_gets, 0.0);
    Ok(())
}
