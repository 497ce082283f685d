//! Tests each capability that segue needs from a store.

use bytes::Bytes;
use object_store::path::Path;

use crate::format::Uuid;
use crate::storage::LogSegmentData;
use crate::storage::client::{Client, Upload};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

const SMALL: &[u8] = b"segue wrote this to check the store, and it may be deleted";
const LIMIT: u64 = 1 << 10;

/// One thing that segue needs of a store, and whether this one has it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Capability {
    /// What was tried, such as `ranges`.
    pub name: &'static str,
    /// What does not work without it.
    pub needed_for: &'static str,
    /// Why it failed, if it did.
    pub problem: Option<Error>,
}

pub(super) async fn check(client: &Client) -> Vec<Capability> {
    let scratch = Scratch {
        client,
        folder: format!("segue-check/{}", Uuid::random()),
    };
    let found = |name, needed_for, outcome: Result<()>| Capability {
        name,
        needed_for,
        problem: outcome.err(),
    };
    let writes = found(
        "writes",
        "tiering, retention and cursors",
        scratch.write().await,
    );
    if writes.problem.is_some() {
        return vec![writes];
    }
    vec![
        writes,
        found("reads", "every read", scratch.read().await),
        found("ranges", "every read of a segment", scratch.range().await),
        found(
            "missing keys",
            "telling a lost segment from a refusal; cursors",
            scratch.missing().await,
        ),
        found(
            "listing",
            "tiering, reading by offset, and prefetch in the Kafka plugin",
            scratch.list().await,
        ),
        found(
            "multipart uploads",
            "tiering a segment larger than one part",
            scratch.multipart().await,
        ),
        found(
            "conditional writes",
            "replication cursors and start policies",
            scratch.conditional().await,
        ),
        found("deletes", "retention and repair", scratch.delete().await),
    ]
}

struct Scratch<'a> {
    client: &'a Client,
    folder: String,
}

fn require(holds: bool, problem: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Unsupported, problem))
    }
}

impl Scratch<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    fn path(&self, name: &str) -> Result<Path> {
        self.client.path(&self.key(name))
    }

    async fn write(&self) -> Result<()> {
        // Uploaded like segment data, so that the storage class applies.
        let data = LogSegmentData::from_bytes(SMALL);
        let upload = Upload::open(self.client, self.path("a")?, &data, SMALL.len() as u64);
        upload.await?.plain().await?;
        self.client.put(&self.path("b")?, SMALL.into()).await
    }

    async fn read(&self) -> Result<()> {
        let object = self.client.get(&self.path("a")?, LIMIT).await?;
        require(object.bytes == SMALL, "the store gave back other bytes")
    }

    async fn range(&self) -> Result<()> {
        let part = self
            .client
            .download(self.path("a")?, 6..11, SMALL.len() as u64);
        require(
            part.into_bytes().await? == SMALL[6..11],
            "the store gave back other bytes",
        )
    }

    async fn missing(&self) -> Result<()> {
        match self.client.get(&self.path("none")?, LIMIT).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error.context("without the right to list, S3 refuses a missing key")),
            Ok(_) => require(false, "the store gave an object that does not exist"),
        }
    }

    async fn list(&self) -> Result<()> {
        let a = self.key("a");
        let b = self.key("b");
        for (after, expected) in [
            (None, vec![a.clone(), b.clone()]),
            (Some(a.as_str()), vec![b.clone()]),
        ] {
            let listed = self.client.list(&self.folder, after).collect().await?;
            let keys = Vec::from_iter(listed.into_iter().map(|object| object.key));
            require(keys == expected, "a listing lacks what was just written")?;
        }
        let folders = self.client.list_folders(&self.folder).await?;
        require(
            folders == [self.folder.clone()],
            "a listing of folders lacks what was just written",
        )
    }

    async fn multipart(&self) -> Result<()> {
        let path = self.path("large")?;
        let part = self.client.part_size();
        let bytes = Bytes::from([&vec![0; part as usize], SMALL].concat());
        let size = bytes.len() as u64;
        let data = LogSegmentData::from_bytes(bytes);
        let upload = Upload::open(self.client, path.clone(), &data, size);
        upload.await?.plain().await?;
        match self
            .client
            .download(path, part..size, size)
            .into_bytes()
            .await
        {
            // The `ranges` check reports this.
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            end => require(end? == SMALL, "the store joined the parts wrongly"),
        }
    }

    async fn conditional(&self) -> Result<()> {
        let client = self.client;
        if client.is_folder() {
            // Cursors in a folder use file locks instead of conditional writes.
            let file = std::path::Path::new(client.name()).join(self.path("b")?.as_ref());
            let lock = move || {
                let locked = std::fs::File::options()
                    .write(true)
                    .open(&file)
                    .and_then(|open| open.lock());
                locked.map_err(|error| Error::io("lock", &file, error))
            };
            return blocking(lock).await;
        }
        let object = client.guarded(&self.key("swapped"), LIMIT)?;
        let swap = |text: &'static str, expected| object.swap(text.into(), expected);
        let first = swap("first", None).await?;
        require(
            first.is_some(),
            "the store refused to create an object that did not exist",
        )?;
        require(
            swap("second", None).await?.is_none(),
            "the store ignores the condition that an object is new",
        )?;
        require(
            swap("third", first.as_deref()).await?.is_some(),
            "the store refused a condition that held",
        )?;
        require(
            swap("fourth", first.as_deref()).await?.is_none(),
            "the store ignores the condition on a version",
        )
    }

    async fn delete(&self) -> Result<()> {
        let paths: Result<Vec<_>> = ["a", "b", "large", "swapped"]
            .map(|name| self.path(name))
            .into_iter()
            .collect();
        let deleted = self.client.delete(&paths?).await;
        deleted.map_err(|error| error.context(format_args!("{} is left behind", self.folder)))?;
        let kept = self.client.get(&self.path("a")?, LIMIT).await.is_ok();
        require(!kept, "the store still has an object that it deleted")
    }
}
