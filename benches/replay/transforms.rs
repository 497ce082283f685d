//! What compression and encryption cost a reader: at borders, flat out, and at random places.

use std::fs;
use std::time::Instant;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rcgen::{KeyPair, PKCS_RSA_SHA256};
use segue::RemoteStorageManager;
use segue::prefetch::PrefetchOptions;
use segue::storage::{Bucket, Compression, EncryptionKey, IndexType, LogSegmentData, StoreOptions};
use serde::{Deserialize, Serialize};

use crate::support::child::{self, KEY_ID, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::{PACED_SEGMENT, Paced, Reader, Source, Waits};
use crate::support::report::{self, Targets};
use crate::support::run::Run;
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{GIB, KIB, MIB, Result};
use crate::throughput::cpu_per_gib;
use crate::{DEFAULT_BUDGET, Job, TIGHT_BUDGET, check_memory};

const SCATTERED_BYTES: u64 = 64 * KIB;

/// Each form's name, its chunk size, and whether it is compressed. The log's batches repeat, so
/// compression shrinks it far more than real data; encryption alone shows data that does not shrink.
const FORMS: [(&str, u64, bool); 3] = [
    ("Both, 1 MiB chunks", MIB, true),
    ("Both, 4 MiB chunks", 4 * MIB, true),
    ("Encrypted, 1 MiB chunks", MIB, false),
];

struct Figures {
    border_ms: f64,
    cpu: f64,
}

pub fn transforms(options: &Options, targets: &mut Targets) -> Result<()> {
    let about = "A log of 1 GiB in 16 MiB segments. The border wait is the Kafka-like reader's; the rate and \
                 the CPU are those of batches by offset, flat out, with the default budget.";
    report::section("transforms", about);
    let log = Log::real(GIB / PACED_SEGMENT, PACED_SEGMENT);
    let plain = Stage::new([log])?;
    let columns = [
        "Border wait, median ms",
        "MiB/s",
        "CPU s a GiB",
        "Peak RSS, MiB",
        "MiB/s with 32 MiB",
        "Its peak RSS, MiB",
    ];
    report::header("Stored", &columns);
    let base = measure("Plain", &plain, log, options, targets)?;
    for (name, chunk, compressed) in FORMS {
        let stage = transformed(&plain, log, chunk, compressed)?;
        let figures = measure(name, &stage, log, options, targets)?;
        targets.under(
            format!("{name}: border wait / plain"),
            figures.border_ms / base.border_ms,
            2.0,
        );
        let least =
            base.cpu + decoding_cost(&fs::read(plain.file(&log.key(0)))?, chunk, compressed)?;
        targets.at_most(
            format!("{name}: CPU / that of a plain read and bare decoding"),
            figures.cpu / least,
            1.2,
        );
        if !compressed {
            let run = stage.run(Model::no_tail(), &Job::Scattered(Scattered { log, chunk }))?;
            targets.at_most(
                format!("{name}: random reads, downloaded / chunks needed"),
                run.amplification(),
                1.01,
            );
        }
    }
    Ok(())
}

fn measure(
    name: &str,
    stage: &Stage,
    log: Log,
    options: &Options,
    targets: &mut Targets,
) -> Result<Figures> {
    let runs = |job| stage.runs(&Model::s3(), options.seeds, &job);
    let paced = runs(Job::Paced(Paced {
        log,
        reader: Reader::Kafka,
        mode: "across".to_owned(),
    }))?;
    let flat = runs(Job::Batches(log, DEFAULT_BUDGET))?;
    let tight = runs(Job::Batches(log, TIGHT_BUDGET))?;
    let border_ms = Waits::of(&paced).borders.median();
    let cpu = flat.median(cpu_per_gib);
    let rates = [&flat, &tight].map(|runs| runs.median(Run::rate));
    report::row(
        name,
        &[
            border_ms,
            rates[0],
            cpu,
            flat.peak_rss(),
            rates[1],
            tight.peak_rss(),
        ],
    );
    check_memory(targets, name, &flat, DEFAULT_BUDGET);
    check_memory(
        targets,
        format!("{name}, with 32 MiB"),
        &tight,
        TIGHT_BUDGET,
    );
    Ok(Figures { border_ms, cpu })
}

/// A stage with an encrypted copy of the log.
fn transformed(plain: &Stage, log: Log, chunk: u64, compressed: bool) -> Result<Stage> {
    let stage = Stage::new([])?;
    fs::write(
        stage.key_file(),
        KeyPair::generate_for(&PKCS_RSA_SHA256)?.serialize_pem(),
    )?;
    let options = StoreOptions::default()
        .create(true)
        .key(EncryptionKey::from_file(KEY_ID, stage.key_file())?)
        .encrypt_with(KEY_ID)
        .chunk_size(chunk)
        .compression(if compressed {
            Compression::Zstd
        } else {
            Compression::Off
        });
    tokio::runtime::Runtime::new()?.block_on(async {
        let from =
            Bucket::open(&plain.file("").to_string_lossy(), &StoreOptions::default()).await?;
        let to = Bucket::open(&stage.file("").to_string_lossy(), &options).await?;
        for (number, segment) in (0..).zip(log.metadata()?) {
            let mut data = LogSegmentData::new(plain.file(&log.key(number)));
            for index in IndexType::ALL
                .iter()
                .filter(|index| **index != IndexType::Transaction)
            {
                data = data.with_index(*index, from.fetch_index(&segment, *index).await?);
            }
            to.copy_log_segment_data(&segment, &data).await?;
        }
        Result::Ok(())
    })?;
    Ok(stage)
}

/// The seconds that the two libraries alone take for a GiB like `segment`, with their buffers ready.
fn decoding_cost(segment: &[u8], chunk: u64, compressed: bool) -> Result<f64> {
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[0; 32]).map_err(|_| "no key")?);
    let nonce = || Nonce::assume_unique_for_key([0; 12]);
    let mut stored = segment[..chunk as usize].to_vec();
    if compressed {
        stored = zstd::bulk::compress(&stored, 0)?;
    }
    key.seal_in_place_append_tag(nonce(), Aad::empty(), &mut stored)
        .map_err(|_| "not sealed")?;
    let mut decompressor = zstd::bulk::Decompressor::new()?;
    let mut out = vec![0; chunk as usize];
    let mut copy = stored.clone();
    let mut seconds = 0.0;
    for _ in 0..GIB / chunk {
        copy.copy_from_slice(&stored);
        let began = Instant::now();
        let opened = key
            .open_in_place(nonce(), Aad::empty(), &mut copy)
            .map_err(|_| "not opened")?;
        if compressed {
            decompressor.decompress_to_buffer(opened, &mut out[..])?;
        }
        seconds += began.elapsed().as_secs_f64();
    }
    Ok(seconds)
}

/// The job of one small read at a random place in each segment.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scattered {
    log: Log,
    chunk: u64,
}

impl Scattered {
    /// What it calls delivered is the chunks that those reads touch.
    pub async fn measure(self) -> Result<Run> {
        let segue = child::open(PrefetchOptions::default()).await?;
        let source = Source::new(self.log)?;
        segue.snapshot(&self.log.id()?).await?;
        let meter = Meter::start()?;
        let mut rng = StdRng::seed_from_u64(0);
        let mut chunks = 0;
        for segment in 0..self.log.segments {
            let start = rng.random_range(0..self.log.segment_bytes - SCATTERED_BYTES);
            source
                .fetch(&segue, segment, start, Some(SCATTERED_BYTES))
                .await?
                .finish()
                .await?;
            chunks += (start + SCATTERED_BYTES).div_ceil(self.chunk) - start / self.chunk;
        }
        meter.stop(chunks * self.chunk, Vec::new())
    }
}
