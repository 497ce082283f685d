//! The examples do what they say.

#[allow(dead_code)]
#[path = "../../../examples/broker/main.rs"]
mod broker;
#[allow(dead_code)]
#[path = "../../../examples/commit_log/main.rs"]
mod commit_log;
#[allow(dead_code)]
#[path = "../../../examples/json_lines.rs"]
mod json_lines;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::log::fixtures::{files, stored_batches};

const FOLDER: &str = "SEGUE_EXAMPLE_BROKER";

/// Runs the broker in a process of its own, and kills it after so many lines and microseconds. Returns
/// what it printed.
fn run_broker(folder: &Path, kill: Option<(usize, u64)>) -> Vec<String> {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args([
            "the_broker_loses_nothing_that_it_acknowledged",
            "--nocapture",
        ])
        .env(FOLDER, folder)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = Vec::new();
    for line in BufReader::new(child.stdout.take().unwrap()).lines() {
        lines.push(line.unwrap());
        if let Some((_, delay)) = kill.filter(|(after, _)| *after == lines.len()) {
            std::thread::sleep(std::time::Duration::from_micros(delay));
            child.kill().unwrap();
        }
    }
    // One that was killed has no code.
    assert!(
        child.wait().unwrap().code().is_none_or(|code| code == 0),
        "{lines:?}"
    );
    lines
}

fn records(lines: &[String], word: &str) -> BTreeSet<String> {
    let records = lines.iter().filter_map(|line| line.split_once(word));
    records.map(|(_, record)| record.to_owned()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_broker_loses_nothing_that_it_acknowledged_however_it_is_killed() {
    if let Some(folder) = std::env::var_os(FOLDER) {
        return broker::run(Path::new(&folder), 100).await.unwrap();
    }
    let dir = tempfile::tempdir().unwrap();
    let mut rng = SmallRng::seed_from_u64(1);
    let mut acknowledged = BTreeSet::new();
    for _ in 0..12 {
        // From its start to its last reads.
        let kill = (rng.random_range(1..120), rng.random_range(0..20_000));
        acknowledged.extend(records(
            &run_broker(dir.path(), Some(kill)),
            "acknowledged ",
        ));
    }

    let last = run_broker(dir.path(), None);

    acknowledged.extend(records(&last, "acknowledged "));
    let consumed = records(&last, "consumed ");
    assert!(acknowledged.len() > 200 && acknowledged.is_subset(&consumed));
    assert!(consumed.iter().all(|record| record.ends_with("kept")));
    for partition in 0..8 {
        let standby = stored_batches(&dir.path().join(format!("standby/orders-{partition}")));
        assert!(
            standby
                .iter()
                .zip(0..)
                .all(|(batch, offset)| batch.base_offset() == offset)
        );
        let own = acknowledged
            .iter()
            .filter(|record| record.starts_with(&partition.to_string()));
        let mut offsets =
            own.map(|record| record.split(' ').nth(1).unwrap().parse::<usize>().unwrap());
        assert!(offsets.all(|offset| offset < standby.len()));
        for broker in 0..2 {
            let local = files(
                &dir.path()
                    .join(format!("broker-{broker}/orders-{partition}")),
                ".log",
            );
            assert!(
                local.iter().all(|file| !file.ends_with("0.log")),
                "{local:?}"
            );
        }
    }
}

#[tokio::test]
async fn json_lines_are_read_back_from_the_middle_of_a_segment() {
    assert_eq!(json_lines::run().await.unwrap(), Vec::from_iter(755..1000));
}

#[tokio::test(flavor = "multi_thread")]
async fn two_replicas_get_all_of_a_commit_log_whose_files_are_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let written = Vec::from_iter((0..commit_log::MESSAGES).map(commit_log::payload));
    for received in commit_log::run(folder.path()).await.unwrap() {
        assert!(received == written);
    }
    assert_eq!(files(&folder.path().join("log"), ".log").len(), 1);
}
