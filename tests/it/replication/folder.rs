//! The folder sink: what it writes, what it refuses, and how it recovers.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::ErrorKind::{Conflict, Diverged, Io, Missing, Unavailable};
use segue::bytes::Buf;
use segue::format::{Batch, BatchBuilder, Position};
use segue::log::LogSource;
use segue::replication::{FolderSink, OnFork, Receipt, SavedCursor, Shipment, Sink};
use segue::{Error, Result, async_trait};
use serde_json::Value;
use tempfile::TempDir;

use super::{CURSOR, Rig, run};
use crate::support::assert_fails;
use crate::support::memory_log::batch;

/// About thirty batches, and two entries in each index.
const SEGMENT_BYTES: u64 = 10_000;

type Files = BTreeMap<String, Vec<u8>>;

pub(super) struct Destination {
    pub(super) dir: PathBuf,
    _root: TempDir,
}

impl Destination {
    pub(super) fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self {
            dir: root.path().join("logs/orders-0"),
            _root: root,
        }
    }

    pub(super) fn sink(&self) -> FolderSink {
        FolderSink::new(&self.dir).with_segment_bytes(SEGMENT_BYTES)
    }

    pub(super) fn file(&self, base: i64, suffix: &str) -> PathBuf {
        self.dir.join(format!("{base:020}.{suffix}"))
    }

    /// The files that a broker reads.
    fn files(&self) -> Files {
        let entries = fs::read_dir(&self.dir).unwrap().map(|entry| entry.unwrap());
        let names = entries.map(|entry| entry.file_name().into_string().unwrap());
        let names = names.filter(|name| !name.starts_with("segue."));
        let read = |name: String| (name.clone(), fs::read(self.dir.join(name)).unwrap());
        names.map(read).collect()
    }

    pub(super) fn segments(&self) -> Vec<(i64, Vec<Batch>)> {
        let logs = self.files().into_iter().filter_map(|(name, bytes)| {
            let base: i64 = name.strip_suffix(".log")?.parse().unwrap();
            Some((base, Batch::parse_all(bytes.into()).unwrap()))
        });
        logs.collect()
    }

    fn batches(&self) -> Vec<Batch> {
        let segments = self.segments().into_iter();
        segments.flat_map(|(_, batches)| batches).collect()
    }

    /// Asserts that the folder is, byte for byte, what one undisturbed run makes of the log.
    pub(super) async fn assert_mirrors(&self, rig: &Rig, case: &str) {
        assert_eq!(self.batches(), rig.log.batches(), "{case}");
        let fresh = Rig::new(0);
        let reference = Self::new();
        let fresh = fresh.over(rig.log.clone());
        fresh.catch_up(&reference.sink()).await.unwrap();
        let found = self.files();
        let expected = reference.files();
        assert_eq!(
            Vec::from_iter(found.keys()),
            Vec::from_iter(expected.keys()),
            "{case}"
        );
        for (name, bytes) in &expected {
            assert!(found[name] == *bytes, "{case}: {name} differs");
        }
    }
}

/// Offsets up to 1000 over epochs 1 and 2. Producer 7 writes at 100 and aborts at 800.
fn transactional() -> Rig {
    let rig = Rig::new(100);
    let data = BatchBuilder::new(100, 1).transactional(7);
    rig.log.push(data.record(1100, None, None).build().unwrap());
    rig.log.append_to(600, 10);
    rig.log.elect(2);
    rig.log.append_to(800, 10);
    rig.log.push(BatchBuilder::abort(800, 2, 7, 1800).unwrap());
    rig.log.append_to(1000, 10);
    rig
}

/// Moves the cursor back, as if the saves after `offset` had never happened.
async fn lose_saves_after(rig: &Rig, offset: i64) {
    let cursor = rig.state.claim_cursor(rig.log.partition(), CURSOR).await;
    let mut cursor = cursor.unwrap().unwrap();
    let history = cursor.saved().history.clone();
    let position = history.position_at(offset);
    cursor.save(position, &history).await.unwrap();
}

fn truncate(path: &Path, length: impl FnOnce(u64) -> u64) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(length(file.metadata().unwrap().len()))
        .unwrap();
}

#[tokio::test]
async fn segments_indexes_and_snapshots_describe_the_batches() {
    let rig = transactional();
    let to = Destination::new();
    rig.log.elect(3);
    rig.catch_up(&to.sink()).await.unwrap();
    assert_eq!(to.batches(), rig.log.batches());

    let segments = to.segments();
    assert!(segments.len() > 2);
    for (number, (base, batches)) in segments.iter().enumerate() {
        let read = |suffix: &str| fs::read(to.file(*base, suffix)).unwrap();
        let log = read("log");
        let index = read("index");
        let times = read("timeindex");
        assert!(log.len() as u64 <= SEGMENT_BYTES);
        assert_eq!(
            index.is_empty(),
            log.len() - batches.last().unwrap().size() <= 4096
        );
        for mut entry in index.chunks(8) {
            let offset = base + i64::from(entry.get_i32());
            let position = entry.get_u32();
            let rest = Batch::parse_all(log[position as usize..].to_vec().into()).unwrap();
            assert_eq!(rest[0].last_offset(), offset);
        }
        for mut entry in times.chunks(12) {
            let time = entry.get_i64();
            let offset = base + i64::from(entry.get_i32());
            assert_eq!(time, 1000 + offset);
        }
        let end = batches.last().unwrap().next_offset();
        assert_eq!((&times[times.len() - 12..]).get_i64(), 1000 + end - 1);

        let has_marker = (*base..end).contains(&800);
        assert_eq!(to.file(*base, "txnindex").exists(), has_marker);
        if has_marker {
            let fields = [7_i64, 100, 800, 801].map(i64::to_be_bytes).concat();
            assert_eq!(read("txnindex"), [vec![0, 0], fields].concat());
        }
        let snapshot = fs::read(to.file(end, "snapshot")).unwrap();
        let open_since = (&snapshot[snapshot.len() - 8..]).get_i64();
        assert_eq!(
            open_since,
            if end > 800 { -1 } else { 100 },
            "segment {number}"
        );
    }

    let files = to.files();
    assert_eq!(files["leader-epoch-checkpoint"], b"0\n2\n1 0\n2 600\n");
    let metadata = format!("version: 0\ntopic_id: {}", rig.log.partition().topic_id());
    assert_eq!(files["partition.metadata"], metadata.as_bytes());
}

#[tokio::test]
async fn a_segment_rolls_before_an_offset_overflows_its_index() {
    let rig = Rig::new(10);
    let to = Destination::new();
    let far = 1_i64 << 31;
    rig.log.push(batch(far - 1..far + 1, 1));
    rig.catch_up(&to.sink()).await.unwrap();
    let bases: Vec<_> = to.segments().iter().map(|segment| segment.0).collect();
    assert_eq!(bases, [0, far - 1]);
}

#[tokio::test]
async fn whatever_a_crash_leaves_beyond_the_cursor_a_rerun_has_each_batch_once() {
    let rig = transactional();
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    let expected = to.files();
    let bases: Vec<i64> = to.segments().iter().map(|segment| segment.0).collect();
    let cursors = [0, 5, 101, 805, 1000, bases[1], bases[1] + 1, bases[2] - 10];
    for (seed, offset) in cursors.into_iter().enumerate() {
        let mut rng = SmallRng::seed_from_u64(seed as u64);
        lose_saves_after(&rig, offset).await;
        // A kill in mid-cut: the folder is opened at the cursor, and what follows is left torn.
        to.sink().start(&rig.cursor().await).await.unwrap();
        // The mark still has the last run's bounds, and indexes may be left, as 0.1.0 leaves them.
        let path = to.dir.join("segue.replica");
        let mut mark: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        (mark["ended"], mark["unindexed_from"]) = (1000.into(), Value::Null);
        fs::write(path, mark.to_string()).unwrap();
        for (name, bytes) in &expected {
            let path = to.dir.join(name);
            let kept = fs::metadata(&path).map_or(0, |found| found.len() as usize);
            if rng.random_bool(0.7) {
                let length = rng.random_range(kept.min(bytes.len())..=bytes.len());
                let old = fs::read(&path).unwrap_or_default();
                let torn = &bytes[..length];
                if torn.starts_with(&old) {
                    fs::write(path, torn).unwrap();
                }
            }
        }
        rig.catch_up(&to.sink()).await.unwrap();
        assert!(to.files() == expected, "seed {seed}");
    }
}

#[tokio::test]
async fn lost_snapshots_are_rebuilt_from_the_log() {
    let rig = transactional();
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    for (base, _) in to.segments().into_iter().skip(1) {
        truncate(&to.file(base, "snapshot"), |length| length / 2);
    }
    rig.catch_up(&to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "torn snapshots").await;
}

#[tokio::test]
async fn a_rewind_leaves_the_folder_of_the_new_branch() {
    for end in [450, 1200] {
        let rig = transactional();
        let to = Destination::new();
        rig.catch_up(&to.sink()).await.unwrap();
        rig.log.fork_as(401, 3);
        rig.log.append_to(end, 7);
        let rewinding = rig.builder().on_fork(OnFork::Rewind);
        run(rewinding, &to.sink()).await.unwrap();
        to.assert_mirrors(&rig, &format!("new end {end}")).await;
    }
}

#[tokio::test]
async fn a_dead_branch_that_was_written_but_never_saved_is_discarded() {
    let rig = Rig::new(1000);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    lose_saves_after(&rig, 400).await;
    rig.log.fork_as(500, 2);
    rig.log.append_to(600, 10);
    rig.catch_up(&to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "fork above the cursor").await;
}

#[tokio::test]
async fn a_folder_does_not_take_two_branches_and_can_still_be_rewound() {
    let rig = Rig::new(100);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    let held = to.files();
    let cursor = rig.cursor().await;
    rig.log.fork_as(50, 2);
    rig.log.append_to(200, 10);
    let continuing = rig.builder().on_fork(OnFork::Continue);
    let error = assert_fails(run(continuing, &to.sink()).await, Diverged, "one branch");
    assert_eq!(error.offsets(), Some(50..100));
    assert!(to.files() == held);
    assert_eq!(rig.cursor().await, cursor);

    let rewinding = rig.builder().on_fork(OnFork::Rewind);
    run(rewinding, &to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "a refused continue").await;
}

#[tokio::test]
async fn a_destination_that_lost_data_is_an_error_and_not_a_hole() {
    let losses: [fn(&Destination, &[i64]); 6] = [
        |to, _| fs::remove_dir_all(&to.dir).unwrap(),
        |to, bases| {
            for &base in bases {
                fs::remove_file(to.file(base, "log")).unwrap();
            }
        },
        |to, bases| fs::remove_file(to.file(bases[1], "log")).unwrap(),
        |to, bases| fs::remove_file(to.file(bases[bases.len() - 1], "log")).unwrap(),
        |to, bases| truncate(&to.file(bases[0], "log"), |_| 0),
        |to, bases| truncate(&to.file(bases[bases.len() - 1], "log"), |length| length - 1),
    ];
    for lose in losses {
        let rig = Rig::new(700);
        let to = Destination::new();
        rig.catch_up(&to.sink()).await.unwrap();
        let bases: Vec<_> = to.segments().iter().map(|segment| segment.0).collect();
        lose(&to, &bases);
        rig.log.append_to(710, 10);
        assert_fails(rig.catch_up(&to.sink()).await, Missing, "is behind");
        assert_eq!(rig.cursor().await.position.offset, 700);
    }
}

#[tokio::test]
async fn a_cursor_at_its_origin_needs_no_folder_yet() {
    let rig = Rig::new(100);
    let to = Destination::new();
    drop(rig.by_policy().open().await.unwrap());
    rig.log.append_to(120, 10);
    to.sink().check(Some(&rig.cursor().await)).await.unwrap();
    rig.catch_up(&to.sink()).await.unwrap();
    assert_eq!(to.batches(), rig.log.batches()[10..]);
    assert_eq!(to.files()["leader-epoch-checkpoint"], b"0\n1\n1 100\n");
}

#[tokio::test]
async fn a_cursor_past_a_compacted_tail_is_not_ahead_of_the_folder() {
    let rig = Rig::new(100);
    let to = Destination::new();
    rig.log.compact(50..100);
    for _ in 0..2 {
        assert_eq!(rig.catch_up(&to.sink()).await.unwrap().saved.offset, 100);
    }
    rig.log.append_to(110, 10);
    rig.catch_up(&to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "a gap").await;
}

#[tokio::test]
async fn a_folder_that_is_not_this_cursors_is_refused_untouched() {
    let rig = Rig::new(20);
    let to = Destination::new();
    to.sink().check(None).await.unwrap();
    assert!(!to.dir.exists());
    fs::create_dir_all(&to.dir).unwrap();
    fs::write(to.file(0, "log"), "precious").unwrap();
    assert_fails(to.sink().check(None).await, Conflict, "not empty");
    assert_fails(rig.catch_up(&to.sink()).await, Conflict, "not empty");
    assert_eq!(fs::read_dir(&to.dir).unwrap().count(), 1);

    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    assert_fails(to.sink().check(None).await, Conflict, "another cursor");
    let other = Rig::new(20).catch_up(&to.sink()).await;
    assert_fails(other, Conflict, "another cursor");
    assert_eq!(to.batches(), rig.log.batches());
}

#[tokio::test]
async fn a_folder_has_one_writer_at_a_time() {
    let rig = Rig::new(20);
    let to = Destination::new();
    let first = to.sink();
    let second = to.sink();
    rig.catch_up(&first).await.unwrap();
    let cursor = rig.cursor().await;
    assert_fails(second.check(Some(&cursor)).await, Conflict, "in use");
    assert_fails(second.start(&cursor).await, Conflict, "in use");
    drop(first);
    second.start(&cursor).await.unwrap();
}

/// A link to a folder that loses some batches on the way there, and some answers on the way back.
struct Lossy {
    folder: FolderSink,
    calls: AtomicUsize,
    /// A path to block with a directory once the folder is open, so that writing it fails.
    obstacle: Option<PathBuf>,
}

#[async_trait]
impl Sink for Lossy {
    async fn start(&self, cursor: &SavedCursor) -> Result<()> {
        self.folder.start(cursor).await?;
        if let Some(path) = &self.obstacle {
            fs::create_dir(path).unwrap();
        }
        Ok(())
    }

    async fn send(&self, shipment: Shipment) -> Result<Receipt> {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let lost = Error::new(Unavailable, "lost on the link");
        match call {
            3 => self.folder.send(shipment).await.and(Err(lost)),
            20 => {
                // Later batches are on their way by the time that this one is missed.
                tokio::task::yield_now().await;
                Err(lost)
            }
            _ => self.folder.send(shipment).await,
        }
    }

    async fn rewind(&self, cursor: &SavedCursor, discard: Range<i64>) -> Result<()> {
        self.folder.rewind(cursor, discard).await
    }

    async fn checkpoint(&self, position: Position) -> Result<()> {
        self.folder.checkpoint(position).await
    }

    async fn flush(&self) -> Result<()> {
        self.folder.flush().await
    }
}

fn lossy(to: &Destination, obstacle: Option<PathBuf>) -> Lossy {
    Lossy {
        folder: to.sink(),
        calls: AtomicUsize::new(0),
        obstacle,
    }
}

#[tokio::test(start_paused = true)]
async fn redelivery_leaves_neither_a_duplicate_nor_a_hole() {
    let rig = transactional();
    let to = Destination::new();
    rig.catch_up(&lossy(&to, None)).await.unwrap();
    to.assert_mirrors(&rig, "a lossy link").await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_names_its_file_and_loses_nothing() {
    let rig = transactional();
    let to = Destination::new();
    let obstacle = to.file(0, "index");
    let failed = rig.catch_up(&lossy(&to, Some(obstacle.clone()))).await;
    assert_fails(failed, Io, "0.index");
    fs::remove_dir(obstacle).unwrap();
    rig.catch_up(&to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "a failed roll").await;
}

#[tokio::test]
async fn a_rewind_takes_back_the_dead_branchs_deletion_of_records() {
    let rig = Rig::new(200);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    rig.log.change(|log| log.deleted_below = 150);
    rig.catch_up(&to.sink()).await.unwrap();
    let starts =
        || fs::read_to_string(to.dir.with_file_name("log-start-offset-checkpoint")).unwrap();
    assert!(starts().contains("orders 0 150"));

    rig.log.fork(100);
    rig.log.change(|log| log.deleted_below = 0);
    rig.log.append_to(200, 10);
    run(rig.builder().on_fork(OnFork::Rewind), &to.sink())
        .await
        .unwrap();

    assert!(starts().contains("orders 0 100"), "{}", starts());
}
