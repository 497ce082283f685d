//! Kafka's small text files: checkpoints and `partition.metadata`.
//!
//! They pass through editors and other operating systems, so a byte order mark, CRLF, blank lines
//! and stray spaces are read as if absent. Errors quote no content, which could be anything.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Uuid;
use crate::{Error, Result};

/// The only version of either kind of file.
const VERSION: &str = "0";

/// The lines that hold anything, trimmed.
fn lines(bytes: &[u8]) -> Result<impl Iterator<Item = &str>> {
    let text = std::str::from_utf8(bytes).map_err(|_| Error::corrupt("the file is not text"))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    Ok(lines.map(str::trim).filter(|line| !line.is_empty()))
}

/// Reads a version, a count and that many rows of `N` words. An empty file has no rows.
pub(super) fn parse_checkpoint<const N: usize, T>(
    bytes: &[u8],
    parse_row: impl Fn([&str; N]) -> Option<T>,
) -> Result<Vec<T>> {
    let mut lines = lines(bytes)?;
    let Some(version) = lines.next() else {
        return Ok(Vec::new());
    };
    let count = lines.next().and_then(|count| count.parse::<usize>().ok());
    let Some(count) = count.filter(|_| version == VERSION) else {
        return Err(Error::corrupt(format!(
            "the checkpoint does not start with version {VERSION} and a count"
        )));
    };

    let mut rows = Vec::new();
    for line in lines {
        let words: Vec<&str> = line.split_whitespace().take(N + 1).collect();
        let row = <[&str; N]>::try_from(words).ok().and_then(&parse_row);
        let number = rows.len() + 1;
        rows.push(row.ok_or_else(|| {
            Error::corrupt(format!("entry {number} of the checkpoint is malformed"))
        })?);
    }
    if rows.len() != count {
        return Err(Error::corrupt(format!(
            "the checkpoint declares {count} entries and has {}",
            rows.len()
        )));
    }
    Ok(rows)
}

pub(super) fn encode_checkpoint(rows: impl ExactSizeIterator<Item = String>) -> Bytes {
    let mut text = format!("{VERSION}\n{}\n", rows.len());
    for row in rows {
        text.push_str(&row);
        text.push('\n');
    }
    text.into()
}

/// An offset for each topic and partition.
pub(crate) type Offsets = BTreeMap<(String, i32), i64>;

/// Reads a `replication-offset-checkpoint` or a `log-start-offset-checkpoint`.
pub(crate) fn parse_offsets(checkpoint: &[u8]) -> Result<Offsets> {
    let rows = parse_checkpoint(checkpoint, |[name, number, offset]: [&str; 3]| {
        let offset = offset.parse::<i64>().ok().filter(|offset| *offset >= 0)?;
        Some(((name.to_owned(), number.parse::<i32>().ok()?), offset))
    })?;
    Ok(rows.into_iter().collect())
}

pub(crate) fn encode_offsets(offsets: &Offsets) -> Bytes {
    let rows = offsets.iter();
    encode_checkpoint(
        rows.map(|((topic, partition), offset)| format!("{topic} {partition} {offset}")),
    )
}

/// Reads the topic id from a `partition.metadata`.
pub(crate) fn parse_partition_metadata(bytes: &[u8]) -> Result<Uuid> {
    let mut lines = lines(bytes)?;
    let version = lines.next();
    let id = lines.next();
    value_of("topic_id", id)
        .filter(|_| value_of("version", version) == Some(VERSION))
        .and_then(|id| id.parse::<Uuid>().ok())
        .ok_or_else(|| {
            Error::corrupt(format!(
                "partition metadata is not a line `version: {VERSION}` and a line `topic_id: <id>`"
            ))
        })
}

/// Writes a `partition.metadata`. Like Kafka's, it does not end in a newline.
pub(crate) fn encode_partition_metadata(topic_id: Uuid) -> Bytes {
    format!("version: {VERSION}\ntopic_id: {topic_id}").into()
}

fn value_of<'a>(key: &str, line: Option<&'a str>) -> Option<&'a str> {
    let (found, value) = line?.split_once(':')?;
    (found.trim() == key).then_some(value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    /// The text as a careless editor on another system might leave it.
    fn untidy(text: &str) -> Vec<u8> {
        let text = text.replace(' ', " \t ").replace('\n', " \r\n\r\n ");
        format!("\u{feff}{text}\r\n").into_bytes()
    }

    #[test]
    fn a_high_watermark_is_found_by_topic_and_partition() {
        let text = "0\n3\norders 0 5\norders 1 7\norders-1 1 9\n";
        for checkpoint in [text.as_bytes().to_vec(), untidy(text)] {
            let rows = parse_offsets(&checkpoint).unwrap();
            assert_eq!(rows[&("orders".to_owned(), 1)], 7);
            assert_eq!(encode_offsets(&rows), text);
        }
        assert!(parse_offsets(b"").unwrap().is_empty());
    }

    #[test]
    fn a_damaged_checkpoint_is_corrupt_and_not_empty() {
        for text in [
            "0\n",
            "1\n1\nt 0 5\n",
            "0\n2\nt 0 5\n",
            "0\n0\nt 0 5\n",
            "0\n18446744073709551615\n",
            "0\n1\nt 0\n",
            "0\n1\nt 0 5 6\n",
            "0\n1\nt 0 five\n",
            "0\n1\nt 0 -5\n",
            "\0\0\0\0",
        ] {
            let error = parse_offsets(text.as_bytes()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{text:?}");
        }
    }

    #[test]
    fn partition_metadata_round_trips() {
        let text = "version: 0\ntopic_id: bQyJ_ZYaSA6dEv8UbXmzWA";
        let id = parse_partition_metadata(&untidy(text)).unwrap();
        assert_eq!(encode_partition_metadata(id), text);
    }

    #[test]
    fn partition_metadata_needs_its_version_and_a_whole_id() {
        for text in [
            "",
            "version: 0\n",
            "version: 1\ntopic_id: bQyJ_ZYaSA6dEv8UbXmzWA",
            "version: 0\ntopic_id: bQyJ_ZYaSA6d",
        ] {
            let error = parse_partition_metadata(text.as_bytes()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{text:?}");
        }
    }
}
