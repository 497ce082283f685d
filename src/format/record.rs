//! A decoded record and its headers.

use bytes::Bytes;

/// One record of a [`Batch`](super::Batch).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Its offset in the partition.
    pub offset: i64,
    /// Milliseconds since 1970, from the producer or, under log-append time, the broker.
    pub timestamp: i64,
    /// Its key. A null key is not an empty one.
    pub key: Option<Bytes>,
    /// Its value. A null value is a tombstone.
    pub value: Option<Bytes>,
    /// Its headers, in order. A key may repeat.
    pub headers: Vec<Header>,
}

/// One header of a [`Record`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// Its key, with U+FFFD in place of bytes that are not UTF-8.
    pub key: String,
    /// Its value, which may be null.
    pub value: Option<Bytes>,
}
