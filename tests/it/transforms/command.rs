//! The command's flags for compression and keys.

use std::fs;

use super::PAIRS;
use crate::cli::shell::{Shell, contents, log_bytes};
use crate::log::fixtures::{Folder, ONE_EPOCH, PARTITIONS, batches, kafka_logs};

fn with_keys() -> Shell {
    let shell = Shell::new();
    for (name, pem) in [
        ("a.pem", &PAIRS[0].0),
        ("a.pub", &PAIRS[0].1),
        ("b.pem", &PAIRS[1].0),
    ] {
        fs::write(shell.path(name), pem).unwrap();
    }
    shell
}

/// How many of the manifests in `store` have `words`.
fn manifests_with(shell: &Shell, words: &str) -> usize {
    let all = contents(&shell.path("store"));
    all.values()
        .filter(|bytes| String::from_utf8_lossy(bytes).contains(words))
        .count()
}

#[test]
fn kafkas_partitions_are_tiered_with_a_public_key_and_come_back_byte_for_byte() {
    let shell = with_keys();
    let upload =
        "upload {} store --include-active --key a=a.pub --compression zstd --chunk-size 4KiB";
    for _ in 0..2 {
        shell.run_on(upload, kafka_logs()).ok();
    }
    for name in PARTITIONS {
        let run = shell
            .run(&format!("cat store {name} --format raw --key a=a.pem"))
            .ok();
        assert_eq!(run.stdout, log_bytes(&kafka_logs().join(name)), "{name}");
    }
    shell.run("verify store --key a=a.pem").ok();
    let locked = shell
        .run("verify store codecs-0")
        .exits(1)
        .says("encrypted");
    assert_eq!(locked.stderr.matches("codecs-0 segment").count(), 1);
    assert_eq!(
        manifests_with(&shell, "\"dataKey\":\"a:"),
        manifests_with(&shell, "chunkIndex")
    );
}

#[test]
fn a_key_is_rotated_and_only_reads_need_keys() {
    let shell = with_keys();
    let folder = Folder::orders(&[0, 20], ONE_EPOCH);
    let upload = |flags: &str| {
        shell.run_on(
            &format!("upload {{}} store --include-active {flags}"),
            folder.path(),
        )
    };
    upload("--key a=a.pem").ok();
    folder.append(20, &batches(20..40, ONE_EPOCH));
    upload("--key a=a.pem --key b=b.pem")
        .exits(2)
        .says("--encrypt-with");
    upload("--key a=a.pem --key b=b.pem --encrypt-with b").ok();

    let both = shell
        .run("cat store orders-0 --format raw --key a=a.pem --key b=b.pem")
        .ok();
    assert_eq!(both.stdout, log_bytes(folder.path()));
    for command in [
        "cat store orders-0 --key a=a.pem",
        "verify store --key a=a.pem",
    ] {
        shell
            .run(command)
            .exits(1)
            .says("the key \"b\" was not given");
    }
    shell.run("ls store orders-0").ok();
    shell.run("retain store orders-0 --below 20").ok();
    assert_eq!(manifests_with(&shell, "chunkIndex"), 1);
    shell
        .run("ls store --key a=missing.pem")
        .exits(2)
        .says("missing.pem");
    let inline = shell
        .run_on("ls store --key {}", format!("a={}", PAIRS[0].0))
        .exits(2);
    assert!(!inline.says("in place of").stderr.contains("PRIVATE"));
}

#[test]
fn what_a_producer_compressed_is_not_compressed_again() {
    let shell = Shell::new();
    let packed = crate::log::fixtures::stored_batches(&kafka_logs().join("codecs-0"));
    let packed = packed
        .iter()
        .find(|batch| batch.codec().unwrap() != segue::format::Codec::None)
        .unwrap();
    let folder = Folder::orders(&[0, 20], ONE_EPOCH);
    folder.append(20, &[packed.assigned(20, 0).unwrap()]);

    shell
        .run_on(
            "upload {} store --include-active --compression Auto",
            folder.path(),
        )
        .ok();

    let count = |value| manifests_with(&shell, &format!("\"compression\":{value}"));
    assert_eq!((count(true), count(false)), (1, 1));
}
