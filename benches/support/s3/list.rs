//! `ListObjectsV2`.
//!
//! The first page walks the folder and sorts the names; later pages reuse them, so a long listing
//! costs one walk. A continuation token also holds the last name sent, so a listing whose names
//! have been forgotten goes on after another walk. S3's time for a page does not grow with the folder,
//! so the names of a folder that has not changed serve later listings too.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use chrono::SecondsFormat;
use parking_lot::Mutex;

use super::http::{Refusal, Request, Response};
use super::{store, xml};

/// S3's largest page.
const PAGE: usize = 1000;
/// Bounds the memory of listings that nobody finishes.
const REMEMBERED: usize = 64;

/// A folder's time of change is this coarse at most.
const SETTLED: Duration = Duration::from_millis(20);

/// A folder of objects alone, when it was last changed, and their keys.
type Walked = (PathBuf, SystemTime, Arc<[String]>);

#[derive(Default)]
pub(super) struct Listings {
    last: Mutex<Option<Walked>>,
    next_id: AtomicU64,
    unfinished: Mutex<BTreeMap<u64, Arc<[String]>>>,
}

impl Listings {
    fn names(&self, scope: &Scope<'_>) -> io::Result<Arc<[String]>> {
        let folder = scope.bucket.join(scope.prefix);
        let changed = fs::metadata(&folder).and_then(|found| found.modified());
        let whole = scope.delimiter.is_none() && scope.prefix.ends_with('/');
        let Some(changed) = changed.ok().filter(|_| whole) else {
            return scope.names();
        };
        let mut last = self.last.lock();
        if let Some((_, _, names)) = last.as_ref().filter(|l| (&l.0, l.1) == (&folder, changed)) {
            return Ok(Arc::clone(names));
        }
        let settled = changed.elapsed().is_ok_and(|age| age > SETTLED);
        let names = scope.names()?;
        let flat = names
            .iter()
            .all(|name| !name[scope.prefix.len()..].contains('/'));
        *last = (settled && flat).then(|| (folder, changed, Arc::clone(&names)));
        Ok(names)
    }

    pub(super) fn page(&self, bucket: &Path, request: &Request) -> Result<Response, Refusal> {
        let (id, after) = match request.query("continuation-token") {
            Some(token) => token
                .split_once(':')
                .and_then(|(id, after)| Some((id.parse::<u64>().ok()?, after)))
                .ok_or(Refusal::InvalidArgument(
                    "The continuation token is invalid",
                ))?,
            None => (
                self.next_id.fetch_add(1, Ordering::Relaxed),
                request.query("start-after").unwrap_or_default(),
            ),
        };
        let most = request
            .query("max-keys")
            .map_or(Ok(PAGE), str::parse::<usize>)
            .map_err(|_| Refusal::InvalidArgument("max-keys is not a number"))?;
        let scope = Scope {
            bucket,
            prefix: request.query("prefix").unwrap_or_default(),
            delimiter: request.query("delimiter").filter(|text| !text.is_empty()),
        };
        let remembered = self.unfinished.lock().remove(&id);
        let names = match remembered {
            Some(names) => names,
            None => self.names(&scope)?,
        };
        let rest = &names[names.partition_point(|name| name.as_str() <= after)..];
        let page = &rest[..rest.len().min(most).min(PAGE)];
        let resume_after = page.last().filter(|_| page.len() < rest.len());

        let mut children = xml::leaf("IsTruncated", &resume_after.is_some().to_string());
        if let Some(last) = resume_after {
            children.push_str(&xml::leaf("NextContinuationToken", &format!("{id}:{last}")));
            let mut unfinished = self.unfinished.lock();
            if unfinished.len() >= REMEMBERED {
                unfinished.pop_first();
            }
            unfinished.insert(id, Arc::clone(&names));
        }
        // The client's parser needs the elements of one kind to be adjacent.
        let mut groups = String::new();
        for name in page {
            if scope.group(name).is_some() {
                groups.push_str(&xml::element("CommonPrefixes", &xml::leaf("Prefix", name)));
            } else if let Ok(object) = fs::metadata(bucket.join(name)) {
                children.push_str(&contents(name, &object));
            }
        }
        children.push_str(&groups);
        Ok(Response::xml("ListBucketResult", &children))
    }
}

fn contents(key: &str, object: &Metadata) -> String {
    let modified = store::modified(object).to_rfc3339_opts(SecondsFormat::Millis, true);
    let fields = [
        xml::leaf("Key", key),
        xml::leaf("LastModified", &modified),
        xml::leaf("ETag", &store::etag(object)),
        xml::leaf("Size", &object.len().to_string()),
    ];
    xml::element("Contents", &fields.concat())
}

/// What a listing covers.
struct Scope<'a> {
    bucket: &'a Path,
    prefix: &'a str,
    delimiter: Option<&'a str>,
}

impl Scope<'_> {
    /// Every key and common prefix, sorted.
    fn names(&self) -> io::Result<Arc<[String]>> {
        let mut names = Vec::new();
        match self.prefix.rsplit_once('/') {
            None => self.walk("", &mut names)?,
            Some((folder, _)) if store::locate(self.bucket, folder).is_ok() => {
                self.walk(&format!("{folder}/"), &mut names)?;
            }
            Some(_) => {}
        }
        names.sort_unstable();
        names.dedup();
        Ok(names.into())
    }

    /// Adds the names under `folder`, which is empty or ends in a slash.
    fn walk(&self, folder: &str, names: &mut Vec<String>) -> io::Result<()> {
        let entries = match fs::read_dir(self.bucket.join(folder)) {
            Err(error) if store::is_absent(&error) => return Ok(()),
            outcome => outcome?,
        };
        let before = names.len();
        let is_one_group = self.group(folder).is_some();
        for entry in entries {
            let entry = entry?;
            let key = format!("{folder}{}", entry.file_name().to_string_lossy());
            if !key.starts_with(self.prefix) {
                continue;
            }
            if entry.file_type()?.is_dir() {
                self.walk(&format!("{key}/"), names)?;
            } else {
                names.push(self.group(&key).unwrap_or(&key).to_owned());
            }
            if is_one_group && names.len() > before {
                break;
            }
        }
        Ok(())
    }

    /// The common prefix that stands for `key`, if one does.
    fn group<'k>(&self, key: &'k str) -> Option<&'k str> {
        let delimiter = self.delimiter?;
        let at = key.strip_prefix(self.prefix)?.find(delimiter)?;
        key.get(..self.prefix.len() + at + delimiter.len())
    }
}
