//! The subcommands that only look: `ls`, `verify`, `bench` and `demo`.

use std::fs;

use serde_json::json;

use super::shell::{Shell, contents, name_of};
use crate::log::fixtures::{Folder, ONE_EPOCH, files};

#[test]
fn ls_describes_partitions_and_segments() {
    let shell = Shell::with_kafka("epochs-0");
    let mut partitions = shell.run("ls store --json").ok().json();
    let id = partitions[0]["topic_id"].take();
    let id = id.as_str().unwrap();
    assert_eq!(shell.objects(), shell.path(&format!("store/epochs-{id}/0")));
    let logs = files(&shell.objects(), ".log");
    let sizes: Vec<u64> = logs
        .iter()
        .map(|log| log.metadata().unwrap().len())
        .collect();
    let bytes: u64 = sizes.iter().sum();
    let wanted = json!([{
        "topic": "epochs", "partition": 0, "topic_id": null, "start_offset": 0, "next_offset": 54,
        "segments": 6, "bytes": bytes, "errors": [],
    }]);
    assert_eq!(partitions, wanted);
    shell.run("ls store").ok().prints("epochs-0").prints(id);

    let segments = shell.run("ls store epochs-0 --json").ok();
    assert_eq!(segments.column("start_offset"), [0, 9, 21, 30, 39, 48]);
    assert_eq!(segments.column("end_offset"), [8, 20, 29, 38, 47, 53]);
    assert_eq!(segments.column("bytes"), sizes);
    assert_eq!(segments.column("broker_id"), [-1; 6]);
    assert_eq!(
        segments.column("leader_epochs")[1],
        json!([[0, 9], [2, 15]])
    );
}

#[test]
fn ls_tells_dead_branches_from_live_ones() {
    let shell = Shell::with_orders();
    shell.upload(Folder::orders(&[0, 20, 50], &[(0, 0), (1, 30)]).path());
    let segments = shell.run("ls store orders-0 --json").ok();
    assert_eq!(segments.column("end_offset"), [19, 39, 49, 59]);
    assert_eq!(
        segments.column("branch"),
        ["live", "dead-tail", "live", "dead"]
    );
}

#[test]
fn ls_lists_the_rest_and_fails_if_a_manifest_is_damaged() {
    let shell = Shell::with_kafka("epochs-0");
    let manifest = shell.object(21, ".rsm-manifest");
    fs::write(&manifest, "{").unwrap();
    let run = shell.run("ls store epochs-0 --json").exits(1);
    let run = run.says(name_of(&manifest));
    assert_eq!(run.column("start_offset"), [0, 9, 30, 39, 48]);
}

#[test]
fn verify_lists_an_orphan_and_passes() {
    let shell = Shell::with_kafka("epochs-0");
    let summary = "epochs-0: ok; read 6 segments, 18 batches, 54 records (counting transaction";
    let sound = shell.run("verify store").ok().prints(summary);
    assert_eq!(sound.text().lines().count(), 1);

    fs::remove_file(shell.object(48, ".rsm-manifest")).unwrap();
    let run = shell.run("verify store epochs-0").ok().prints("orphan: ");
    run.prints(name_of(&shell.object(48, ".log")));
}

#[test]
fn verify_reports_every_problem_and_fails() {
    let shell = Shell::with_kafka("epochs-0");
    let (flipped, lost) = (shell.object(0, ".log"), shell.object(39, ".log"));
    let mut bytes = fs::read(&flipped).unwrap();
    bytes[100] ^= 1;
    fs::write(flipped, bytes).unwrap();
    fs::remove_file(shell.object(21, ".rsm-manifest")).unwrap();
    fs::remove_file(&lost).unwrap();

    let run = shell.run("verify store").exits(1).says("3 problems");
    assert_eq!(run.stderr.matches("to repair").count(), 1);
    run.prints("batch at offset 0 fails its CRC check")
        .prints("offsets 21 to 29 are missing")
        .prints(name_of(&lost));
}

#[test]
fn the_repair_that_is_advised_mends_a_damaged_segment_or_manifest() {
    for suffix in [".log", ".rsm-manifest"] {
        let shell = Shell::with_orders();
        fs::write(shell.object(20, suffix), "{").unwrap();
        for line in ["verify store", "cat store orders-0"] {
            let run = shell.run(line).exits(1);
            run.says("delete its .rsm-manifest").says("`segue upload`");
        }
        fs::remove_file(shell.object(20, ".rsm-manifest")).unwrap();
        let source = Folder::orders(&[0, 20, 40, 60], ONE_EPOCH);
        shell.upload(source.path()).says("uploaded 1 segment");
        shell.run("verify store").ok().prints("ok; read 3 segments");
    }
}

#[test]
fn what_a_damaged_manifest_blocks_points_to_verify_and_the_repair() {
    let (shell, source) = (Shell::with_orders(), Folder::orders(&[0, 20], ONE_EPOCH));
    fs::write(shell.object(20, ".rsm-manifest"), "{").unwrap();
    for line in [
        "cat store orders-0",
        "upload {} store",
        "retain store orders-0 --below 20",
        "replicate store orders-0 --to replica --local {}",
    ] {
        let run = shell.run_on(line, source.path()).exits(1);
        run.says("`segue verify`").says("delete its .rsm-manifest");
    }
}

#[test]
fn bench_reads_all_in_each_mode_and_writes_nothing() {
    let shell = Shell::with_kafka("epochs-0");
    let before = contents(&shell.path("store"));
    let bytes = shell.run("ls store --json").ok().json()[0]["bytes"].as_u64();
    let run = shell.run("bench store epochs-0 --pause 0s --json").ok();
    assert_eq!(run.column("mode"), ["off", "within", "across"]);
    assert_eq!(run.column("bytes"), [bytes.unwrap(); 3]);
    for waits in run.column("border_waits") {
        assert_eq!(waits["count"], 5);
    }
    assert_eq!(contents(&shell.path("store")), before);
}

#[test]
fn the_demo_measures_each_mode_says_what_is_simulated_and_cleans_up() {
    let shell = Shell::new();
    let run = shell.run("demo --segments 2").ok().prints("simulated");
    for mode in ["off", "within", "across"] {
        let mut rows = run.text().lines();
        let row = rows.find_map(|row| row.strip_prefix(mode)).unwrap();
        let borders = row.split_whitespace().next();
        assert_eq!(borders, Some("1"), "{}", run.text());
    }
    assert!(files(&shell.path(""), "").is_empty());
}
