//! The layout of a batch's header, which batches and legacy messages share in part.

/// The position of each field in a batch.
pub(super) mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

/// The bits of a batch's attributes.
pub(super) mod attribute {
    pub const CODEC: u16 = 0x07;
    pub const LOG_APPEND_TIME: u16 = 0x08;
    pub const TRANSACTIONAL: u16 = 0x10;
    pub const CONTROL: u16 = 0x20;
}

/// The only format that Kafka has written by default since 0.11.
pub(super) const MAGIC: u8 = 2;

/// What the start of a batch says: enough to step over it. Its CRC has not been checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BatchHeader {
    /// Not negative. For a compressed message of magic 0 or 1, the true base offset is lower.
    pub base_offset: i64,
    /// Not below the base offset, and below `i64::MAX`.
    pub last_offset: i64,
    pub epoch: i32,
    /// Bytes in the whole batch, up to [`BATCH_BYTES`](crate::limits::BATCH_BYTES).
    pub size: u64,
    pub max_timestamp: i64,
}
