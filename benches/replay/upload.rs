//! Tiering one large segment. The server paces and counts the bytes but does not store them, so
//! that its disk is not what gets measured.

use std::path::PathBuf;

use segue::RemoteStorageManager;
use segue::prefetch::PrefetchOptions;
use segue::storage::LogSegmentData;
use serde::{Deserialize, Serialize};

use crate::Job;
use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::report::{self, Targets};
use crate::support::run::Run;
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{GIB, MIB, Result, mib};

/// The job of copying `file` to the store as the one segment of `log`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Upload {
    log: Log,
    file: PathBuf,
}

impl Upload {
    /// It has no samples.
    pub async fn measure(self) -> Result<Run> {
        let segue = child::open(PrefetchOptions::default()).await?;
        let segments = self.log.metadata()?;
        let data = LogSegmentData::new(self.file);
        let meter = Meter::start()?;
        segue.copy_log_segment_data(&segments[0], &data).await?;
        let run = meter.stop(self.log.bytes(), Vec::new())?;
        if run.server.bytes_in < run.delivered || run.server.open_uploads > 0 {
            return Err("the server did not get the whole segment".into());
        }
        Ok(run)
    }
}

/// The rate and memory of an upload.
pub fn upload(options: &Options, targets: &mut Targets) -> Result<()> {
    let model = Model {
        discard_uploads: true,
        ..Model::s3()
    };
    let connection = model.connection_mib_per_s.ok_or("the model has no rate")?;
    let about = format!("One segment from a file, at up to {connection} MiB/s on each connection.");
    report::section("upload", about);
    let log = Log::real(1, options.pick(GIB, 256 * MIB));
    let stage = Stage::new([log])?;
    let file = stage.file(&log.key(0));
    let runs = stage.runs(&model, options.seeds, &Job::Upload(Upload { log, file }))?;

    let rate = runs.median(Run::rate);
    report::header("Segment", &["MiB/s", "Requests", "CPU s", "Peak RSS, MiB"]);
    let figures = [
        rate,
        runs.median(Run::requests),
        runs.median(|run| run.cpu_seconds),
        runs.peak_rss(),
    ];
    report::row(format!("{} MiB", mib(log.bytes())), &figures);
    targets.at_least("Rate / one connection's", rate / connection, 3.0);
    targets.at_most("Peak RSS, MiB", runs.peak_rss(), 128.0);
    Ok(())
}
