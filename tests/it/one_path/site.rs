//! A store, and a way to change it.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use segue::Segue;
use segue::format::Batch;
use segue::log::{RemoteLog, Retention};
use segue::prefetch::PrefetchOptions;
use segue::replication::State;
use segue::storage::{Bucket, EncryptionKey, StoreOptions};

use crate::cli::shell::{Run, Shell};
use crate::log::fixtures::Folder;
use crate::log::harness::extent;
use crate::support::segments::{delete_object, keys, partition};
use crate::support::store::TestStore;
use crate::support::writer::{Entry, Writer};
use crate::transforms::PAIRS;

/// An error is its message, which is all that the command has.
pub type Outcome<T = ()> = Result<T, String>;

pub struct Site {
    /// `None` for the command.
    entry: Option<Entry>,
    writer: Option<Writer>,
    pub store: TestStore,
    shell: Shell,
    pub is_compacted: bool,
    /// If so, writers have only the public key.
    pub is_encrypted: bool,
}

impl Site {
    pub fn folder() -> Self {
        Self::new(Some(Entry::Folder))
    }

    pub fn segment() -> Self {
        Self::new(Some(Entry::Segment))
    }

    pub fn tiers() -> Self {
        Self::new(Some(Entry::Tiers))
    }

    pub fn command() -> Self {
        Self::new(None)
    }

    fn new(entry: Option<Entry>) -> Self {
        let shell = Shell::new();
        std::fs::create_dir(shell.path("store")).unwrap();
        std::fs::write(shell.path("public.pem"), &PAIRS[0].1).unwrap();
        Self {
            entry,
            writer: None,
            store: TestStore::default(),
            shell,
            is_compacted: false,
            is_encrypted: false,
        }
    }

    /// Another of its kind, with an empty store.
    pub fn again(&self) -> Self {
        Self::new(self.entry)
    }

    pub fn objects(&self) -> Arc<dyn ObjectStore> {
        match self.entry {
            Some(_) => Arc::new(self.store.clone()),
            None => Arc::new(LocalFileSystem::new_with_prefix(self.shell.path("store")).unwrap()),
        }
    }

    fn open(&self, options: &StoreOptions) -> Segue {
        let bucket = Bucket::from_store(self.objects(), options).unwrap();
        Segue::new(bucket, &PrefetchOptions::default()).unwrap()
    }

    /// A new process that reads.
    pub fn segue(&self) -> Segue {
        let key = EncryptionKey::from_pem("a", &PAIRS[0].0).unwrap();
        self.open(&StoreOptions::default().key(key))
    }

    /// The cursors that are kept in its store.
    pub async fn state(&self) -> State {
        let folder = self.shell.path("store");
        let options = StoreOptions::default();
        match self.entry {
            Some(_) => State::from_store(self.objects(), &options).unwrap(),
            None => State::open(folder.to_str().unwrap(), &options)
                .await
                .unwrap(),
        }
    }

    pub async fn log(&self) -> RemoteLog {
        self.segue().log("orders-0").await.unwrap()
    }

    pub async fn extent(&self) -> Range<i64> {
        extent(&self.log().await).await
    }

    /// All that a new reader gets.
    pub async fn read(&self) -> segue::Result<Vec<Batch>> {
        self.log()
            .await
            .batches(self.extent().await.start)
            .try_collect()
            .await
    }

    /// The offsets of the records that a new consumer of committed records gets.
    pub async fn committed(&self) -> segue::Result<Vec<i64>> {
        let batches = self
            .log()
            .await
            .committed_batches(self.extent().await.start);
        let batches: Vec<Batch> = batches.try_collect().await?;
        Ok(batches
            .iter()
            .filter(|b| !b.is_control())
            .map(Batch::base_offset)
            .collect())
    }

    pub async fn assert_sound(&self) {
        let found = self
            .segue()
            .verify(self.log().await.partition(), |_, _| {})
            .await
            .unwrap();
        assert!(found.problems.is_empty(), "{found:?}");
    }

    /// Deletes an object of the segment at `base`.
    pub async fn lose(&self, base: i64, suffix: &str) {
        let objects = self.objects();
        let start = format!("/{base:020}-");
        let all = keys(&objects).await;
        let key = all
            .iter()
            .find(|key| key.contains(&start) && key.ends_with(suffix));
        delete_object(&objects, key.unwrap()).await;
    }

    /// The next call is a new process's.
    pub fn restart(&mut self) {
        self.writer = None;
    }

    async fn writer(&mut self, entry: Entry, disk: &Folder) -> &mut Writer {
        let mut options = StoreOptions::default();
        if self.is_encrypted {
            options = options
                .key(EncryptionKey::from_pem("a", &PAIRS[0].1).unwrap())
                .encrypt_with("a");
        }
        let new = Writer::new(
            entry,
            &self.open(&options),
            disk.open().await.partition(),
            self.is_compacted,
        );
        self.writer.get_or_insert(new)
    }

    pub async fn tier(&mut self, disk: &Folder) -> Outcome {
        if let Some(entry) = self.entry {
            return self
                .writer(entry, disk)
                .await
                .tier(disk)
                .await
                .map_err(|e| e.to_string());
        }
        let flags = if self.is_encrypted {
            "--encrypt-with a --key a=public.pem"
        } else {
            ""
        };
        self.run(&format!("upload {{}} store {flags}"), disk.path())
            .map(drop)
    }

    /// Applies retention as the broker of `disk`. Returns what was said of cursors.
    pub async fn retain(&mut self, disk: &Folder, rule: Retention) -> Outcome<String> {
        if let Some(entry) = self.entry {
            let writer = self.writer(entry, disk).await;
            writer.learn(disk);
            return writer
                .retain(rule)
                .await
                .map(Option::unwrap_or_default)
                .map_err(|e| e.to_string());
        }
        let rule = match rule {
            Retention::BelowOffset(offset) => format!("--below {offset}"),
            Retention::OlderThan(time) => {
                let time = chrono::DateTime::from_timestamp_millis(time).unwrap();
                format!("--older-than {}", time.to_rfc3339())
            }
            _ => unreachable!(),
        };
        Ok(self
            .run(&format!("retain store orders-0 {rule}"), disk.path())?
            .stderr)
    }

    pub async fn accept_holes(&self) {
        if self.entry.is_none() {
            self.shell
                .run("verify store")
                .exits(1)
                .says("--accept-holes");
            self.shell
                .run("verify store --accept-holes")
                .ok()
                .prints("accepted: offsets");
            return;
        }
        for hole in self
            .segue()
            .verify(&partition(), |_, _| {})
            .await
            .unwrap()
            .holes
        {
            self.log().await.accept_hole(hole).await.unwrap();
        }
    }

    fn run(&self, line: &str, path: &Path) -> Outcome<Run> {
        let run = self.shell.run_on(line, path);
        if run.status.success() {
            Ok(run)
        } else {
            Err(run.exits(1).stderr)
        }
    }
}

#[track_caller]
pub fn assert_says<T: std::fmt::Debug, E: ToString>(outcome: Result<T, E>, words: &str) {
    let message = outcome.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(words), "no {words:?} in {message}");
}
