//! `segue cat`.

use std::io::Read;
use std::{fs, thread};

use super::shell::{Shell, folder_of, folder_of_mib, log_bytes, name_of};
use crate::log::fixtures::Isolation::{Committed, Uncommitted};
use crate::log::fixtures::{
    ONE_EPOCH, PARTITIONS, batches, consume, expected, joined, kafka_logs, stored_batches,
};

#[test]
fn records_are_those_of_kafkas_consumer_from_every_offset_in_both_isolation_levels() {
    let shell = Shell::with_kafka("");
    let threads = thread::available_parallelism().unwrap().get() + 1;
    for name in PARTITIONS {
        let stored = stored_batches(&kafka_logs().join(name));
        let end = stored.last().unwrap().next_offset();
        for (isolation, flag) in [(Uncommitted, ""), (Committed, "--read-committed")] {
            let all = expected(name, isolation);
            let check = |from: i64| {
                let line = format!("cat store {name} --format json --from {from} {flag}");
                let wanted = &all[all.partition_point(|record| record.offset < from)..];
                assert_eq!(shell.run(&line).ok().records(), wanted, "{line}");
            };
            thread::scope(|scope| {
                for first in 0..threads {
                    let offsets = (0..=end).skip(first).step_by(threads);
                    scope.spawn(|| offsets.for_each(&check));
                }
            });
        }
    }
}

#[test]
fn raw_output_is_kafkas_files_byte_for_byte_in_every_prefetch_mode() {
    let shell = Shell::with_kafka("");
    for name in PARTITIONS {
        for mode in ["across", "within", "off"] {
            let line = format!("cat store {name} --format raw --prefetch {mode}");
            let stored = log_bytes(&kafka_logs().join(name));
            assert_eq!(shell.run(&line).ok().stdout, stored, "{line}");
        }
    }
}

#[test]
fn raw_output_has_the_whole_batches_at_both_ends() {
    let shell = Shell::with_orders();
    for limit in ["--to 41", "--count 24"] {
        let run = shell.run(&format!(
            "cat store orders-0 --format raw --from 17 {limit}"
        ));
        assert_eq!(run.ok().stdout, joined(&batches(15..45, ONE_EPOCH)));
    }
}

#[test]
fn from_to_and_count_choose_the_records() {
    let shell = Shell::with_orders();
    // The record at offset 21 is from 22:13:41.
    for (flags, offsets) in [
        ("--from earliest", 0..60),
        ("--from latest", 0..0),
        ("--from 18 --to 23", 18..23),
        ("--from 57 --to 1000", 57..60),
        ("--from 18 --count 3", 18..21),
        ("--to 2 --count 3", 0..2),
        ("--count 0", 0..0),
        ("--from 2023-11-14T22:13:41Z", 21..60),
        ("--from 2023-11-14T22:13:41.001Z", 22..60),
        ("--from 2023-11-15T00:13:41+02:00", 21..60),
        ("--from 2001-01-01T00:00:00Z", 0..60),
        ("--from 2099-01-01T00:00:00Z", 0..0),
    ] {
        let run = shell.run(&format!("cat store orders-0 --format json {flags}"));
        assert_eq!(run.ok().offsets(), offsets.collect::<Vec<i64>>(), "{flags}");
    }
}

#[test]
fn json_is_valid_and_lossless_for_any_bytes() {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    let mut values: Vec<_> = bytes.chunks(1).map(Some).collect();
    let texts = ["", "\"}\n{\\", "é\u{2028}🦀", r#"{"base64":"AA=="}"#];
    values.extend(texts.map(|text| Some(text.as_bytes())));
    values.extend([None, Some(&bytes[..]), Some(&b"\xed\xa0\x80"[..])]);
    let shell = Shell::new();
    let folder = folder_of(values);
    shell.upload(folder.path());
    let run = shell.run("cat store orders-0 --format json").ok();
    assert_eq!(run.records(), consume(&stored_batches(folder.path())));
}

#[test]
fn values_reach_a_pipe_unchanged_with_an_empty_line_for_a_null() {
    let shell = Shell::new();
    shell.upload(folder_of([Some(&b"\x1b[0m\xff"[..]), None, Some(&b"last"[..])]).path());
    let run = shell.run("cat store orders-0").ok();
    assert_eq!(run.stdout, b"\x1b[0m\xff\n\nlast\n");
    assert_eq!(run.stderr, "");
}

#[test]
fn a_committed_read_says_where_an_open_transaction_stopped_it() {
    let run = Shell::with_kafka("txn.orders-0").run("cat store txn.orders-0 --read-committed");
    run.ok().says("open transaction, which began at offset 60");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let shell = Shell::new();
    // Far more than a pipe holds, so that a write must fail.
    shell.upload(folder_of_mib(4).path());
    for format in ["value", "json", "raw"] {
        let mut cat = shell.start("cat store orders-0 --format {}", format);
        let mut pipe = cat.child.stdout.take().unwrap();
        pipe.read_exact(&mut [0; 10]).unwrap();
        drop(pipe);
        assert_eq!(cat.finish().ok().stderr, "");
    }
}

/// Asserts that `cat` writes what is below `damage` and then fails with all of `words`; and that
/// the records on either side can be read.
#[track_caller]
fn assert_stops_at(shell: &Shell, damage: i64, words: &[&str]) {
    let sound = batches(0..damage, ONE_EPOCH);
    let mut raw = shell.run("cat store orders-0 --format raw").exits(1);
    assert_eq!(raw.stdout, joined(&sound));
    raw = raw.says("segue upload --repair");
    for word in words {
        raw = raw.says(word);
    }
    let json = "cat store orders-0 --format json";
    assert_eq!(shell.run(json).exits(1).records(), consume(&sound));
    let before = shell.run(&format!("{json} --to {damage}")).ok();
    assert_eq!(before.records(), consume(&sound));
    let after = shell.run(&format!("{json} --from 40")).ok();
    assert_eq!(after.records(), consume(&batches(40..60, ONE_EPOCH)));
}

#[test]
fn a_flipped_byte_stops_it_after_the_last_sound_batch() {
    let shell = Shell::with_orders();
    let object = shell.object(20, ".log");
    let mut bytes = fs::read(&object).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&object, bytes).unwrap();
    let segment = name_of(&object).strip_suffix(".log").unwrap();
    assert_stops_at(&shell, 20, &[segment, "checksum"]);
    shell.edit_manifests("", "");
    assert_stops_at(&shell, 35, &[segment, "offset 35", "CRC"]);
}

#[test]
fn a_missing_object_stops_it_after_the_segment_before() {
    let shell = Shell::with_orders();
    let object = shell.object(20, ".log");
    fs::remove_file(&object).unwrap();
    assert_stops_at(&shell, 20, &[name_of(&object), "offsets 20 to 39"]);
}

#[test]
fn a_missing_middle_segment_is_not_stepped_over() {
    let shell = Shell::with_orders();
    for suffix in [".rsm-manifest", ".indexes", ".log"] {
        fs::remove_file(shell.object(20, suffix)).unwrap();
    }
    let words = ["orders-0", "offsets 20 to 39 are missing", "--from 40"];
    assert_stops_at(&shell, 20, &words);
}

#[test]
fn it_stops_before_a_time_and_takes_a_plain_date() {
    let shell = Shell::with_orders();
    let cat = |range| {
        shell
            .run(&format!("cat store orders-0 --format json {range}"))
            .ok()
            .offsets()
    };
    // The time of offset 30.
    assert_eq!(
        cat("--from 2023-11-14 --to 2023-11-14T22:13:50Z"),
        Vec::from_iter(0..30)
    );
    assert_eq!(cat("--from 50 --to 2023-11-15"), Vec::from_iter(50..60));
}

#[test]
fn a_committed_read_that_a_later_hole_leaves_undecided_fails() {
    use crate::log::fixtures::Entry::{Commit, Data};
    let shell = Shell::new();
    let segments: [&[_]; 4] = [
        &[Data(1), Commit(1)],
        &[Data(2)],
        &[Commit(2)],
        &[Data(3), Commit(3)],
    ];
    shell.upload(crate::log::fixtures::written(&segments, crate::log::fixtures::ONE_EPOCH).path());
    std::fs::remove_file(shell.object(3, ".rsm-manifest")).unwrap();
    let cat = |to| {
        shell.run(&format!(
            "cat store orders-0 --read-committed --format json --to {to}"
        ))
    };
    assert_eq!(cat(2).ok().offsets(), [0]);
    assert_eq!(
        cat(3).exits(1).says("offsets 3 to 3 are missing").offsets(),
        [0]
    );
}

#[test]
fn a_large_record_is_written_as_a_small_one_is() {
    let shell = Shell::new();
    let values = [vec![0; 3 << 20], vec![0xff; 3 << 20]];
    shell.upload(super::shell::folder_of(values.iter().map(|value| Some(&value[..]))).path());
    let records = shell.run("cat store orders-0 --format json").ok().records();
    let read = records.into_iter().map(|record| record.value.unwrap());
    assert!(read.eq(["00", "ff"].map(|byte| byte.repeat(3 << 20))));
}
