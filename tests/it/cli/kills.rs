//! SIGKILL in the middle of `replicate` and `upload`.
//!
//! The seed chooses how far each run must have got; `SEGUE_SEED` gives another. Where exactly the
//! signal then lands is up to the scheduler.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::{env, fs};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;
use segue::format::BatchBuilder;

use super::shell::{Running, Shell, log_bytes, log_size, name_of};
use crate::log::fixtures::{CHECKPOINT, Epochs, Folder, checkpoint, files};

const KILLS: usize = 20;

/// The segments by which the moment of the kill moves on from run to run.
const STRIDE: usize = 2;
const SEGMENTS: usize = (KILLS + 1) * STRIDE;
const SEGMENT_OFFSETS: usize = 20;

const HISTORY: Epochs<'static> = &[(0, 0), (2, 210), (3, 600)];

fn generator() -> StdRng {
    let seed = env::var("SEGUE_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("seed {seed}");
    StdRng::seed_from_u64(seed)
}

fn source() -> Folder {
    let borders = (0..=SEGMENTS).map(|number| (number * SEGMENT_OFFSETS) as i64);
    Folder::orders(&borders.collect::<Vec<_>>(), HISTORY)
}

/// Asserts that the signal is what ended the process.
#[track_caller]
fn kill(running: Running) {
    let run = running.stop(Signal::KILL);
    let signal = Some(Signal::KILL.as_raw());
    assert_eq!(run.status.signal(), signal, "{}", run.stderr);
}

#[test]
fn a_replica_has_each_batch_once_after_twenty_kills() {
    let shell = Shell::new();
    let source = source();
    let mut rng = generator();
    shell.upload(source.path());
    let objects = files(&shell.objects(), ".log");
    let size_below = |segment: usize| -> u64 {
        let sizes = objects[..segment]
            .iter()
            .map(|log| log.metadata().unwrap().len());
        sizes.sum()
    };
    let replica = shell.path("replica");
    let aside = shell.path("aside");
    let line = "replicate store orders-0 --to replica --start-at earliest --segment-bytes 2KiB";

    let mut cursors = BTreeSet::new();
    for wall in (1..=KILLS).map(|round| round * STRIDE) {
        let target = rng.random_range(size_below(wall - STRIDE) + 1..=size_below(wall));
        // Opening a pipe that has no writer blocks, so the run cannot finish before it is killed.
        fs::rename(&objects[wall], &aside).unwrap();
        let made = Command::new("mkfifo").arg(&objects[wall]).status();
        assert!(made.unwrap().success());

        let mut running = shell.start(line, "");
        running.until(|| log_size(&replica) >= target);
        kill(running);
        assert!(log_size(&replica) <= size_below(wall));
        fs::rename(&aside, &objects[wall]).unwrap();
        let listed = shell.run("cursor ls --state replica --json").ok();
        cursors.insert(listed.json()[0]["offset"].as_i64().unwrap());
    }
    assert!(cursors.len() > 1, "no run resumed from a later cursor");

    shell.run(line).ok().says("resumes");
    assert_eq!(log_bytes(&replica), log_bytes(source.path()));
    let epochs = fs::read_to_string(replica.join(CHECKPOINT)).unwrap();
    assert_eq!(epochs, checkpoint(HISTORY));
}

#[test]
fn a_killed_upload_shows_only_whole_segments_and_a_rerun_leaves_nothing_over() {
    const OBJECTS: usize = 3;
    let shell = Shell::new();
    let source = source();
    let mut rng = generator();
    // The active segment takes half a minute at the runs' rate, so none can finish.
    let end = SEGMENTS * SEGMENT_OFFSETS;
    let value = vec![b'x'; 2 << 20];
    let last = BatchBuilder::new(end as i64, 3).record(0, None, Some(&value));
    source.append(end as i64, &[last.build().unwrap()]);
    let whole = log_bytes(source.path());
    let stored = || {
        let topics = fs::read_dir(shell.path("store")).into_iter().flatten();
        let folders = topics
            .flatten()
            .flat_map(|topic| fs::read_dir(topic.path().join("0")));
        let names = folders.flatten().flatten().map(|entry| entry.file_name());
        names
            .filter(|name| name.to_string_lossy().ends_with(".rsm-manifest"))
            .count()
    };

    let mut lengths = BTreeSet::new();
    for round in 0..KILLS {
        let target = round * STRIDE + rng.random_range(1..=STRIDE);
        let line = "upload {} store --include-active --upload-rate 64KiB";
        let mut running = shell.start(line, source.path());
        running.until(|| stored() >= target);
        kill(running);

        shell.run("verify store").ok();
        let visible = shell.run("cat store orders-0 --format raw").ok().stdout;
        assert!(whole.starts_with(&visible) && visible.len() < whole.len());
        lengths.insert(visible.len());
    }
    assert!(lengths.len() > 1, "every kill came at the same point");

    shell.upload(source.path());
    let visible = shell.run("cat store orders-0 --format raw").ok().stdout;
    assert!(visible == whole);
    let verified = shell.run("verify store").ok();
    assert!(!verified.text().contains("orphan"), "{}", verified.text());
    assert_eq!(stored(), SEGMENTS + 1);
    let mut all = files(&shell.objects(), "");
    all.retain(|path| !name_of(path).ends_with(".record") && !name_of(path).contains("summary"));
    assert_eq!(
        all.len(),
        stored() * OBJECTS,
        "half-written files are left: {all:#?}"
    );
}
