//! The name and meaning of every metric.
//!
//! They go to the [`metrics`](https://docs.rs/metrics) facade, and cost next to nothing until the
//! host installs a recorder.

macro_rules! catalog {
    ($($(#[doc = $doc:literal])+ $constant:ident = $describe:ident($name:literal, $unit:ident);)+) => {
        $($(#[doc = $doc])+ pub const $constant: &str = $name;)+

        /// Gives the installed recorder the unit and meaning of every metric.
        pub fn describe() {
            $(::metrics::$describe!($name, ::metrics::Unit::$unit, concat!($($doc),+).trim());)+
        }
    };
}

catalog! {
    /// How long readers waited for bytes. `place` is `border` (the first bytes of the next
    /// segment), `seek` (a new reader's first bytes) or `inside`.
    READ_WAIT = describe_histogram("segue_read_wait_seconds", Seconds);
    /// Fetches from a prefetcher. `what` is `data` or `index`; `result` is `hit` if the first bytes
    /// were in memory, else `miss`.
    FETCHES = describe_counter("segue_fetches_total", Count);
    /// Bytes downloaded by requests that began before a reader asked for them.
    PREFETCHED_BYTES = describe_counter("segue_prefetched_bytes_total", Bytes);
    /// Prefetched bytes that a reader took.
    USED_BYTES = describe_counter("segue_prefetch_used_bytes_total", Bytes);
    /// Prefetched bytes that were dropped unread.
    WASTED_BYTES = describe_counter("segue_prefetch_wasted_bytes_total", Bytes);
    /// Bytes that prefetchers hold against their budgets.
    HELD_BYTES = describe_gauge("segue_held_bytes", Bytes);
    /// Second requests raced against slow ones. `what` is `data` or `metadata`.
    HEDGES = describe_counter("segue_hedges_total", Count);
    /// Requests to the store, retries and hedges included. `operation` is `get`, `put`, `list` or
    /// `delete`. Each page of a listing is one.
    REQUESTS = describe_counter("segue_store_requests_total", Count);
    /// Requests that failed in a way that a retry may fix. `cause` is `throttled` or `failed`.
    REQUEST_FAILURES = describe_counter("segue_store_request_failures_total", Count);
    /// Bytes moved to and from the store. `direction` is `down` or `up`.
    STORE_BYTES = describe_counter("segue_store_bytes_total", Bytes);
    /// Writes that were refused: the topic has another owner, is deleted, or would get clear text.
    REFUSED_WRITES = describe_counter("segue_refused_writes_total", Count);
    /// The age of the oldest record that a broker has not backed up. It is a second or two while all is well.
    BACKUP_LAG = describe_gauge("segue_backup_lag_seconds", Seconds);
    /// Offsets that a broker deleted before they were backed up.
    BACKUP_MISSED = describe_counter("segue_backup_missed_offsets_total", Count);
    /// Reads that a read buffer served from memory, or from a fetch that another reader began.
    BUFFER_HITS = describe_counter("segue_buffer_hits_total", Count);
    /// Pages that a read buffer fetched. `tier` is `hot` or `cold`.
    BUFFER_MISSES = describe_counter("segue_buffer_misses_total", Count);
    /// For a miss below a read buffer's coverage, how many offsets below it the read began.
    BUFFER_MISS_LAG = describe_histogram("segue_buffer_miss_lag_offsets", Count);
    /// Bytes that read buffers hold.
    BUFFER_BYTES = describe_gauge("segue_buffer_bytes", Bytes);
    /// Bytes that replicators hold against replication budgets.
    REPLICATION_BYTES = describe_gauge("segue_replication_bytes", Bytes);
    /// Offsets from running replicators' saved cursors to their sources' high watermarks, in all.
    REPLICATION_LAG = describe_gauge("segue_replication_lag_offsets", Count);
    /// Closed segments of a broker that are not known to be tiered.
    TIERING_LAG = describe_gauge("segue_tiering_lag_segments", Count);
}

/// One owner's part of a gauge that many add to. It is taken back on drop.
#[derive(Debug)]
pub(crate) struct GaugeShare {
    name: &'static str,
    value: u64,
}

impl GaugeShare {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, value: 0 }
    }

    pub(crate) fn set(&mut self, value: u64) {
        if value != self.value {
            ::metrics::gauge!(self.name).increment(value as f64 - self.value as f64);
            self.value = value;
        }
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        self.set(0);
    }
}
