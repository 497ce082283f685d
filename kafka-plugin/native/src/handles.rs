//! What Java has open, by number.
//!
//! A number is never 0 and never used twice, so a stale one is only an error. A call works on its
//! own reference, so closing neither waits for it nor frees anything under it.

use std::collections::BTreeMap;
use std::sync::Arc;

use metrics::{Unit, describe_gauge, gauge};
use parking_lot::Mutex;
use segue::blocking::{BlockingStorage, SegmentReader};
use segue::plugin::Plugin;
use segue::{Error, ErrorKind, Result};

const OPEN_STREAMS: &str = "segue_open_streams";

static TABLE: Mutex<Table> = Mutex::new(Table {
    last: 0,
    storages: BTreeMap::new(),
    streams: BTreeMap::new(),
});

struct Table {
    last: i64,
    storages: BTreeMap<i64, Storage>,
    streams: BTreeMap<i64, Arc<Stream>>,
}

impl Table {
    fn next_handle(&mut self) -> i64 {
        self.last += 1;
        self.last
    }
}

#[derive(Clone)]
pub(crate) struct Storage {
    pub(crate) plugin: Arc<Plugin>,
    /// Last, since the plugin runs on it.
    pub(crate) runtime: BlockingStorage,
}

pub(crate) struct Stream {
    storage: i64,
    pub(crate) reader: Mutex<SegmentReader>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        gauge!(OPEN_STREAMS).decrement(1.0);
    }
}

/// Makes the count of open streams known before the first one.
pub(crate) fn describe() {
    describe_gauge!(
        OPEN_STREAMS,
        Unit::Count,
        "Streams that Kafka has opened and that are not yet freed."
    );
    gauge!(OPEN_STREAMS).increment(0.0);
}

pub(crate) fn add_storage(storage: Storage) -> i64 {
    let mut table = TABLE.lock();
    let handle = table.next_handle();
    table.storages.insert(handle, storage);
    handle
}

pub(crate) fn add_stream(storage: i64, reader: SegmentReader) -> i64 {
    gauge!(OPEN_STREAMS).increment(1.0);
    let reader = Mutex::new(reader);
    let mut table = TABLE.lock();
    let handle = table.next_handle();
    table
        .streams
        .insert(handle, Arc::new(Stream { storage, reader }));
    handle
}

pub(crate) fn storage(handle: i64) -> Result<Storage> {
    let found = TABLE.lock().storages.get(&handle).cloned();
    found.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the storage manager is closed"))
}

pub(crate) fn stream(handle: i64) -> Result<Arc<Stream>> {
    let found = TABLE.lock().streams.get(&handle).cloned();
    found.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidInput,
            "the stream is closed or has failed",
        )
    })
}

/// Closes a stream, or a storage and its streams.
pub(crate) fn close(handle: i64) {
    let mut table = TABLE.lock();
    let storage = table.storages.remove(&handle);
    let belongs = |id: &i64, stream: &mut Arc<Stream>| *id == handle || stream.storage == handle;
    let streams: Vec<_> = table.streams.extract_if(.., belongs).collect();
    // Stopping a runtime can take seconds, so it is not done under the lock.
    drop(table);
    drop((streams, storage));
}
