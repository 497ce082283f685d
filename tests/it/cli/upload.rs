//! `segue upload`.

use std::fs;
use std::path::Path;

use super::shell::{Shell, contents, log_bytes};
use crate::log::fixtures::Isolation::Committed;
use crate::log::fixtures::{
    CHECKPOINT, Folder, ONE_EPOCH, batches, copy_folder, expected, files, joined, kafka_logs,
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
    let (shell, source) = (Shell::new(), kafka_logs().join("epochs-0"));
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
        let (shell, folder) = (Shell::new(), Folder::of_kafka(TXN));
        leave(&folder);
        shell.upload(folder.path());
        let run = shell.run_on("cat store {} --format json --read-committed", TXN);
        assert_eq!(run.ok().records(), wanted, "state {number}");
    }
}

#[test]
fn a_torn_tail_is_left_out_with_a_warning() {
    let (shell, folder) = (Shell::new(), Folder::orders(&[0, 20, 30], ONE_EPOCH));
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
    assert_eq!(listed.column("next_offset"), [63, 121, 105, 21, 74]);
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
