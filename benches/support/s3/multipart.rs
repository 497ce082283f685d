//! Multipart uploads.
//!
//! Clients send parts of one size, but for the last. So each part is written where it would then
//! belong in one file, and completing the upload is a rename. A part that does not fit there, or
//! is sent a second time, gets a file of its own, and completing falls back to a copy.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use super::http::Refusal;
use super::store::{Spool, Store};

/// Where the bytes of a part are.
pub(super) struct Part {
    pub spool: Arc<Spool>,
    pub start: u64,
    len: u64,
}

pub(super) struct Upload {
    whole: Arc<Spool>,
    /// The size of the first part to arrive.
    stride: Option<u64>,
    /// Parts that were given their place in `whole`, whether or not they have arrived.
    placed: HashSet<u16>,
    parts: HashMap<u16, Part>,
}

impl Upload {
    /// Chooses where part `number`, which counts from 1, is to be written.
    pub(super) fn place(&mut self, store: &Store, number: u16, len: u64) -> io::Result<Part> {
        let stride = *self.stride.get_or_insert(len);
        let (spool, start) = match stride.checked_mul(u64::from(number - 1)) {
            Some(start) if len <= stride && self.placed.insert(number) => {
                (Arc::clone(&self.whole), start)
            }
            _ => (Arc::new(store.spool()?), 0),
        };
        Ok(Part { spool, start, len })
    }

    pub(super) fn add(&mut self, number: u16, part: Part) {
        self.parts.insert(number, part);
    }

    /// A file that holds the given parts and nothing else.
    pub(super) fn join(&self, store: &Store, numbers: &[u16]) -> Result<Arc<Spool>, Refusal> {
        let parts = numbers
            .iter()
            .map(|number| self.parts.get(number))
            .collect::<Option<Vec<&Part>>>()
            .filter(|_| numbers.is_sorted_by(|a, b| a < b))
            .ok_or(Refusal::InvalidPart)?;
        let end_in_place = parts.iter().try_fold(0_u64, |end, part| {
            (Arc::ptr_eq(&part.spool, &self.whole) && part.start == end).then_some(end + part.len)
        });
        if end_in_place.is_some() && self.placed.len() == parts.len() {
            return Ok(Arc::clone(&self.whole));
        }
        let mut joined = store.spool()?;
        for part in parts {
            let mut file = &part.spool.file;
            file.seek(SeekFrom::Start(part.start))?;
            io::copy(&mut file.take(part.len), &mut joined.file)?;
        }
        Ok(Arc::new(joined))
    }
}

/// Every upload, by id.
#[derive(Default)]
pub(super) struct Uploads {
    begun: u64,
    open: HashMap<String, Upload>,
    /// The ETags of completed uploads: S3 answers a repeated completion as it did the first.
    completed: HashMap<String, String>,
}

impl Uploads {
    /// Begins an upload and returns its id.
    pub(super) fn begin(&mut self, whole: Spool) -> String {
        self.begun += 1;
        let id = format!("upload-{}", self.begun);
        let upload = Upload {
            whole: Arc::new(whole),
            stride: None,
            placed: HashSet::new(),
            parts: HashMap::new(),
        };
        self.open.insert(id.clone(), upload);
        id
    }

    pub(super) fn get(&mut self, id: &str) -> Result<&mut Upload, Refusal> {
        self.open.get_mut(id).ok_or(Refusal::NoSuchUpload)
    }

    /// Ends an upload with `commit`, which returns the object's ETag. If that fails, it stays open.
    pub(super) fn complete(
        &mut self,
        id: &str,
        commit: impl FnOnce(&Upload) -> Result<String, Refusal>,
    ) -> Result<String, Refusal> {
        if let Some(etag) = self.completed.get(id) {
            return Ok(etag.clone());
        }
        let etag = commit(self.get(id)?)?;
        self.open.remove(id);
        self.completed.insert(id.to_owned(), etag.clone());
        Ok(etag)
    }

    pub(super) fn abort(&mut self, id: &str) -> Result<(), Refusal> {
        self.open.remove(id).map(drop).ok_or(Refusal::NoSuchUpload)
    }

    pub(super) fn open_count(&self) -> u64 {
        self.open.len() as u64
    }
}
