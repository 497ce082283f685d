//! `segue replicate`.

use std::fs;
use std::ops::Range;

use rustix::process::Signal;

use super::shell::{Shell, contents, log_bytes, log_size};
use crate::log::fixtures::Isolation::Committed;
use crate::log::fixtures::{
    CHECKPOINT, Epochs, Folder, ONE_EPOCH, PARTITIONS, batch, batches, checkpoint, expected, files,
    joined, kafka_logs, stored_batches,
};

const REPLICATE: &str = "replicate store orders-0 --to replica";
const EARLIEST: &str = "replicate store orders-0 --to replica --start-at earliest";
const CURSORS: &str = "cursor ls --state replica --store store --json";

const FORKED: Epochs<'static> = &[(0, 0), (1, 30)];

/// Tiers `orders-0` as it is with these segments.
fn tier(shell: &Shell, borders: &[i64], history: Epochs<'_>) {
    shell.upload(Folder::orders(borders, history).path());
}

fn orders() -> Shell {
    let shell = Shell::new();
    tier(&shell, &[0, 20, 40], ONE_EPOCH);
    shell
}

#[track_caller]
fn assert_replica(shell: &Shell, offsets: Range<i64>, history: Epochs<'_>) {
    let wanted = joined(&batches(offsets, history));
    assert_eq!(log_bytes(&shell.path("replica")), wanted);
}

#[test]
fn kafkas_partitions_are_rebuilt_from_a_store_that_is_only_read() {
    let shell = Shell::with_kafka("");
    let before = contents(&shell.path("store"));
    for name in PARTITIONS {
        let flags = "--start-at earliest --segment-bytes 1KiB";
        shell
            .run(&format!("replicate store {name} --to logs/{name} {flags}"))
            .ok();
        let source = kafka_logs().join(name);
        let replica = shell.path("logs").join(name);
        assert_eq!(log_bytes(&replica), log_bytes(&source), "{name}");
        assert!(files(&replica, ".log").len() > 1, "{name}");
    }
    assert_eq!(contents(&shell.path("store")), before);

    shell.run("upload logs again --include-active").ok();
    let ids = |store| shell.run_on("ls {} --json", store).ok().column("topic_id");
    assert_eq!(ids("again"), ids("store"));
    let run = shell.run("cat again txn.orders-0 --format json --read-committed");
    assert_eq!(run.ok().records(), expected("txn.orders-0", Committed));
}

#[test]
fn a_new_cursor_starts_at_latest_says_what_it_skipped_and_never_moves_back() {
    let shell = orders();
    let run = shell.run(REPLICATE).ok();
    run.says("skipped offsets 0 to 39")
        .says("--start-at earliest");
    tier(&shell, &[0, 20, 40, 60], ONE_EPOCH);
    shell.run(EARLIEST).ok().says("only to a new cursor");
    assert_replica(&shell, 40..60, ONE_EPOCH);
}

#[test]
fn earliest_is_the_oldest_record_that_is_retained() {
    let shell = orders();
    shell.run("retain store orders-0 --below 20").ok();
    shell.run(EARLIEST).ok();
    assert_replica(&shell, 20..40, ONE_EPOCH);
}

#[test]
fn a_policy_decides_the_start_unless_the_flag_overrides_it() {
    let shell = orders();
    shell
        .run("start-at set earliest --state state --namespace billing")
        .ok();
    let line = "replicate store orders-0 --state state --namespace billing";
    let run = shell.run(&format!("{line} --to replica")).ok();
    run.says("the policy for the namespace billing");
    assert_replica(&shell, 0..40, ONE_EPOCH);

    shell
        .run(&format!("{line} --to late --cursor late --start-at latest"))
        .ok();
    assert!(log_bytes(&shell.path("late")).is_empty());
}

#[test]
fn a_local_folder_supplies_what_is_not_tiered() {
    let shell = orders();
    let local = Folder::orders(&[20, 40, 55], ONE_EPOCH);
    local.set_high_watermark(50);
    shell
        .run_on(&format!("{EARLIEST} --local {{}}"), local.path())
        .ok();
    assert_replica(&shell, 0..50, ONE_EPOCH);
    assert_eq!(shell.run(CURSORS).ok().column("status"), ["ahead"]);
    shell.run(REPLICATE).exits(1).says("--local");
}

#[test]
fn a_local_folder_supplies_everything_if_nothing_is_tiered() {
    let shell = orders();
    let local = Folder::orders(&[40, 55], ONE_EPOCH);
    local.set_high_watermark(50);
    shell.run("retain store orders-0 --below 40").ok();
    shell
        .run_on(&format!("{EARLIEST} --local {{}}"), local.path())
        .ok();
    assert_replica(&shell, 40..50, ONE_EPOCH);
}

#[test]
fn following_takes_new_segments_excludes_a_second_run_and_saves_on_sigterm() {
    let shell = orders();
    let has = |end| {
        let wanted = joined(&batches(0..end, ONE_EPOCH)).len() as u64;
        let replica = shell.path("replica");
        move || log_size(&replica) == wanted
    };
    let mut follower = shell.start(&format!("{EARLIEST} --follow"), "");
    follower.until(has(40));
    shell.run(REPLICATE).exits(1).says("in use");
    tier(&shell, &[0, 20, 40, 60], ONE_EPOCH);
    follower.until(has(60));

    follower.stop(Signal::TERM).exits(143);
    assert_replica(&shell, 0..60, ONE_EPOCH);
    assert_eq!(shell.run(CURSORS).ok().column("offset"), [60]);
}

#[test]
fn a_foreign_folder_is_refused_and_no_cursor_is_left() {
    let shell = orders();
    fs::create_dir(shell.path("replica")).unwrap();
    fs::write(shell.path("replica/notes.txt"), "mine").unwrap();
    let before = contents(&shell.path(""));
    for state in ["", "--state state", "--state store"] {
        let run = shell.run(&format!("{EARLIEST} {state}"));
        run.exits(1).says("notes.txt");
        assert_eq!(contents(&shell.path("")), before, "{state}");
    }
}

#[test]
fn a_cursor_whose_folder_is_lost_does_not_leave_a_hole() {
    let shell = orders();
    let line = format!("{EARLIEST} --state state");
    shell.run(&line).ok();
    fs::remove_dir_all(shell.path("replica")).unwrap();
    shell.run(&line).exits(1).says("behind the cursor");
}

#[test]
fn a_fork_exits_3_and_changes_nothing_until_it_is_told_to_rewind() {
    // The new leader's log is shorter than the replica, or longer.
    for end in [35, 50] {
        let shell = orders();
        shell.run(EARLIEST).ok();
        tier(&shell, &[0, 20, end], FORKED);
        let before = contents(&shell.path(""));
        let run = shell.run(REPLICATE).exits(3);
        run.says("epoch 0 ends at 30")
            .says("; to discard them, run it again with --on-fork rewind\n");
        assert_eq!(contents(&shell.path("")), before);
        assert_eq!(shell.run(CURSORS).ok().column("status"), ["diverged"]);

        let run = shell.run(&format!("{REPLICATE} --on-fork rewind")).ok();
        run.says("discarded offsets 30 to 39");
        assert_replica(&shell, 0..end, FORKED);
        let epochs = fs::read_to_string(shell.path("replica").join(CHECKPOINT));
        assert_eq!(epochs.unwrap(), checkpoint(FORKED));
    }
}

#[test]
fn replicas_that_disagree_on_where_a_compacted_epoch_starts_are_one_timeline() {
    // The cleaner has taken offsets 20 to 29, so a follower that was rebuilt since starts epoch 1 at 30.
    let replica = |election| {
        let folder = Folder::orders(&[], &[(0, 0), (1, election)]);
        folder.append(0, &[batch(0..20, 0)]);
        folder.append(20, &[batch(30..40, 1)]);
        folder.append(40, &[batch(40..45, 1)]);
        folder
    };
    for has_first_files in [true, false] {
        let shell = Shell::new();
        let leader = replica(20);
        shell.run_on("upload {} store", replica(30).path()).ok();
        if has_first_files {
            shell
                .run("cursor reset orders-0 --state state --store store --to 30")
                .ok();
        } else {
            leader.remove_segment(0);
            leader.remove_segment(20);
        }

        let line = "replicate store orders-0 --local {} --to out --state state --start-at earliest";
        shell.run_on(line, leader.path()).ok();

        let all = [batch(0..20, 0), batch(30..40, 1), batch(40..45, 1)];
        assert_eq!(
            stored_batches(&shell.path("out")),
            all[usize::from(has_first_files)..]
        );
    }
}
