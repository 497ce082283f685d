//! `segue restore`: what it reports, refuses and writes. The plugin's tests start Kafka on the result.

use std::fs;

use segue::format::{Batch, BatchBuilder, Uuid};
use segue::restore::Restore;

use super::shell::{Run, Shell, contents};
use crate::log::fixtures::Entry::{Abort, Commit, Data, Plain};
use crate::log::fixtures::{Folder, ONE_EPOCH, files, joined, stored_batches, written};
use crate::log::harness::{stack, upload};
use crate::support::segments::{LOG, MANIFEST};
use crate::support::store::TestStore;

const CHECKPOINT: &str = "bootstrap.checkpoint";
const SNAPSHOT: &str = "__cluster_metadata-0/00000000000000000000-0000000000.checkpoint";

const DESCRIBED: &str = "\
Topic: orders\tPartitionCount: 3\tReplicationFactor: 3\tConfigs: min.insync.replicas=2,cleanup.policy=compact,delete,retention.ms=86400000,leader.replication.throttled.replicas=0:1,1:2,max.message.bytes=5000000
\tTopic: orders\tPartition: 0\tLeader: 1\tReplicas: 1,2,3\tIsr: 1,2,3\tElr: N/A\tLastKnownElr: N/A
\tTopic: orders\tPartition: 1\tLeader: none\tReplicas: 2,3,1\tIsr: \tElr: \tLastKnownElr: 
Topic: idle\tTopicId: bQyJ_ZYaSA6dEv8UbXmzWA\tPartitionCount: 1\tReplicationFactor: 1\tConfigs: 
Topic: __consumer_offsets\tPartitionCount: 50\tReplicationFactor: 3\tConfigs: cleanup.policy=compact
Topic: __remote_log_metadata\tPartitionCount: 4\tReplicationFactor: 3\tConfigs: retention.ms=-1
";

/// Makes a folder as `kafka-storage.sh format` does, with the metadata version `level` in `file`.
fn format_as(shell: &Shell, dir: &str, node: i32, bootstrap: Option<(&str, u8)>) {
    format_dir(&shell.path(dir), node, bootstrap);
}

pub fn format_dir(dir: &std::path::Path, node: i32, bootstrap: Option<(&str, u8)>) {
    fs::create_dir_all(dir).unwrap();
    let properties = format!("#\nnode.id={node}\nversion=1\ncluster.id=c2VndWUtdGVzdC1rYWZrYQ\n");
    fs::write(dir.join("meta.properties"), properties).unwrap();
    let Some((file, level)) = bootstrap else {
        return;
    };
    let version = [b"\x01\x0c\x00\x11metadata.version\x00", &[level, 0][..]].concat();
    let batches = [
        BatchBuilder::commit(0, 0, 0, 0),
        BatchBuilder::new(1, 0)
            .record(0, None, Some(&version))
            .build(),
        BatchBuilder::commit(2, 0, 0, 0),
    ];
    fs::create_dir_all(dir.join(file).parent().unwrap()).unwrap();
    fs::write(dir.join(file), joined(&batches.map(Result::unwrap))).unwrap();
}

fn format(shell: &Shell, dir: &str, node: i32) {
    format_as(shell, dir, node, Some((CHECKPOINT, 29)));
}

fn with_node() -> Shell {
    let shell = Shell::with_orders();
    format(&shell, "node", 1);
    shell
}

fn read(shell: &Shell, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(shell.path(file)).unwrap()).into_owned()
}

/// Runs a restore that must fail, and change nothing.
#[track_caller]
fn refused(shell: &Shell, flags: &str) -> Run {
    let before = contents(&shell.path(""));
    let run = shell.run(&format!("restore store {flags}")).exits(1);
    assert_eq!(contents(&shell.path("")), before);
    run
}

fn has_setting(shell: &Shell, name: &str, value: &str) -> bool {
    let length = char::from(value.len() as u8 + 1);
    read(shell, "node/bootstrap.checkpoint").contains(&format!("{name}{length}{value}"))
}

#[test]
fn a_dry_run_writes_nothing_and_reports_what_a_real_one_does() {
    let shell = with_node();
    let objects = shell.objects();
    let before = contents(&shell.path(""));
    let store = contents(&objects);
    let dry = shell.run("restore store --log-dir node --dry-run").ok();
    assert_eq!(contents(&shell.path("")), before);

    let real = shell.run("restore store --log-dir node").ok();
    assert_eq!(real.text(), dry.says("would restore 1 partition").text());
    real.prints("orders-0       0    59         3")
        .prints("consumer groups' offsets")
        .prints("num.partitions=50")
        .says("orders: it is not described, so it gets partitions 0 to 0");
    assert_eq!(contents(&objects), store);
    assert_eq!(read(&shell, "node/orders-0/00000000000000000060.log"), "");
    assert!(read(&shell, "node/replication-offset-checkpoint").contains("\norders 0 60\n"));
    assert!(read(&shell, "node/log-start-offset-checkpoint").contains("\norders 0 0\n"));
    let properties = read(&shell, "node/meta.properties");
    assert!(properties.contains("\nnode.id=1\n") && !properties.starts_with("cluster.id=c2VndWUt"));
}

#[test]
fn described_topics_keep_their_partitions_and_settings_and_lose_their_retention() {
    let shell = with_node();
    fs::write(
        shell.path("topics"),
        DESCRIBED.replace("=compact,delete", "=delete"),
    )
    .unwrap();
    let run = shell
        .run("restore store --log-dir node --topics topics")
        .ok();
    let script = read(&shell, "node/segue-finish.sh");
    for step in [
        "--topic='orders' --add-config 'local.retention.ms=86400000,retention.bytes=-1,retention.ms=86400000'",
        "--topic='orders' --delete-config 'local.retention.ms,retention.bytes'",
    ] {
        assert!(script.contains(step), "{script}");
    }
    run.prints("orders-2")
        .prints("sh segue-finish.sh")
        .prints("a transaction may be back in only some")
        .prints("idle-0")
        .prints("num.partitions=4")
        .says("replication factor is 1 in place of 3")
        .says("not restored: leader.replication.throttled.replicas")
        .says("idle: nothing of it is in the bucket");
    assert!(!shell.path("node/__consumer_offsets-0").exists());
    for (name, value) in [
        ("max.message.bytes", "5000000"),
        ("min.insync.replicas", "1"),
        ("\rretention.ms", "-1"),
        ("local.retention.ms", "86400000"),
        ("remote.storage.enable", "true"),
    ] {
        assert!(has_setting(&shell, name, value), "{name}");
    }
    assert!(!read(&shell, "node/bootstrap.checkpoint").contains("compact"));
    assert!(!has_setting(&shell, "remote.log.copy.disable", "true"));

    let run = shell.run("restore store --log-dir node --topics topics --read-only");
    run.ok().prints("rsm.config.read.only=true");
    assert!(has_setting(&shell, "remote.log.copy.disable", "true"));
    assert!(!has_setting(&shell, "local.retention.ms", "86400000"));
}

#[test]
fn a_description_gives_the_same_restore_however_it_was_saved_or_pasted() {
    let shell = with_node();
    let restore = |bytes: &[u8]| {
        fs::write(shell.path("topics"), bytes).unwrap();
        shell
            .run("restore store --log-dir node --topics topics")
            .ok();
        contents(&shell.path("node"))
    };
    let clean = restore(DESCRIBED.as_bytes());
    let texts = [
        DESCRIBED.replace('\n', "\r\n"),
        DESCRIBED.replace('\n', "\r"),
        DESCRIBED.replace('\t', "    ").replace('\n', "\n\n"),
        DESCRIBED.replace('\t', "\u{a0}").replace(": ", ":"),
        DESCRIBED
            .replace("Topic:", "> TOPIC:")
            .replace("compact", "Compact"),
        DESCRIBED.repeat(2),
        DESCRIBED.replace("=compact,delete", "=delete,compact,delete"),
        DESCRIBED.replace(
            "=0:1,1:2",
            "={\n  \"a\": [1,\n2], \"b\": \"x,max.message.bytes=1\"\n}",
        ),
        format!("\u{feff}Topics of east\n```\n$ kafka-topics.sh --describe\n{DESCRIBED}```\n$ \n"),
    ];
    for text in texts {
        assert!(restore(text.as_bytes()) == clean, "{text}");
    }
    let powershell = format!("\u{feff}{DESCRIBED}");
    let powershell = Vec::from_iter(powershell.encode_utf16().flat_map(u16::to_le_bytes));
    assert!(restore(&powershell) == clean);
}

#[test]
fn a_description_that_is_cut_or_wrong_is_refused_by_its_line() {
    let shell = with_node();
    let headless = DESCRIBED.split_once('\n').unwrap().1.to_owned();
    for (text, cause) in [
        (
            DESCRIBED.replace("=5000000", "=500\n0000"),
            "line 2: it is cut",
        ),
        (
            DESCRIBED.replace("Count: 50", "Count: 5\n0"),
            "line 5: it is cut",
        ),
        (
            DESCRIBED[..DESCRIBED.find("00000\n").unwrap()].to_owned(),
            "line 1: the file ends inside it",
        ),
        (DESCRIBED.replace("=0:1,1:2", "={"), "line 1: it is cut"),
        (
            DESCRIBED.replace("Count: 3", "Count: 1000000"),
            "from 1 to 200000",
        ),
        (
            DESCRIBED.replace("Count: 3", "Count: 200000"),
            "the limit is 200000",
        ),
        (headless, "line 1: no line above it"),
        (DESCRIBED.replace("Count: 3", "Count: three"), "\"three\""),
        (
            DESCRIBED.replace("idle", "orders"),
            "line 4: orders is described a second",
        ),
        (
            DESCRIBED.replace("=5000000", "=5MB"),
            "max.message.bytes cannot be \"5MB\"",
        ),
        ("orders\nidle\n".to_owned(), "describes no topic"),
    ] {
        fs::write(shell.path("topics"), text).unwrap();
        refused(&shell, "--log-dir node --topics topics").says(cause);
    }
}

#[test]
fn a_topic_is_never_smaller_than_the_bucket_shows() {
    let shell = with_node();
    let folder = Folder::new("orders-4");
    folder.append(0, &crate::log::fixtures::batches(0..5, ONE_EPOCH));
    shell.upload(folder.path());
    fs::write(shell.path("topics"), DESCRIBED).unwrap();
    let run = shell
        .run("restore store --log-dir node --topics topics")
        .ok();
    run.prints("orders-3")
        .says("5 partitions in place of the 3 described");
}

#[test]
fn a_folder_that_was_started_or_is_not_kafkas_or_not_tested_is_refused() {
    for sign in [
        ".lock",
        "cleaner-offset-checkpoint",
        "other-0/a.log",
        "__cluster_metadata-0/quorum-state",
    ] {
        for restored in [false, true] {
            let shell = with_node();
            if restored {
                shell.run("restore store --log-dir node").ok();
                fs::write(shell.path("node/.kafka_cleanshutdown"), "").unwrap();
            }
            let file = shell.path("node").join(sign);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
            format(&shell, "other", 2);
            refused(&shell, "--log-dir other node").says("has been started");
        }
    }
    let shell = with_node();
    refused(&shell, "--log-dir store").says("no meta.properties");
    refused(&shell, "--log-dir node ./node").says("given twice");
    refused(&shell, "--metadata-log-dir node").says("not a whole cluster");
    refused(&shell, "--log-dir node --topic order").says("no topic order ");
    refused(&shell, "--log-dir node --key-prefix east/").says("key prefix");
    for (dir, bootstrap) in [
        ("a", (CHECKPOINT, 21)),
        ("b", (CHECKPOINT, 26)),
        ("c", (SNAPSHOT, 29)),
    ] {
        format_as(&shell, dir, 1, Some(bootstrap));
        refused(&shell, &format!("--log-dir {dir}")).says("was not tested");
    }
    format_as(&shell, "broker", 2, None);
    refused(&shell, "--log-dir broker").says("not a whole cluster");
    refused(&shell, "--log-dir broker --brokers 1,3").says("not among the brokers");
    let foreign = read(&shell, "broker/meta.properties").replace("c2Vn", "b3Ro");
    fs::write(shell.path("broker/meta.properties"), foreign).unwrap();
    refused(&shell, "--log-dir node broker").says("different clusters");
}

#[test]
fn a_topic_with_two_ids_needs_a_choice() {
    let shell = with_node();
    let folder = Folder::orders(&[0, 5], &[(1, 0)]);
    let id = Uuid::random();
    let metadata = format!("version: 0\ntopic_id: {id}");
    fs::write(folder.path().join("partition.metadata"), &metadata).unwrap();
    shell.upload(folder.path());
    refused(&shell, "--log-dir node")
        .says("choose one topic id")
        .says(&id.to_string());

    let described = |id| DESCRIBED.replacen("orders\t", &format!("orders\tTopicId: {id}\t"), 1);
    fs::write(shell.path("topics"), described(Uuid::random())).unwrap();
    refused(&shell, "--log-dir node --topics topics").says("with nothing in the bucket");
    fs::write(shell.path("topics"), described(id)).unwrap();
    for choice in [format!("--topic-id {id}"), "--topics topics".to_owned()] {
        shell
            .run(&format!("restore store --log-dir node {choice}"))
            .ok()
            .says("are left out");
        assert_eq!(read(&shell, "node/orders-0/partition.metadata"), metadata);
    }
}

#[test]
fn a_hole_is_reported_and_refused_until_it_is_accepted() {
    for (base, suffix, hole) in [
        (0, MANIFEST, "0 to 19"),
        (20, MANIFEST, "20 to 39"),
        (40, MANIFEST, "40 to 59"),
        (20, LOG, ".log is gone"),
    ] {
        let shell = with_node();
        fs::remove_file(shell.object(base, suffix)).unwrap();
        refused(&shell, "--log-dir node --dry-run").prints(hole);
        refused(&shell, "--log-dir node").says("--accept-holes");
        shell
            .run("restore store --log-dir node --accept-holes")
            .ok()
            .prints(hole);
        assert!(read(&shell, "node/replication-offset-checkpoint").contains("\norders 0 60\n"));
    }
}

#[test]
fn a_dead_branch_is_reported() {
    let shell = with_node();
    shell.upload(Folder::orders(&[30, 45], &[(0, 0), (3, 30)]).path());
    let run = shell.run("restore store --log-dir node").ok();
    run.prints("offsets 30 to 59 are not served")
        .prints("0    44");
    assert_eq!(
        read(&shell, "node/orders-0/leader-epoch-checkpoint"),
        "0\n3\n0 0\n3 30\n1003 45\n"
    );
}

#[tokio::test]
async fn open_transactions_are_aborted_and_no_data_is_read() {
    let shell = Shell::new();
    let store = TestStore::default();
    let segments: [&[_]; 2] = [&[Data(7), Data(8), Data(9)], &[Abort(8), Plain]];
    upload(&store, &written(&segments, ONE_EPOCH))
        .await
        .unwrap();
    format(&shell, "node", 1);
    let before = store.gets(LOG).len();

    let restore = Restore::new(&stack(&store)).log_dir(shell.path("node"));
    let plan = restore.plan().await.unwrap();
    let aborted = plan.partitions[0].aborted.iter();
    let aborted = Vec::from_iter(aborted.map(|a| (a.producer_id, a.first_offset, a.last_offset)));
    plan.apply().await.unwrap();

    assert_eq!(aborted, [(7, 0, 5), (9, 2, 6)]);
    let markers = stored_batches(&shell.path("node/orders-0"));
    assert_eq!(
        Vec::from_iter(markers.iter().map(Batch::producer_id)),
        [7, 9]
    );
    assert!(markers.iter().all(|batch| batch.is_abort_marker().unwrap()));
    assert_eq!(store.gets(LOG).len(), before);
}

#[test]
fn an_interrupted_restore_cannot_be_started_and_a_second_one_finishes() {
    let whole = with_node();
    let shell = with_node();
    fs::remove_dir_all(whole.path("store")).unwrap();
    let store = shell.path("store");
    for shell in [&whole, &shell] {
        format(shell, "second", 1);
    }
    whole
        .run_on("restore {} --log-dir node second", &store)
        .ok();

    fs::write(shell.path("second/__remote_log_metadata-1"), "").unwrap();
    shell.run("restore store --log-dir node second").exits(1);
    for dir in ["node", "second"] {
        assert!(read(&shell, &format!("{dir}/meta.properties")).contains("\nnode.id=2147483647\n"));
    }
    fs::remove_file(shell.path("second/__remote_log_metadata-1")).unwrap();
    shell.run("restore store --log-dir node second").ok();

    for dir in ["node", "second"] {
        let [ours, theirs] =
            [&shell, &whole].map(|s| Vec::from_iter(contents(&s.path(dir)).into_values()));
        assert!(ours == theirs, "{dir} differs");
        assert_eq!(
            files(&shell.path(dir), "")
                .iter()
                .filter(|f| f.to_string_lossy().contains("__remote"))
                .count(),
            25
        );
    }
}

#[test]
fn runs_on_each_node_get_one_cluster_id_only_if_their_plans_agree() {
    let shell = Shell::with_orders();
    format_as(&shell, "controller", 9, Some((SNAPSHOT, 33)));
    let id_of = |flag: &str, dir: &str| {
        shell
            .run(&format!("restore store {flag} {dir} --brokers 2,1"))
            .ok();
        read(&shell, &format!("{dir}/meta.properties"))
            .lines()
            .next()
            .unwrap()
            .to_owned()
    };
    let id = id_of("--metadata-log-dir", "controller");
    assert!(!id.contains("c2VndWUt") && !shell.path("controller/orders-0").exists());
    for node in [1, 2] {
        format_as(&shell, &node.to_string(), node, None);
        assert_eq!(id_of("--log-dir", &node.to_string()), id);
        assert!(shell.path(&format!("{node}/orders-0")).exists());
    }

    let later = Folder::orders(&[60, 80], ONE_EPOCH);
    let upload = "upload {} store --include-active --force";
    shell.run_on(upload, later.path()).ok();
    assert_ne!(id_of("--log-dir", "2"), id);
}

#[test]
fn the_time_of_a_dead_tail_is_not_the_newest_records() {
    let shell = Shell::new();
    let old = Folder::new("orders-0");
    let new = Folder::new("orders-0");
    let batch = |offset, epoch, day: i64| {
        let builder = BatchBuilder::new(offset, epoch).record(day * 86_400_000, None, None);
        builder.build().unwrap()
    };
    old.set_epochs(ONE_EPOCH);
    old.append(0, &[batch(0, 0, 1), batch(1, 0, 20)]);
    new.set_epochs(&[(0, 0), (1, 1)]);
    new.append(1, &[batch(1, 1, 2)]);
    shell.upload(old.path());
    shell.upload(new.path());
    format(&shell, "node", 1);
    shell
        .run("restore store --log-dir node")
        .ok()
        .prints("1970-01-03T");
}

#[test]
fn a_compacted_topic_comes_back_compacted_on_the_brokers_disks() {
    let shell = Shell::new();
    let folder = Folder::orders(&[0, 20, 35], ONE_EPOCH);
    folder.append(40, &[]);
    shell
        .run_on("upload {} store --compacted", folder.path())
        .ok();
    format(&shell, "node", 1);
    fs::write(shell.path("topics"), DESCRIBED).unwrap();
    shell
        .run("restore store --log-dir node --topics topics")
        .ok();
    let mut batches = stored_batches(&shell.path("node/orders-0"));
    let filler = batches.pop().unwrap();
    assert_eq!(batches, stored_batches(folder.path()));
    assert_eq!(
        (
            filler.base_offset(),
            filler.next_offset(),
            filler.record_count()
        ),
        (35, 40, 0)
    );
    assert!(has_setting(&shell, "cleanup.policy", "compact,delete"));
    assert!(!has_setting(&shell, "remote.storage.enable", "true"));
}

#[test]
fn the_topic_of_segments_has_the_least_replicas_in_sync_that_its_kafka_would_give_it() {
    for (level, has_least) in [(29, false), (30, true)] {
        let shell = Shell::with_orders();
        format_as(&shell, "node", 1, Some((CHECKPOINT, level)));
        shell
            .run("restore store --log-dir node --brokers 1,2,3")
            .ok();
        assert_eq!(
            has_setting(&shell, "__remote_log_metadata\x14min.insync.replicas", "2"),
            has_least
        );
    }
}

#[test]
fn a_brokers_retention_is_no_hole_but_lost_data_at_the_start_is() {
    let shell = with_node();
    shell.edit_manifests("\"brokerId\":-1", "\"brokerId\":1");
    fs::remove_file(shell.object(0, LOG)).unwrap();
    refused(&shell, "--log-dir node").says(".log is gone");
    fs::remove_file(shell.object(0, MANIFEST)).unwrap();
    shell
        .run("restore store --log-dir node --take-over")
        .ok()
        .says("offsets 0 to 19 are gone");
}

#[test]
fn two_topics_of_one_id_are_refused() {
    let shell = with_node();
    let twin = DESCRIBED.lines().nth(3).unwrap().replace("idle", "twin");
    fs::write(shell.path("topics"), format!("{DESCRIBED}{twin}\n")).unwrap();
    refused(&shell, "--log-dir node --topics topics").says("both have the id");
}

#[test]
fn a_transaction_whose_marker_is_lost_is_restored_as_aborted() {
    let shell = Shell::new();
    shell.upload(written(&[&[Plain, Data(7)], &[Abort(7)], &[Plain]], ONE_EPOCH).path());
    fs::remove_file(shell.object(2, MANIFEST)).unwrap();
    format(&shell, "node", 1);

    shell
        .run("restore store --log-dir node --accept-holes")
        .ok();

    // An index entry's version, producer, first offset, last offset and last stable offset.
    let entry = [&[0, 0][..], &[7, 1, 2, 1].map(i64::to_be_bytes).concat()].concat();
    let files = contents(&shell.path("node"));
    assert!(
        files
            .values()
            .any(|bytes| bytes.windows(entry.len()).any(|found| found == entry))
    );
}

#[test]
fn status_shows_the_owner_that_a_restore_made_until_another_is_set() {
    let shell = with_node();
    let topic = || shell.run("status store --json").ok().json()["topics"][0].take();
    assert!(topic()["owner"].is_null() && topic()["newest_write"].as_i64() > Some(0));
    shell
        .run("owner store --set old")
        .exits(1)
        .says("check the id");
    let report = shell.run("restore store --log-dir node").ok();
    let id = topic()["owner"].as_str().unwrap().to_owned();
    report.prints(&id);
    shell
        .run("status store")
        .ok()
        .prints(&id)
        .prints("ENCRYPTED");
    shell
        .run("owner store --set=-old --topic other")
        .exits(1)
        .says("no topic other");
    shell
        .run("owner store --set -old --topic orders")
        .ok()
        .prints(&format!("orders: the owner is -old, and was {id}"));
    assert_eq!(topic()["owner"], "-old");
}

#[test]
fn a_manifest_that_is_junk_or_indexes_that_are_empty_are_a_hole_even_under_a_summary() {
    let folder = Folder::orders(&Vec::from_iter((0..=40).map(|n| n * 10)), ONE_EPOCH);
    for (suffix, content) in [(MANIFEST, "junk"), (".indexes", "")] {
        for base in [200, 390] {
            let shell = Shell::new();
            shell.upload(folder.path());
            format(&shell, "node", 1);
            assert!(
                files(&shell.objects(), "")
                    .iter()
                    .any(|f| f.to_string_lossy().contains("summary"))
            );
            fs::write(shell.object(base, suffix), content).unwrap();
            refused(&shell, "--log-dir node").says("--accept-holes");
            let restored = shell
                .run("restore store --log-dir node --accept-holes")
                .ok();
            restored.prints(&format!("{base} to {}", base + 9));
            assert!(
                read(&shell, "node/replication-offset-checkpoint").contains("\norders 0 400\n")
            );
        }
    }
}

#[test]
fn a_folder_that_another_restore_is_writing_is_refused() {
    let shell = with_node();
    let other = fs::File::open(shell.path("node")).unwrap();
    other.lock().unwrap();
    refused(&shell, "--log-dir node").says("another restore is writing it");
    other.unlock().unwrap();
    shell.run("restore store --log-dir node").ok();
}

#[cfg(all(feature = "zstd", feature = "encryption"))]
#[test]
fn the_printed_settings_have_the_keys_and_absolute_paths() {
    let shell = with_node();
    fs::write(shell.path("clé.pem"), &crate::transforms::PAIRS[0].0).unwrap();
    let here = fs::canonicalize(shell.path("")).unwrap();
    let here = here.display();
    shell
        .run("restore store --log-dir node --key main=clé.pem")
        .ok()
        .prints(&format!("  rsm.config.store={here}/store\n"))
        .prints(&format!(
            "pairs.main.private.key.file={here}/cl\\u00e9.pem\n"
        ))
        .prints("  rsm.config.encryption.key.pair.id=main\n  rsm.config.encryption.enabled=true\n");
}

#[test]
fn a_topic_with_an_empty_cleanup_policy_goes_on_keeping_everything() {
    let shell = with_node();
    fs::write(
        shell.path("topics"),
        DESCRIBED.replace("=compact,delete", "="),
    )
    .unwrap();
    shell
        .run("restore store --log-dir node --topics topics")
        .ok();
    assert!(has_setting(&shell, "\rretention.ms", "-1"));
    assert!(has_setting(&shell, "local.retention.ms", "86400000"));
    assert!(!read(&shell, "node/segue-finish.sh").contains("--topic='orders'"));
}

#[test]
fn damage_that_shows_only_in_the_download_is_a_hole_like_any_other() {
    let shell = Shell::new();
    let folder = Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH);
    shell
        .run_on("upload {} store --compacted", folder.path())
        .ok();
    let mut bytes = fs::read(shell.object(20, LOG)).unwrap();
    bytes[100] ^= 1;
    fs::write(shell.object(20, LOG), bytes).unwrap();
    format(&shell, "node", 1);
    fs::write(shell.path("topics"), DESCRIBED).unwrap();
    let line = "restore store --log-dir node --topics topics";

    shell.run(line).exits(1).says("--accept-holes");

    let accepted = shell.run(&format!("{line} --accept-holes")).ok();
    accepted.says("orders-0: offsets 20 to 39");
    let mut kept = stored_batches(folder.path());
    kept.retain(|batch| !(20..40).contains(&batch.base_offset()));
    assert_eq!(stored_batches(&shell.path("node/orders-0")), kept);
}

#[test]
fn an_age_is_no_time_to_restore_to_since_each_node_would_count_from_its_own_start() {
    let run = with_node().run("restore store --log-dir node --until 2h");
    run.exits(2).says("2025-01-31T12:00:00Z");
}

#[test]
fn a_transaction_that_is_open_at_a_damaged_segment_is_downloaded_as_aborted() {
    for accepted_by in [
        "verify store --accept-holes",
        "restore store --accept-holes",
    ] {
        let folder = written(&[&[Data(1)], &[Data(1)], &[Commit(1)], &[]], ONE_EPOCH);
        let shell = Shell::new();
        shell
            .run_on("upload {} store --compacted", folder.path())
            .ok();
        let middle = &files(&shell.objects(), LOG)[1];
        let mut bytes = fs::read(middle).unwrap();
        bytes[30] ^= 1;
        fs::write(middle, bytes).unwrap();
        format(&shell, "node", 1);
        fs::write(shell.path("topics"), DESCRIBED).unwrap();
        let flags = "--log-dir node --topics topics";
        if accepted_by.starts_with("verify") {
            shell.run(accepted_by).ok();
            shell.run(&format!("restore store {flags}")).ok();
        } else {
            shell.run(&format!("{accepted_by} {flags}")).ok();
        }
        let batches = stored_batches(&shell.path("node/orders-0"));
        let abort = BatchBuilder::abort(1, 0, 1, 0).unwrap().records().unwrap();
        assert_eq!(
            batches[1].records().unwrap()[0].key,
            abort[0].key,
            "{accepted_by}"
        );
    }
}
