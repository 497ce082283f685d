//! `segue upload`.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::shell::{Shell, contents, log_bytes};
use crate::log::fixtures::Isolation::Committed;
use crate::log::fixtures::{
    CHECKPOINT, Folder, ONE_EPOCH, batches, copy_folder, expected, files, joined, kafka_logs,
    stored_batches,
};

const TXN: &str = "txn.orders-0";

#[test]
fn a_log_directory_gives_its_live_partitions_and_is_not_written_to() {
    let shell = Shell::new();
    let logs = shell.path("logs");
    copy_folder(&kafka_logs(), &logs);
    for state in ["delete", "future", "stray"] {
        let name = format!("gone-0.0123456789abcdef0123456789abcdef-{state}");
        copy_folder(&logs.join("epochs-0"), &logs.join(name));
    }
    fs::create_dir(logs.join("lost+found")).unwrap();
    fs::write(logs.join("meta.properties"), "version=1\n").unwrap();
    let before = contents(&logs);

    assert!(shell.upload(&logs).stdout.is_empty());
    let listed = shell.run("ls store --json").ok();
    let topics = [
        "append-time",
        "codecs",
        "compacted_keys",
        "epochs",
        "txn.orders",
    ];
    assert_eq!(listed.column("topic"), topics);
    assert_eq!(listed.column("next_offset"), [63, 121, 105, 54, 74]);
    assert_eq!(contents(&logs), before);
}

#[test]
fn the_active_segment_goes_only_on_request_and_nothing_goes_twice() {
    let shell = Shell::new();
    let source = kafka_logs().join("epochs-0");
    let first = shell.run_on("upload {} store", &source).ok();
    first.says("uploaded 5 segments").says("--include-active");
    shell.upload(&source).says("uploaded 1 segment");
    let before = contents(&shell.path("store"));
    shell.upload(&source).says("6 already tiered");
    assert_eq!(contents(&shell.path("store")), before);
}

#[test]
fn paths_may_have_spaces_accents_and_a_trailing_slash() {
    let shell = Shell::new();
    let source = shell.path("vieux dépôt/my_topic.v-2-7");
    copy_folder(&kafka_logs().join("epochs-0"), &source);
    shell.upload(Path::new("vieux dépôt/my_topic.v-2-7/"));
    let store = "größe 100% #1/";
    fs::rename(shell.path("store"), shell.path(store.trim_end_matches('/'))).unwrap();

    let url = url::Url::from_directory_path(shell.path(store)).unwrap();
    for store in [store, url.as_str()] {
        let run = shell.run_on("cat {} my_topic.v-2-7 --format raw", store);
        assert_eq!(run.ok().stdout, log_bytes(&source), "{store}");
    }
}

#[test]
fn a_folder_gives_the_same_records_however_it_was_left() {
    fn rewrite(folder: &Folder, suffix: &str, change: fn(Vec<u8>) -> Vec<u8>) {
        for path in files(folder.path(), suffix) {
            fs::write(&path, change(fs::read(&path).unwrap())).unwrap();
        }
    }
    let states: [fn(&Folder); 8] = [
        |folder| folder.remove_all("index"),
        |folder| rewrite(folder, "index", |_| Vec::new()),
        |folder| rewrite(folder, "index", |bytes| [bytes, vec![0; 2400]].concat()),
        |folder| rewrite(folder, "index", |_| vec![0xa7; 101]),
        |folder| folder.remove_all("partition.metadata"),
        |folder| folder.remove_all(CHECKPOINT),
        |folder| rewrite(folder, CHECKPOINT, |_| "\u{feff}0\r\n1\r\n0 0\r\n".into()),
        |folder| {
            for extension in ["log.deleted", "log.cleaned", "log.swap"] {
                fs::write(folder.file(16, extension), "left over").unwrap();
            }
        },
    ];
    let wanted = expected(TXN, Committed);
    for (number, leave) in states.iter().enumerate() {
        let shell = Shell::new();
        let folder = Folder::of_kafka(TXN);
        leave(&folder);
        shell.upload(folder.path());
        let run = shell.run_on("cat store {} --format json --read-committed", TXN);
        assert_eq!(run.ok().records(), wanted, "state {number}");
    }
}

#[test]
fn a_torn_tail_is_left_out_with_a_warning() {
    let shell = Shell::new();
    let folder = Folder::orders(&[0, 20, 30], ONE_EPOCH);
    let whole = log_bytes(folder.path());
    folder.append_bytes(20, &joined(&batches(30..35, ONE_EPOCH))[..70]);
    shell.upload(folder.path()).says("warning: orders-0");
    let run = shell.run("cat store orders-0 --format raw");
    assert_eq!(run.ok().stdout, whole);
}

#[test]
fn a_corrupt_segment_is_refused_by_name_and_other_partitions_go_on() {
    let shell = Shell::new();
    copy_folder(&kafka_logs(), &shell.path("logs"));
    let file = "epochs-0/00000000000000000021.log";
    let path = shell.path("logs").join(file);
    let mut bytes = fs::read(&path).unwrap();
    bytes[100] ^= 1;
    fs::write(path, bytes).unwrap();

    let run = shell.run("upload logs store --include-active");
    run.exits(1).says(file).says("position 0");
    let listed = shell.run("ls store --json").ok();
    assert_eq!(listed.column("next_offset"), [63, 121, 105, 54, 74]);
}

#[test]
fn a_forgotten_store_does_not_make_a_partition_folder_the_store() {
    let shell = Shell::new();
    copy_folder(&kafka_logs(), &shell.path("logs"));
    let before = contents(&shell.path("logs"));
    let run = shell.run("upload logs/codecs-0 logs/epochs-0");
    run.exits(2).says("inside the partition folder");
    assert_eq!(contents(&shell.path("logs")), before);
}

#[test]
fn a_topic_with_two_ids_is_read_only_once_one_is_chosen() {
    // An id may begin as a flag does.
    let ids = ["AAAAAAAAQACAAAAAAAAABw", "-AAAAAAAQACAAAAAAAAABw"];
    let folders = [10, 20].map(|end| Folder::orders(&[0, end], ONE_EPOCH));
    for (folder, id) in folders.iter().zip(ids) {
        let metadata = format!("version: 0\ntopic_id: {id}\n");
        fs::write(folder.path().join("partition.metadata"), metadata).unwrap();
    }
    let shell = Shell::new();
    shell.upload(folders[0].path());
    shell.upload(folders[1].path()).says("--topic-id");

    let run = shell.run("cat store orders-0").exits(1).says("--topic-id");
    assert!(run.says(ids[0]).says(ids[1]).stdout.is_empty());
    for (folder, id) in folders.iter().zip(ids) {
        let run = shell.run_on("cat store orders-0 --format raw --topic-id {}", id);
        assert_eq!(run.ok().stdout, log_bytes(folder.path()));
    }
}

#[test]
fn a_dry_run_lists_what_would_go_up_and_writes_nothing() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 40, 45], ONE_EPOCH);
    let run = shell
        .run_on("upload {} store --dry-run", source.path())
        .ok();
    run.prints("orders-0: upload offsets 20 to 39")
        .says("would upload 2 segments");
    assert!(!shell.path("store").exists());
}

#[test]
fn a_partition_that_cannot_be_read_fails_the_run_and_holds_up_no_other() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 20], ONE_EPOCH);
    let sibling = |name| source.path().with_file_name(name);
    copy_folder(source.path(), &sibling("damaged-0"));
    fs::write(sibling("damaged-0").join("partition.metadata"), "?").unwrap();
    fs::create_dir(sibling("unused-0")).unwrap();
    fs::write(sibling("unused-0").join(format!("{:020}.log", 0)), "").unwrap();

    let run = shell
        .run_on("upload {} store", source.path().parent().unwrap())
        .exits(1);
    let run = run
        .says("partition.metadata")
        .says("orders-0: uploaded 1 segment");
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
}

#[test]
fn the_longest_topic_name_fits_a_folder_store_and_a_mistyped_url_is_no_folder() {
    let shell = Shell::new();
    let name = format!("{}-0", "t".repeat(249));
    let source = Folder::new(&name);
    copy_folder(
        Folder::orders(&[0, 20, 40], ONE_EPOCH).path(),
        source.path(),
    );
    shell.upload(source.path());
    shell.run("verify store").ok().prints("ok; read 2 segments");
    shell.run(&format!("retain store {name} --below 20")).ok();
    shell
        .run(&format!(
            "replicate store {name} --to {name} --start-at earliest"
        ))
        .ok();
    assert_eq!(
        stored_batches(&shell.path(&name)),
        batches(20..40, ONE_EPOCH)
    );

    shell
        .run_on("upload {} s3:/b/x", source.path())
        .exits(2)
        .says("://");
    assert!(!shell.path("s3:").exists());
}

#[test]
fn following_tiers_segments_as_they_close_and_partitions_as_they_appear() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 25], ONE_EPOCH);
    let ends = || shell.run("ls store --json").stdout;
    let ends = || serde_json::from_slice::<Vec<serde_json::Value>>(&ends()).unwrap_or_default();
    let ends = || Vec::from_iter(ends().iter().filter_map(|row| row["next_offset"].as_i64()));
    let mut running = shell.start("upload {} store --follow", source.path().parent().unwrap());
    running.until(|| ends() == [20]);

    source.append(25, &[]);
    let appeared = source.path().with_file_name("payments-0");
    copy_folder(
        Folder::orders(&[0, 7, 7], ONE_EPOCH).path(),
        &appeared.with_extension("x-future"),
    );
    fs::rename(appeared.with_extension("x-future"), appeared).unwrap();
    running.until(|| ends() == [25, 7]);

    let run = running
        .stop(Signal::INT)
        .exits(130)
        .says("payments-0: uploaded 1 segment");
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
}

#[test]
fn deleted_records_and_empty_partitions_go_from_folder_to_bucket_to_replica() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 40, 40], ONE_EPOCH);
    let replicate = |to| {
        shell
            .run(&format!(
                "replicate store orders-0 --start-at earliest --to {to}/orders-0"
            ))
            .ok()
    };
    shell.upload(source.path());
    replicate("before");
    source.delete_records(32);
    source.append(40, &batches(40..60, ONE_EPOCH));
    shell.upload(source.path()).says("below offset 32");

    let offsets = shell.run("cat store orders-0 --format json").ok().offsets();
    assert_eq!(offsets, Vec::from_iter(32..60));
    for to in ["before", "after"] {
        replicate(to);
        let row = fs::read_to_string(shell.path(to).join("log-start-offset-checkpoint"));
        assert_eq!(row.unwrap(), "0\n1\norders 0 32\n");
    }
    fs::remove_dir_all(shell.path("after/orders-0")).unwrap();

    fs::remove_dir_all(shell.path("store")).unwrap();
    shell.upload(Folder::orders(&[500, 500], &[(3, 500)]).path());
    replicate("after");
    let empty = shell.path("after/orders-0/00000000000000000500.log");
    assert_eq!(fs::read(&empty).unwrap(), b"");
    assert_eq!(
        fs::read_to_string(shell.path("after/log-start-offset-checkpoint")).unwrap(),
        "0\n0\n"
    );
    shell.upload(Folder::orders(&[500, 520], &[(3, 500)]).path());
    replicate("after");
    assert_eq!(
        stored_batches(&shell.path("after/orders-0")),
        batches(500..520, &[(3, 500)])
    );
}

#[test]
fn a_formatted_disk_may_be_empty_but_not_lack_a_partition_that_it_lists() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 20], ONE_EPOCH);
    fs::create_dir(shell.path("disk2")).unwrap();
    fs::write(shell.path("disk2/meta.properties"), "cluster.id=east\n").unwrap();
    shell.run_on("upload {} disk2 store", source.path()).ok();
    shell.run("upload disk2 store").ok();

    fs::write(
        shell.path("disk2/replication-offset-checkpoint"),
        "0\n1\npayments 3 9\n",
    )
    .unwrap();
    shell
        .run_on("upload {} disk2 store", source.path())
        .exits(1)
        .says("payments-3");
}

#[test]
fn following_reports_a_loss_and_goes_on() {
    let shell = Shell::with_orders();
    let source = Folder::orders(&[80, 100, 110], ONE_EPOCH);
    let end = || shell.run("ls store --json").column("next_offset");
    let mut running = shell.start("upload {} store --follow", source.path());
    running.until(|| end() == [100]);

    source.append(110, &[]);
    running.until(|| end() == [110]);

    running
        .stop(Signal::INT)
        .says("error: orders-0: offsets 60 to 79");
}

#[test]
fn a_forgotten_key_prefix_is_named() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 20], ONE_EPOCH);
    shell
        .run_on("upload {} store --key-prefix prod-", source.path())
        .ok();
    for line in [
        "verify store",
        "cat store orders-0",
        "cat store prod-orders-0",
        "ls store",
    ] {
        let run = shell.run(line).exits(1).says("prod-").says("prefix");
        assert!(!run.stderr.contains("--accept-holes"), "{}", run.stderr);
    }
}

#[test]
fn a_folder_that_ends_below_its_high_watermark_has_lost_a_file() {
    let shell = Shell::new();
    let source = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    source.set_high_watermark(60);
    let run = shell.run_on("upload {} store --include-active", source.path());
    run.exits(1)
        .says("uploaded 2 segments")
        .says("below the high watermark 60");
}

#[test]
fn a_replica_that_is_behind_does_not_hide_the_loss_of_another() {
    let shell = Shell::new();
    let short = Folder::orders(&[0, 20, 30], ONE_EPOCH);
    short.set_high_watermark(40);
    let behind = Folder::orders(&[0, 20, 25], ONE_EPOCH);
    let line = format!(
        "upload {} {{}} store --include-active",
        short.path().display()
    );
    shell
        .run_on(&line, behind.path())
        .exits(1)
        .says("below the high watermark 40");
}

#[test]
fn a_sound_replica_makes_up_for_anothers_damaged_active_file() {
    let damaged = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let mut bytes = fs::read(damaged.file(20, "log")).unwrap();
    bytes[70] ^= 1;
    damaged.rewrite(20, &bytes);
    let sound = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let shell = Shell::new();
    shell
        .run_on("upload {} other --include-active", damaged.path())
        .exits(1);
    for flag in ["--dry-run", ""] {
        let line = format!(
            "upload {} {{}} store --include-active {flag}",
            damaged.path().display()
        );
        shell.run_on(line.trim(), sound.path()).ok();
    }
}
