//! Writes and lists the objects of a store that is a folder. All of this blocks.
//!
//! object_store's own folder reuses the names of the files that it stages, so a writer cannot clear
//! up after a killed one without harming a live one; and one odd file name fails its listings. Here a
//! staged file has a name that is never used again, and its writer holds a lock on it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::list::{Listed, Query};
use crate::disk::sync_entries;

/// Bytes in the longest file name.
const NAME_MAX: usize = 255;

/// A longer name, as a topic's with its id can be, is stored as a folder with this many of its bytes
/// and [`CONTINUED`], and the rest inside that.
const SPLIT_AT: usize = 200;

/// It is not legal in a topic name.
const CONTINUED: char = '+';

#[derive(Debug)]
pub(in crate::storage) struct Folder {
    root: PathBuf,
    /// The folders already cleared of stale staged files.
    swept: Mutex<HashSet<PathBuf>>,
}

impl Folder {
    pub(in crate::storage) fn new(root: PathBuf) -> Self {
        let swept = Mutex::default();
        Self { root, swept }
    }

    /// Starts to write the object `key`.
    pub(super) fn stage(&self, key: &str) -> io::Result<Staged> {
        let target = self.root.join(&*file_name(key));
        let dir = target.parent().unwrap_or(&self.root);
        let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(dir)?;
        dir.ancestors()
            .skip(1)
            .take(missing)
            .try_for_each(sync_entries)?;
        self.sweep_beside(key);
        loop {
            let path = dir.join(format!("staged#{}", rand::random::<u64>()));
            let file = File::create_new(&path)?;
            // If the file system has no locks, a sweep cannot lock the file either, and leaves it.
            let _ = file.lock();
            // A sweep may have removed the file before it was locked.
            if path.try_exists()? {
                return Ok(Staged { file, path, target });
            }
        }
    }

    /// Removes the staged files that killed writers left in the folder of `key`, once per folder.
    /// Errors are ignored.
    pub(super) fn sweep_beside(&self, key: &str) {
        let dir = self.root.join(&*file_name(key)).with_file_name("");
        if !self.swept.lock().insert(dir.clone()) {
            return;
        }
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            if is_staged(&entry.file_name().to_string_lossy())
                && let Ok(file) = File::options().write(true).open(entry.path())
                && file.try_lock().is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    pub(super) fn list(&self, query: &Query) -> io::Result<Vec<Listed>> {
        let parent = query.parent();
        let mut found = Vec::new();
        let start = match parent {
            "" => String::new(),
            _ => format!("{parent}/"),
        };
        walk(
            &self.root.join(&*file_name(parent)),
            &start,
            query,
            &mut found,
        )?;
        Ok(found)
    }
}

/// Where the object `key` is, below the root.
pub(super) fn file_name(key: &str) -> Cow<'_, str> {
    if key.split('/').all(|name| name.len() <= NAME_MAX) {
        return key.into();
    }
    let split = |name: &str| match name.split_at_checked(SPLIT_AT) {
        Some((head, rest)) if name.len() > NAME_MAX => format!("{head}{CONTINUED}/{rest}"),
        _ => name.to_owned(),
    };
    key.split('/')
        .map(split)
        .collect::<Vec<_>>()
        .join("/")
        .into()
}

/// An object that is being written. It is removed if it is dropped.
#[derive(Debug)]
pub(super) struct Staged {
    file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Staged {
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    /// Renames it into place, durably.
    pub(super) fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, &self.target)?;
        self.target.parent().map_or(Ok(()), sync_entries)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // After a commit nothing has this name.
        let _ = fs::remove_file(&self.path);
    }
}

/// Whether a file is a staged one, by the rule that object_store has for its own.
fn is_staged(name: &str) -> bool {
    name.split_once('#')
        .is_some_and(|(_, number)| !number.is_empty() && number.bytes().all(|b| b.is_ascii_digit()))
}

/// Adds the entries of `dir` that match `query`. Their keys begin with `start`.
fn walk(dir: &Path, start: &str, query: &Query, found: &mut Vec<Listed>) -> io::Result<()> {
    let Some(entries) = unless_gone(fs::read_dir(dir))? else {
        return Ok(());
    };
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.to_string_lossy();
        let key = format!("{start}{name}");
        let head = key.strip_suffix(CONTINUED);
        let head = head.filter(|_| name.len() == SPLIT_AT + CONTINUED.len_utf8());
        let unwanted = if entry.file_type()?.is_file() {
            query.folders || !query.wants(&key) || is_staged(&name)
        } else {
            head.is_none() && !key.starts_with(&query.prefix)
        };
        if unwanted {
            continue;
        }
        let Some(metadata) = unless_gone(fs::metadata(entry.path()))? else {
            continue;
        };
        match (metadata.is_dir(), head) {
            (true, Some(head)) => walk(&entry.path(), head, query, found)?,
            (true, None) if query.folders => found.push(Listed::folder(&key)),
            (true, None) => walk(&entry.path(), &format!("{key}/"), query, found)?,
            (false, _) if query.folders => {}
            (false, _) => found.push(Listed {
                key,
                size: metadata.len(),
                modified: metadata.modified().unwrap_or_else(|_| SystemTime::now()),
            }),
        }
    }
    Ok(())
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}
