//! The demo's log. Each value is a function of its offset, so any misplaced record shows.

use std::path::Path;

use segue::format::{Batch, BatchBuilder};

use crate::failure::{Failure, Outcome};

/// With the two below, this makes batches of a producer's default 16 KiB and segments of 12 MiB.
const VALUE_BYTES: usize = 1 << 10;
const RECORDS_A_BATCH: i64 = 16;
const BATCHES_A_SEGMENT: usize = 760;

/// The first record's time; each next one is a millisecond later.
const FIRST_TIMESTAMP: i64 = 1_700_000_000_000;

/// Kafka's format for a history of one entry: epoch 0 from offset 0.
const EPOCH_CHECKPOINT: &str = "0\n1\n0 0\n";

fn value(offset: i64) -> Vec<u8> {
    offset.to_be_bytes().repeat(VALUE_BYTES / size_of::<i64>())
}

/// Writes a partition folder, and returns how many records it has.
pub async fn write_log(dir: &Path, segments: u16) -> Outcome<i64> {
    let failed = |error: std::io::Error| {
        let action = format!("write the demo's log to {}", dir.display());
        Failure::io(action, &error).advise("set TMPDIR to a folder with more room")
    };
    tokio::fs::create_dir(dir).await.map_err(failed)?;
    let checkpoint = dir.join("leader-epoch-checkpoint");
    tokio::fs::write(checkpoint, EPOCH_CHECKPOINT)
        .await
        .map_err(failed)?;
    let mut next = 0_i64;
    for _ in 0..segments {
        let path = dir.join(format!("{next:020}.log"));
        let mut bytes = Vec::new();
        for _ in 0..BATCHES_A_SEGMENT {
            let mut batch = BatchBuilder::new(next, 0);
            for offset in next..next + RECORDS_A_BATCH {
                batch = batch.record(FIRST_TIMESTAMP + offset, None, Some(&value(offset)));
            }
            bytes.extend_from_slice(batch.build()?.bytes());
            next += RECORDS_A_BATCH;
        }
        tokio::fs::write(path, bytes).await.map_err(failed)?;
    }
    Ok(next)
}

/// Sees that a replay has every record once, in order and as written.
#[derive(Default)]
pub struct Checker {
    next: i64,
}

impl Checker {
    pub fn check(&mut self, batch: &Batch) -> Outcome {
        for record in batch.records()? {
            let expected = value(self.next);
            if record.offset != self.next || record.value.as_deref() != Some(expected.as_slice()) {
                return Err(self.failure());
            }
            self.next += 1;
        }
        Ok(())
    }

    pub fn finish(self, written: i64) -> Outcome {
        if self.next == written {
            Ok(())
        } else {
            Err(self.failure())
        }
    }

    fn failure(&self) -> Failure {
        Failure::Failed(format!(
            "the replay differs from what was written at offset {}; this is a bug in segue",
            self.next
        ))
    }
}
