//! The subcommands that only look: `ls`, `verify`, `bench` and `demo`.

use std::fs;

use segue::format::Uuid;
use serde_json::json;

use super::shell::{Shell, contents, name_of};
use crate::log::fixtures::{Folder, ONE_EPOCH, copy_folder, files};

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

    let orphan = shell
        .objects()
        .join(format!("{:020}-{}.log", 54, Uuid::random()));
    fs::write(&orphan, "an upload that was killed").unwrap();
    let run = shell.run("verify store epochs-0").ok().prints("orphan: ");
    run.prints(name_of(&orphan));
}

#[test]
fn verify_reports_every_problem_and_fails() {
    let shell = Shell::with_kafka("epochs-0");
    let flipped = shell.object(0, ".log");
    let lost = shell.object(39, ".log");
    let mut bytes = fs::read(&flipped).unwrap();
    bytes[100] ^= 1;
    fs::write(flipped, bytes).unwrap();
    fs::remove_file(shell.object(21, ".rsm-manifest")).unwrap();
    fs::remove_file(&lost).unwrap();

    let run = shell.run("verify store").exits(1).says("3 problems");
    assert_eq!(run.stderr.matches("--repair").count(), 1);
    run.prints("fail their checksum")
        .prints("offsets 21 to 29 are missing")
        .prints(name_of(&lost));
}

#[test]
fn the_repair_that_is_advised_fixes_a_damaged_segment_or_manifest() {
    for (base, suffix) in [
        (0, ".log"),
        (20, ".log"),
        (0, ".rsm-manifest"),
        (40, ".rsm-manifest"),
    ] {
        let shell = Shell::with_orders();
        fs::write(shell.object(base, suffix), "{").unwrap();
        for line in ["verify store", "cat store orders-0"] {
            shell.run(line).exits(1).says("`segue upload --repair`");
        }
        let source = Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH);
        let repair = shell.run_on("upload {} store --repair", source.path());
        repair.ok().says("uploaded 1 segment");
        shell.run("verify store").ok().prints("ok; read 3 segments");
    }
}

#[test]
fn a_damaged_manifest_blocks_only_what_depends_on_it() {
    let shell = Shell::with_orders();
    let source = Folder::orders(&[0, 20], ONE_EPOCH);
    let manifest = shell.object(20, ".rsm-manifest");
    fs::write(&manifest, "").unwrap();
    for line in ["cat store orders-0", "upload {} store"] {
        let run = shell.run_on(line, source.path()).exits(1);
        run.says(name_of(&manifest)).says("upload");
    }
    for committed in ["", "--read-committed"] {
        let cat = |range| {
            shell.run(&format!(
                "cat store orders-0 --format json {range} {committed}"
            ))
        };
        assert_eq!(cat("--to 20").ok().offsets(), Vec::from_iter(0..20));
        assert_eq!(cat("--from 40").ok().offsets(), Vec::from_iter(40..60));
    }
    shell.run("retain store orders-0 --below 40").ok();
    shell.run("verify store").ok().prints("ok; read 1 segment");
}

#[test]
fn verify_fails_if_it_finds_nothing_to_verify() {
    let shell = Shell::with_orders();
    shell
        .run("verify store --key-prefix mistyped/")
        .exits(1)
        .says("has no partitions");
    shell
        .run("verify store --topic order")
        .exits(1)
        .says("it has orders-0");
}

#[test]
fn verify_advises_nothing_about_segments_that_it_cannot_decode() {
    let shell = Shell::with_orders();
    shell.edit_manifests(r#""version":"1""#, r#""version":"9""#);
    let run = shell.run("verify store --json").exits(1);
    assert!(
        !run.stderr.contains("repair") && !run.stderr.contains("delete"),
        "{}",
        run.stderr
    );
    let problems = run.json()[0]["problems"].take();
    let kinds = Vec::from_iter(
        problems
            .as_array()
            .unwrap()
            .iter()
            .map(|p| p["kind"].clone()),
    );
    assert_eq!(kinds, ["Unsupported"; 3]);
}

#[test]
fn verify_deletes_only_old_orphans_of_its_own_and_of_a_sound_partition() {
    let shell = Shell::with_orders();
    let orphan = shell
        .objects()
        .join(format!("{:020}-{}.log", 60, Uuid::random()));
    let foreign = shell.objects().join("notes.txt");
    for path in [&orphan, &foreign] {
        fs::write(path, "left over").unwrap();
    }
    shell.run("verify store --delete-orphans 1h").ok();
    assert!(orphan.exists());

    let manifest = shell.object(20, ".rsm-manifest");
    let bytes = fs::read(&manifest).unwrap();
    fs::remove_file(&manifest).unwrap();
    shell
        .run("verify store --delete-orphans 0s")
        .exits(1)
        .says("orphans were kept");
    fs::write(&manifest, bytes).unwrap();

    let found = shell
        .run("verify store --delete-orphans 0s --json")
        .ok()
        .json();
    assert!(!orphan.exists() && foreign.exists());
    assert_eq!(
        (
            &found[0]["deleted_orphans"][0]["bytes"],
            &found[0]["records"]
        ),
        (&json!(9), &json!(60))
    );
    assert!(
        found[0]["orphans"][0]["key"]
            .as_str()
            .unwrap()
            .ends_with("notes.txt")
    );
}

#[test]
fn a_topic_selects_its_partitions_and_ls_totals_them() {
    let shell = Shell::with_kafka("");
    for name in ["orders-0", "orders-1"] {
        let folder = Folder::new(name);
        copy_folder(
            Folder::orders(&[0, 20, 40], ONE_EPOCH).path(),
            folder.path(),
        );
        shell.upload(folder.path());
    }
    assert_eq!(
        shell
            .run("ls store --topic orders --json")
            .ok()
            .column("partition"),
        [0, 1]
    );
    shell
        .run("ls store --topic orders")
        .ok()
        .prints("total: 2 partitions, 4 segments, ");
    assert_eq!(
        shell
            .run("verify store --topic orders")
            .ok()
            .text()
            .lines()
            .count(),
        2
    );

    shell
        .run("retain store --topic orders --older-than 2023-11-15")
        .ok();
    let starts = shell.run("ls store --json").ok().column("start_offset");
    assert_eq!(starts, [0, 0, 0, 0, 40, 40, 0]);
    shell.run("retain store --below 5").exits(2);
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
