//! Partition folders for tests: those that Kafka wrote, and ones written from batches.

use std::fmt::Write as _;
use std::fs::{self, OpenOptions};
use std::io::Write as _;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use segue::format::{Batch, BatchBuilder, Uuid};
use segue::log::PartitionFolder;
use serde::Deserialize;
use tempfile::TempDir;

/// The partitions that Kafka wrote, in order.
pub const PARTITIONS: [&str; 5] = [
    "append-time-0",
    "codecs-0",
    "compacted_keys-0",
    "epochs-0",
    "txn.orders-0",
];

pub const CHECKPOINT: &str = "leader-epoch-checkpoint";

/// The `(epoch, start offset)` pairs of a history.
pub type Epochs<'a> = &'a [(i32, i64)];

/// The history of a log that has had one leader.
pub const ONE_EPOCH: Epochs<'static> = &[(0, 0)];

/// The offsets in each of [`batches`].
const BATCH_SPAN: i64 = 5;

/// The log directory of the broker that wrote [`PARTITIONS`]. Change only a copy.
pub fn kafka_logs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/kafka/logs")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted,
    Committed,
}

/// A record as a consumer gets it, with bytes in hex.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Consumed {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<ConsumedHeader>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct ConsumedHeader {
    pub key: String,
    pub value: Option<String>,
}

/// What Kafka's consumer read from one of [`PARTITIONS`].
pub fn expected(name: &str, isolation: Isolation) -> Vec<Consumed> {
    let level = format!("{isolation:?}").to_lowercase();
    let file = kafka_logs()
        .with_file_name("expected")
        .join(format!("{name}.{level}.jsonl"));
    let text = fs::read_to_string(file).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The records that a consumer takes from these batches: all but the brokers' own.
pub fn consume(batches: &[Batch]) -> Vec<Consumed> {
    let data = batches.iter().filter(|batch| !batch.is_control());
    let records = data.flat_map(|batch| batch.records().unwrap());
    let consumed = records.map(|record| {
        let headers = record.headers.into_iter().map(|header| ConsumedHeader {
            key: header.key,
            value: header.value.as_deref().map(hex),
        });
        Consumed {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.as_deref().map(hex),
            value: record.value.as_deref().map(hex),
            headers: headers.collect(),
        }
    });
    consumed.collect()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

/// The timestamp that [`batch`] gives the record at `offset`.
pub const fn timestamp(offset: i64) -> i64 {
    1_700_000_000_000 + offset * 1000
}

/// A batch with a record at each offset, whose value is `{offset}@{epoch}`.
pub fn batch(offsets: Range<i64>, epoch: i32) -> Batch {
    let builder = BatchBuilder::new(offsets.start, epoch);
    let builder = offsets.fold(builder, |builder, offset| {
        builder.record(
            timestamp(offset),
            None,
            Some(format!("{offset}@{epoch}").as_bytes()),
        )
    });
    builder.build().unwrap()
}

/// What a log with this history has at `offsets`. Batches end at multiples of five and where the
/// epoch changes, so two copies of a log agree wherever they overlap.
pub fn batches(offsets: Range<i64>, history: Epochs<'_>) -> Vec<Batch> {
    let mut all = Vec::new();
    let mut base = offsets.start;
    while base < offsets.end {
        let (begun, later) = history.split_at(history.partition_point(|entry| entry.1 <= base));
        let limit = later
            .first()
            .map_or(offsets.end, |entry| entry.1.min(offsets.end));
        let end = limit.min((base / BATCH_SPAN + 1) * BATCH_SPAN);
        all.push(batch(base..end, begun.last().unwrap().0));
        base = end;
    }
    all
}

/// Batches as a segment stores them.
pub fn joined(batches: &[Batch]) -> Vec<u8> {
    let parts: Vec<&[u8]> = batches.iter().map(|batch| &batch.bytes()[..]).collect();
    parts.concat()
}

/// The text of a `leader-epoch-checkpoint`.
pub fn checkpoint(history: Epochs<'_>) -> String {
    let rows: Vec<_> = history
        .iter()
        .map(|(epoch, start)| format!("{epoch} {start}\n"))
        .collect();
    format!("0\n{}\n{}", rows.len(), rows.concat())
}

/// The rows of a folder's `leader-epoch-checkpoint`.
pub fn read_epochs(folder: &Path) -> Vec<(i32, i64)> {
    let text = fs::read_to_string(folder.join(CHECKPOINT)).unwrap();
    let rows = text.lines().skip(2).map(|row| row.split_once(' ').unwrap());
    Vec::from_iter(rows.map(|(epoch, start)| (epoch.parse().unwrap(), start.parse().unwrap())))
}

/// The entries of `dir` whose names end in `suffix`, in order.
pub fn files(dir: &Path, suffix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = entries
        .filter(|path| path.to_str().unwrap().ends_with(suffix))
        .collect();
    paths.sort_unstable();
    paths
}

/// Every batch in the segments of a sound partition folder.
pub fn stored_batches(dir: &Path) -> Vec<Batch> {
    let segments = files(dir, ".log")
        .into_iter()
        .map(|path| Bytes::from(fs::read(path).unwrap()));
    segments
        .flat_map(|bytes| Batch::parse_all(bytes).unwrap())
        .collect()
}

/// Copies a folder with all that is in it.
pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for path in files(from, "") {
        let copy = to.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_folder(&path, &copy);
        } else {
            fs::write(copy, fs::read(path).unwrap()).unwrap();
        }
    }
}

/// A partition folder in a temporary log directory of its own.
pub struct Folder {
    root: TempDir,
    path: PathBuf,
}

impl Folder {
    /// An empty folder at `name` in the log directory.
    pub fn new(name: &str) -> Self {
        let root = TempDir::new().unwrap();
        let path = root.path().join(name);
        fs::create_dir_all(&path).unwrap();
        Self { root, path }
    }

    /// A copy of one of [`PARTITIONS`].
    pub fn of_kafka(name: &str) -> Self {
        let folder = Self::new(name);
        copy_folder(&kafka_logs().join(name), folder.path());
        folder
    }

    /// `orders-0`, with a segment of [`batches`] between each two of `borders`. The last is the
    /// active one: repeat the last border to leave that empty.
    pub fn orders(borders: &[i64], history: Epochs<'_>) -> Self {
        let folder = Self::new("orders-0");
        folder.set_epochs(history);
        for pair in borders.windows(2) {
            folder.append(pair[0], &batches(pair[0]..pair[1], history));
        }
        folder
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub async fn open(&self) -> PartitionFolder {
        PartitionFolder::open(&self.path).await.unwrap()
    }

    /// The file of the segment at `base` that has this extension.
    pub fn file(&self, base: i64, extension: &str) -> PathBuf {
        self.path.join(format!("{base:020}.{extension}"))
    }

    /// Appends to the segment at `base`, which is made if need be.
    pub fn append(&self, base: i64, batches: &[Batch]) {
        self.append_bytes(base, &joined(batches));
    }

    pub fn append_bytes(&self, base: i64, bytes: &[u8]) {
        let file = OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.file(base, "log"));
        file.unwrap().write_all(bytes).unwrap();
    }

    /// Replaces the bytes of the segment at `base`.
    pub fn rewrite(&self, base: i64, bytes: &[u8]) {
        fs::write(self.file(base, "log"), bytes).unwrap();
    }

    pub fn remove_segment(&self, base: i64) {
        fs::remove_file(self.file(base, "log")).unwrap();
    }

    /// Removes the files whose names end in `suffix`.
    pub fn remove_all(&self, suffix: &str) {
        for path in files(&self.path, suffix) {
            fs::remove_file(path).unwrap();
        }
    }

    pub fn set_epochs(&self, history: Epochs<'_>) {
        fs::write(self.path.join(CHECKPOINT), checkpoint(history)).unwrap();
    }

    /// Writes the log directory's `replication-offset-checkpoint`.
    pub fn set_high_watermark(&self, offset: i64) {
        self.set_row("replication-offset-checkpoint", offset);
    }

    /// Writes the log directory's `log-start-offset-checkpoint`, as `DeleteRecords` does.
    pub fn delete_records(&self, offset: i64) {
        self.set_row("log-start-offset-checkpoint", offset);
    }

    /// Writes the log directory's `cleaner-offset-checkpoint`.
    pub fn set_cleaned_below(&self, offset: i64) {
        self.set_row("cleaner-offset-checkpoint", offset);
    }

    pub fn set_topic_id(&self, id: Uuid) {
        fs::write(
            self.path.join("partition.metadata"),
            format!("version: 0\ntopic_id: {id}"),
        )
        .unwrap();
    }

    fn set_row(&self, checkpoint: &str, offset: i64) {
        let name = self.path.file_name().unwrap().to_str().unwrap();
        let (topic, partition) = name.rsplit_once('-').unwrap();
        let file = self.root.path().join(checkpoint);
        fs::write(file, format!("0\n1\n{topic} {partition} {offset}\n")).unwrap();
    }
}

/// The base offset of each.
pub fn offsets(batches: &[Batch]) -> Vec<i64> {
    batches.iter().map(Batch::base_offset).collect()
}

/// What is at one offset, with its producer if it has one.
#[derive(Clone, Copy)]
pub enum Entry {
    Plain,
    Data(i64),
    Commit(i64),
    Abort(i64),
}

/// A folder with these closed segments, from offset 0.
pub fn written(segments: &[&[Entry]], epochs: Epochs<'_>) -> Folder {
    use Entry::{Abort, Commit, Data, Plain};
    let folder = Folder::orders(&[], epochs);
    let mut offset = 0;
    for entries in segments {
        let base = offset;
        for entry in *entries {
            let epoch = epochs.iter().rfind(|epoch| epoch.1 <= offset).unwrap().0;
            let data = BatchBuilder::new(offset, epoch).record(0, None, Some(b"data"));
            let batch = match *entry {
                Plain => data.build(),
                Data(producer) => data.transactional(producer).build(),
                Commit(producer) => BatchBuilder::commit(offset, epoch, producer, 0),
                Abort(producer) => BatchBuilder::abort(offset, epoch, producer, 0),
            };
            folder.append(base, &[batch.unwrap()]);
            offset += 1;
        }
    }
    folder.append(offset, &[]);
    folder
}
