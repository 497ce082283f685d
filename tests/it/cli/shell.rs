//! Runs the real binary in a temporary folder, with none of the caller's environment.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustix::process::{Pid, Signal, kill_process};
use segue::format::BatchBuilder;
use serde_json::Value;
use tempfile::TempDir;

use crate::log::fixtures::{
    Consumed, ConsumedHeader, Folder, ONE_EPOCH, files, hex, joined, kafka_logs, stored_batches,
    timestamp,
};

/// Only a process that hangs takes this long, however busy the machine is.
const TIMEOUT: Duration = Duration::from_secs(60);

const SEGUE: &str = env!("CARGO_BIN_EXE_segue");

const ENVIRONMENT: [(&str, &str); 9] = [
    // Google's and Azure's clients ask these for credentials. Nothing can listen on port 0.
    ("GCE_METADATA_HOST", "127.0.0.1:0"),
    ("GCE_METADATA_IP", "127.0.0.1:0"),
    ("IDENTITY_ENDPOINT", "http://127.0.0.1:0"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_ACCESS_KEY_ID", "test"),
    ("AWS_SECRET_ACCESS_KEY", "test"),
    ("AWS_REGION", "us-east-1"),
    ("AWS_CONFIG_FILE", "/dev/null"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
];

/// A working folder. The words of a command line are split at spaces.
pub struct Shell {
    dir: TempDir,
    endpoint: Option<String>,
}

impl Shell {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            dir,
            endpoint: None,
        }
    }

    /// One whose `store` has all of one of Kafka's partitions, or with "" all of them.
    pub fn with_kafka(name: &str) -> Self {
        let shell = Self::new();
        shell.upload(&kafka_logs().join(name));
        shell
    }

    /// One whose `store` has offsets 0 to 59 of `orders-0`, in three segments.
    pub fn with_orders() -> Self {
        let shell = Self::new();
        shell.upload(Folder::orders(&[0, 20, 40, 60], ONE_EPOCH).path());
        shell
    }

    /// One whose `s3://` stores are on this server.
    #[cfg(feature = "s3")]
    pub fn on_s3(endpoint: &str) -> Self {
        crate::support::servers::assert_confined(endpoint);
        Self {
            endpoint: Some(endpoint.to_owned()),
            ..Self::new()
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Replaces text in each of the partition's manifests, and leaves them with no checksums.
    pub fn edit_manifests(&self, old: &str, new: &str) {
        for path in crate::log::fixtures::files(&self.objects(), ".rsm-manifest") {
            let text = crate::support::segments::without_checksums(&std::fs::read(&path).unwrap());
            std::fs::write(path, text.replace(old, new)).unwrap();
        }
    }

    pub fn run(&self, line: &str) -> Run {
        self.run_on(line, "")
    }

    /// The word `{}` stands for `argument`.
    pub fn run_on(&self, line: &str, argument: impl AsRef<OsStr>) -> Run {
        Run::new(line, self.command(line, argument).output().unwrap())
    }

    /// Runs it with at most this many file descriptors.
    #[cfg(feature = "s3")]
    pub fn run_with_files(&self, most: u32, line: &str) -> Run {
        let mut sh = Command::new("/bin/sh");
        sh.args([
            "-c",
            &format!(r#"ulimit -n {most} && exec "$0" "$@""#),
            SEGUE,
        ]);
        Run::new(line, self.complete(sh, line, "").output().unwrap())
    }

    /// As [`run_on`](Self::run_on), without waiting for the end.
    pub fn start(&self, line: &str, argument: impl AsRef<OsStr>) -> Running {
        Running {
            line: line.to_owned(),
            child: self.command(line, argument).spawn().unwrap(),
        }
    }

    /// Tiers all of `dir` into `store`.
    #[track_caller]
    pub fn upload(&self, dir: &Path) -> Run {
        self.run_on("upload {} store --include-active", dir).ok()
    }

    /// The folder in `store` of its only partition, which has the number 0.
    pub fn objects(&self) -> PathBuf {
        let [topic] = files(&self.path("store"), "").try_into().unwrap();
        topic.join("0")
    }

    /// The object of that partition's segment at `base` whose key ends in `suffix`.
    pub fn object(&self, base: i64, suffix: &str) -> PathBuf {
        let start = format!("{base:020}-");
        let mut objects = files(&self.objects(), suffix).into_iter();
        let found = objects.find(|path| name_of(path).starts_with(&start));
        found.unwrap()
    }

    fn command(&self, line: &str, argument: impl AsRef<OsStr>) -> Command {
        self.complete(Command::new(SEGUE), line, argument)
    }

    fn complete(&self, mut command: Command, line: &str, argument: impl AsRef<OsStr>) -> Command {
        let words = line.split_whitespace().map(|word| match word {
            "{}" => argument.as_ref(),
            word => OsStr::new(word),
        });
        command
            .args(words)
            .current_dir(self.dir.path())
            .env_clear()
            .envs(ENVIRONMENT)
            .envs(self.endpoint.iter().map(|url| ("AWS_ENDPOINT_URL", url)))
            .env("HOME", self.dir.path())
            .env("TMPDIR", self.dir.path())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }
}

/// What a command did.
pub struct Run {
    line: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Run {
    fn new(line: &str, output: Output) -> Self {
        Self {
            line: line.to_owned(),
            status: output.status,
            stdout: output.stdout,
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let line = &self.line;
        let stderr = &self.stderr;
        assert_eq!(self.status.code(), Some(code), "segue {line}\n{stderr}");
        self
    }

    /// Asserts that stderr has these words.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        let line = &self.line;
        let stderr = &self.stderr;
        assert!(
            stderr.contains(words),
            "segue {line}: no {words:?} in\n{stderr}"
        );
        self
    }

    /// Asserts that stdout has these words.
    #[track_caller]
    pub fn prints(self, words: &str) -> Self {
        let line = &self.line;
        let text = self.text();
        assert!(
            text.contains(words),
            "segue {line}: no {words:?} in\n{text}"
        );
        self
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.stdout).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }

    /// One field of each object in a JSON array.
    pub fn column(&self, field: &str) -> Vec<Value> {
        let json = self.json();
        let rows = json.as_array().unwrap().iter();
        rows.map(|row| row[field].clone()).collect()
    }

    /// The output of `cat --format json`.
    pub fn records(&self) -> Vec<Consumed> {
        self.text().lines().map(parse_record).collect()
    }

    pub fn offsets(&self) -> Vec<i64> {
        self.records().iter().map(|record| record.offset).collect()
    }
}

fn parse_record(line: &str) -> Consumed {
    let bytes = |field: &Value| match field {
        Value::Null => None,
        Value::String(text) => Some(hex(text.as_bytes())),
        _ => Some(hex(&STANDARD
            .decode(field["base64"].as_str().unwrap())
            .unwrap())),
    };
    let record: Value = serde_json::from_str(line).unwrap();
    let headers = record["headers"].as_array().unwrap().iter();
    let headers = headers.map(|header| ConsumedHeader {
        key: header["key"].as_str().unwrap().to_owned(),
        value: bytes(&header["value"]),
    });
    Consumed {
        offset: record["offset"].as_i64().unwrap(),
        timestamp: record["timestamp"].as_i64().unwrap(),
        key: bytes(&record["key"]),
        value: bytes(&record["value"]),
        headers: headers.collect(),
    }
}

/// A command under way. It is killed if it is dropped, so a failed test leaves no process.
pub struct Running {
    line: String,
    pub child: Child,
}

impl Running {
    /// Waits for something that the command does, and asserts that it has not ended before.
    #[track_caller]
    pub fn until(&mut self, mut happened: impl FnMut() -> bool) {
        let began = Instant::now();
        while !happened() {
            if self.child.try_wait().unwrap().is_some() {
                let run = self.finish();
                panic!(
                    "segue {} ended early, {}\n{}",
                    run.line, run.status, run.stderr
                );
            }
            assert!(began.elapsed() < TIMEOUT, "segue {} is stuck", self.line);
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn stop(mut self, signal: Signal) -> Run {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.finish()
    }

    /// Waits for the end. Stdout is not collected.
    pub fn finish(&mut self) -> Run {
        let stderr = io::read_to_string(self.child.stderr.take().unwrap()).unwrap();
        Run {
            line: self.line.clone(),
            status: self.child.wait().unwrap(),
            stdout: Vec::new(),
            stderr,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// A partition folder's segments, joined.
pub fn log_bytes(dir: &Path) -> Vec<u8> {
    joined(&stored_batches(dir))
}

/// The size of the segments in a folder that may be changing, or not be there yet.
pub fn log_size(dir: &Path) -> u64 {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let logs = entries.filter(|entry| name_of(&entry.path()).ends_with(".log"));
    logs.filter_map(|entry| Some(entry.metadata().ok()?.len()))
        .sum()
}

/// Every file under `dir`, with its bytes.
pub fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for path in files(dir, "") {
        if path.is_dir() {
            all.extend(contents(&path));
        } else {
            let bytes = fs::read(&path).unwrap();
            all.insert(path, bytes);
        }
    }
    all
}

/// `orders-0`, whose one segment has a batch for each of these values.
pub fn folder_of<'a>(values: impl IntoIterator<Item = Option<&'a [u8]>>) -> Folder {
    let folder = Folder::new("orders-0");
    folder.set_epochs(ONE_EPOCH);
    for (offset, value) in (0..).zip(values) {
        let batch = BatchBuilder::new(offset, 0).record(timestamp(offset), None, value);
        folder.append(0, &[batch.build().unwrap()]);
    }
    folder
}

/// `orders-0`, whose one segment is a little over this many MiB.
pub fn folder_of_mib(mib: usize) -> Folder {
    let value = vec![b'x'; 1 << 18];
    folder_of(vec![Some(value.as_slice()); 4 * mib])
}
