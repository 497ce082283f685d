//! Objects as files. An object appears by a rename, so nobody sees a part of one.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::http::{Refusal, Request};

/// The folder of unfinished uploads: beside the buckets, under a name that no bucket can have.
const SPOOL_FOLDER: &str = ".uploads";

pub(super) struct Store {
    root: PathBuf,
    /// Makes checking a condition and changing the object one step.
    changing: Mutex<()>,
}

/// A file on its way to being an object, which is removed if it does not get there.
pub(super) struct Spool {
    pub file: File,
    path: PathBuf,
}

impl Drop for Spool {
    fn drop(&mut self) {
        // After a commit nothing has this name any more.
        let _ = fs::remove_file(&self.path);
    }
}

impl Store {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            changing: Mutex::new(()),
        }
    }

    /// The folder of a bucket that exists.
    pub(super) fn bucket(&self, name: &str) -> Result<PathBuf, Refusal> {
        let folder = self.root.join(name);
        if name.is_empty() || name.starts_with('.') || !folder.is_dir() {
            return Err(Refusal::NoSuchBucket);
        }
        Ok(folder)
    }

    pub(super) fn spool(&self) -> io::Result<Spool> {
        // One count for the process, since its servers may share a root.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let folder = self.root.join(SPOOL_FOLDER);
        fs::create_dir_all(&folder)?;
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let path = folder.join(format!("{}-{number}", process::id()));
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .open(&path)?;
        Ok(Spool { file, path })
    }

    /// Makes `spool` the object at `path` if the request's conditions hold.
    pub(super) fn commit(
        &self,
        spool: &Spool,
        path: &Path,
        request: &Request,
    ) -> Result<Metadata, Refusal> {
        // The kernel's own stamp is too coarse to tell apart two versions that reuse an inode.
        spool.file.set_modified(SystemTime::now())?;
        let _changing = self.changing.lock();
        match fs::metadata(path).ok().filter(Metadata::is_file) {
            current if request.is_google() => {
                let generation = current.as_ref().map_or("0".to_owned(), generation);
                if request
                    .header("x-goog-if-generation-match")
                    .is_some_and(|wanted| wanted != generation)
                {
                    return Err(Refusal::PreconditionFailed);
                }
            }
            Some(_) if request.header("if-none-match") == Some("*") => {
                return Err(Refusal::PreconditionFailed);
            }
            Some(current) => check_if_match(request, &current)?,
            None if request.header("if-match").is_some() => return Err(Refusal::NoSuchKey),
            None => {}
        }
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        fs::rename(&spool.path, path)?;
        Ok(spool.file.metadata()?)
    }

    /// Deletes an object. As in S3, it is no error if there is none.
    pub(super) fn delete(&self, path: &Path) -> io::Result<()> {
        let _changing = self.changing.lock();
        match fs::remove_file(path) {
            Err(error) if is_absent(&error) => Ok(()),
            outcome => outcome,
        }
    }
}

/// Where `key` is kept. A key that could name anything outside `bucket` is refused.
pub(super) fn locate(bucket: &Path, key: &str) -> Result<PathBuf, Refusal> {
    if key.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(Refusal::InvalidArgument(
            "A key must be a plain relative path",
        ));
    }
    Ok(bucket.join(key))
}

pub(super) fn open(path: &Path) -> Result<(File, Metadata), Refusal> {
    let file = match File::open(path) {
        Err(error) if is_absent(&error) => return Err(Refusal::NoSuchKey),
        outcome => outcome?,
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(Refusal::NoSuchKey);
    }
    Ok((file, metadata))
}

pub(super) fn check_if_match(request: &Request, object: &Metadata) -> Result<(), Refusal> {
    match request.header("if-match") {
        Some(wanted) if wanted != "*" && wanted != etag(object) => Err(Refusal::PreconditionFailed),
        _ => Ok(()),
    }
}

/// Names a version of an object without reading it.
pub(super) fn etag(object: &Metadata) -> String {
    let seconds = object.mtime();
    let nanos = object.mtime_nsec();
    format!(
        "\"{:x}-{seconds:x}-{nanos:x}-{:x}\"",
        object.ino(),
        object.len()
    )
}

/// Google's name for a version.
pub(super) fn generation(object: &Metadata) -> String {
    format!("{}{:09}", object.mtime(), object.mtime_nsec())
}

pub(super) fn modified(object: &Metadata) -> DateTime<Utc> {
    DateTime::from_timestamp(object.mtime(), 0).unwrap_or_default()
}

pub(super) fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::IsADirectory
    )
}
