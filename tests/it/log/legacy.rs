//! Messages of version 0 and 1, as Kafka's own classes write and read them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use segue::ErrorKind;
use segue::format::Batch;
use segue::log::LocalLog;
use segue::replication::{FolderSink, ReadBuffer, Replicator, StartAt, State};

use super::fixtures::{Consumed, Folder, consume, copy_folder, files, kafka_logs, stored_batches};
use super::harness::{committed, paged, stack, upload_all};
use crate::support::store::TestStore;

fn fixture(name: &str) -> PathBuf {
    kafka_logs().with_file_name("legacy").join(name)
}

fn expected() -> Vec<Consumed> {
    let text = fs::read_to_string(fixture("upgraded-0.jsonl")).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn upgraded() -> Folder {
    let folder = Folder::new("upgraded-0");
    copy_folder(&fixture("upgraded-0"), folder.path());
    folder
}

#[tokio::test(start_paused = true)]
async fn a_log_that_was_upgraded_is_tiered_and_read_from_every_offset_and_by_time() {
    let store = TestStore::default();
    let folder = upgraded();
    let expected = expected();
    assert_eq!(upload_all(&store, &folder).await.unwrap().uploaded.len(), 3);
    let segue = stack(&store);
    let local = LocalLog::open(folder.path()).await.unwrap();
    let log = segue.log("upgraded-0").await.unwrap();

    for (index, record) in expected.iter().enumerate() {
        for read in [
            committed(&log, record.offset).await,
            paged(&local, record.offset, 200).await,
        ] {
            let mut read = consume(&read);
            read.retain(|other| other.offset >= record.offset);
            assert_eq!(read, expected[index..]);
        }
        let time = record.timestamp.max(0);
        let first = expected.iter().find(|other| other.timestamp >= time);
        assert_eq!(
            log.offset_for_timestamp(time).await.unwrap(),
            first.map(|r| r.offset)
        );
    }
    let found = segue.verify(log.partition(), |_, _| {}).await.unwrap();
    assert_eq!(
        (found.problems.len(), found.records),
        (0, expected.len() as u64)
    );
}

#[tokio::test]
async fn it_is_replicated_byte_for_byte_across_a_restart() {
    let store = TestStore::default();
    let folder = upgraded();
    let state = State::in_memory();
    let last = files(folder.path(), ".log").remove(2);
    let replica = Folder::new("upgraded-0");
    let held_back = fs::read(&last).unwrap();
    for bytes in [&[][..], &held_back] {
        fs::write(&last, bytes).unwrap();
        upload_all(&store, &folder).await.unwrap();
        let buffer = ReadBuffer::new(Arc::new(stack(&store).log("upgraded-0").await.unwrap()));
        let builder = Replicator::builder(buffer, state.clone(), "standby");
        let replicator = builder.start_at(StartAt::Earliest).open().await.unwrap();
        let sink = FolderSink::new(replica.path()).with_segment_bytes(600);
        replicator.run(&sink).await.unwrap();
        assert_eq!(
            stored_batches(replica.path()),
            stored_batches(folder.path())
        );
    }
}

#[test]
fn any_flipped_byte_that_the_crc_covers_is_caught() {
    let batches = stored_batches(&fixture("upgraded-0"));
    for batch in batches.iter().filter(|batch| batch.epoch() == -1) {
        for position in 12..batch.size() {
            let mut bytes = batch.bytes().to_vec();
            bytes[position] ^= 1;
            assert_eq!(
                Batch::parse(bytes.into()).unwrap_err().kind(),
                ErrorKind::Corrupt
            );
        }
    }
}
