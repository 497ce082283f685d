//! `segue retain`, and the guard on what a broker tiered.

use super::shell::{Shell, contents};
use crate::log::fixtures::{Folder, ONE_EPOCH, files};

fn starts(shell: &Shell) -> Vec<serde_json::Value> {
    let segments = shell.run("ls store orders-0 --json").ok();
    segments.column("start_offset")
}

#[test]
fn a_dry_run_lists_just_what_a_real_one_deletes() {
    let shell = Shell::with_orders();
    let before = contents(&shell.path("store"));
    let dry = shell.run("retain store orders-0 --below 59 --dry-run").ok();
    assert_eq!(contents(&shell.path("store")), before);

    let real = shell.run("retain store orders-0 --below 59").ok();
    assert_eq!(real.text(), dry.says("would delete 2 segments").text());
    assert_eq!(starts(&shell), [40]);
    let objects = |suffix| files(&shell.objects(), suffix).len();
    assert_eq!(objects("") - objects(".record"), 3);
    let below = shell.run("cat store orders-0 --from 39").exits(1);
    below.says("below the log start 40").says("--from earliest");
}

#[test]
fn a_segment_expires_only_when_its_newest_record_has() {
    let shell = Shell::with_orders();
    shell.run("retain store orders-0 --older-than 36500d").ok();
    assert_eq!(starts(&shell), [0, 20, 40]);
    // The time of offset 30.
    let run = shell.run("retain store orders-0 --older-than 2023-11-14T22:13:50Z");
    run.ok().says("it now starts at 20");
    assert_eq!(starts(&shell), [20, 40]);
}

#[test]
fn a_partition_that_was_emptied_still_ends_where_it_did() {
    let shell = Shell::with_orders();
    shell.run("retain store orders-0 --below 60").ok();
    let run = shell
        .run("cat store orders-0")
        .ok()
        .says("is empty at offset 60");
    assert_eq!(run.text(), "");
    shell
        .run("verify store")
        .ok()
        .prints("orders-0: ok; read 0 segments");
    assert_eq!(
        shell.run("ls store --json").ok().column("next_offset"),
        [60]
    );
}

#[test]
fn what_a_broker_tiered_is_changed_only_by_force() {
    let shell = Shell::with_orders();
    shell.edit_manifests(r#""brokerId":-1"#, r#""brokerId":3"#);
    let longer = Folder::orders(&[0, 20, 40, 60, 80, 80], ONE_EPOCH);
    let lines = ["retain store orders-0 --below 20", "upload {} store"];

    let before = contents(&shell.path("store"));
    let dry = shell.run("retain store orders-0 --below 20 --dry-run").ok();
    dry.says("warning: orders-0 was tiered by broker 3")
        .says("would delete 1 segment");
    for line in lines {
        let run = shell.run_on(line, longer.path()).exits(1);
        run.says("tiered by broker 3").says("--force");
    }
    assert_eq!(contents(&shell.path("store")), before);
    for line in lines.iter().rev() {
        shell.run_on(&format!("{line} --force"), longer.path()).ok();
    }
    assert_eq!(starts(&shell), [20, 40, 60]);
}

#[test]
fn only_force_deletes_what_a_cursor_has_yet_to_read() {
    let shell = Shell::with_orders();
    shell
        .run("cursor reset orders-0 --state store --store store --to 20")
        .ok();

    for dry_run in ["--dry-run", ""] {
        let run = shell.run(&format!("retain store orders-0 --below 60 {dry_run}"));
        run.ok()
            .says("the cursor default has yet to read offset 20")
            .says("1 segment");
    }
    shell
        .run("retain store orders-0 --below 60 --force")
        .ok()
        .says("it is now empty");
}
