//! Keeps a replicator's lag up to date while its sink is stuck and it therefore reads nothing.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Progress;
use super::reader::SourceReader;
use crate::format::Position;
use crate::metrics::{self, GaugeShare};

const INTERVAL: Duration = Duration::from_secs(1);

/// Runs until it is dropped. It does nothing while the cursor is at the high watermark.
pub(super) async fn report(
    reader: &SourceReader,
    progress: &watch::Sender<Progress>,
) -> Infallible {
    let mut gauge = GaugeShare::new(metrics::REPLICATION_LAG);
    let mut changes = progress.subscribe();
    let lag = |progress: &Progress| {
        (progress.high_watermark - progress.saved.offset)
            .max(0)
            .unsigned_abs()
    };
    loop {
        let before = changes.borrow_and_update().clone();
        gauge.set(lag(&before));
        if lag(&before) == 0 {
            // The sender outlives this.
            let _ = changes.changed().await;
            continue;
        }
        sleep(INTERVAL).await;
        if progress.borrow().delivered == before.delivered {
            Box::pin(poll_source(reader, progress, before.high_watermark)).await;
        }
    }
}

/// Ignores errors, since the run itself reports a failing source.
async fn poll_source(reader: &SourceReader, progress: &watch::Sender<Progress>, end: i64) {
    let grown = async {
        reader.buffer.wait(Position::at(end)).await?;
        reader.buffer.source().view_at(end).await
    };
    if let Ok(Ok(view)) = timeout(INTERVAL, grown).await {
        progress.send_if_modified(|progress| {
            std::mem::replace(&mut progress.high_watermark, view.high_watermark)
                != view.high_watermark
        });
    }
}
