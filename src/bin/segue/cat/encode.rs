//! A record as a line. Its contents stay data: JSON is valid and lossless for any bytes, and
//! nothing in a record can control a terminal.

use std::io::{self, Write};

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use segue::format::Record;
use serde::{Serialize, Serializer};
use serde_json::ser::Formatter;

use crate::text::{controls_terminal, escaped};

#[derive(Clone, Copy)]
pub struct Encoder {
    json: bool,
    terminal: bool,
}

impl Encoder {
    pub fn values(terminal: bool) -> Self {
        Self {
            json: false,
            terminal,
        }
    }

    pub fn json(terminal: bool) -> Self {
        Self {
            json: true,
            terminal,
        }
    }

    /// Writes the record's line, of which it holds no copy.
    pub fn encode(self, record: &Record, out: &mut impl Write) -> io::Result<()> {
        let value = record.value.as_deref().unwrap_or_default();
        match (self.json, self.terminal) {
            (false, false) => out.write_all(value)?,
            (false, true) => write!(out, "{}", escaped(value))?,
            (true, false) => serde_json::to_writer(&mut *out, &Line::of(record))?,
            (true, true) => {
                let mut json = serde_json::Serializer::with_formatter(&mut *out, ForTerminal);
                Line::of(record).serialize(&mut json)?;
            }
        }
        out.write_all(b"\n")
    }
}

/// Escapes the characters that control a terminal, most of which JSON would allow unescaped.
struct ForTerminal;

impl Formatter for ForTerminal {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.chars().try_for_each(|character| {
            if controls_terminal(character) {
                write!(out, "\\u{:04x}", u32::from(character))
            } else {
                write!(out, "{character}")
            }
        })
    }
}

#[derive(Serialize)]
struct Line<'a> {
    offset: i64,
    timestamp: i64,
    key: Option<Data<'a>>,
    value: Option<Data<'a>>,
    headers: Vec<Header<'a>>,
}

#[derive(Serialize)]
struct Header<'a> {
    key: &'a str,
    value: Option<Data<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Data<'a> {
    Text(&'a str),
    Binary {
        #[serde(serialize_with = "in_base64")]
        base64: &'a [u8],
    },
}

fn in_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD))
}

impl<'a> Line<'a> {
    fn of(record: &'a Record) -> Self {
        let headers = record.headers.iter().map(|header| Header {
            key: &header.key,
            value: header.value.as_deref().map(Data::of),
        });
        Self {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.as_deref().map(Data::of),
            value: record.value.as_deref().map(Data::of),
            headers: headers.collect(),
        }
    }
}

impl<'a> Data<'a> {
    fn of(bytes: &'a [u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text),
            Err(_) => Self::Binary { base64: bytes },
        }
    }
}

#[cfg(test)]
mod tests {
    use segue::format::BatchBuilder;

    use super::*;

    fn line(encoder: Encoder, key: Option<&[u8]>, value: Option<&[u8]>) -> String {
        let batch = BatchBuilder::new(7, 0).record(9, key, value).build();
        let records = batch.unwrap().records().unwrap();
        let mut out = Vec::new();
        encoder.encode(&records[0], &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn json_tells_null_from_binary() {
        let expected =
            r#"{"offset":7,"timestamp":9,"key":null,"value":{"base64":"/wA="},"headers":[]}"#;
        let line = line(Encoder::json(false), None, Some(b"\xff\0"));
        assert_eq!(line, format!("{expected}\n"));
    }

    #[test]
    fn json_for_a_terminal_has_no_control_character_and_means_the_same() {
        let value = Some("é\u{1b}\u{7f}\u{9b}\u{202e}".as_bytes());
        let [plain, escaped] = [false, true].map(|tty| line(Encoder::json(tty), None, value));
        assert!(!escaped.trim_end().contains(controls_terminal));
        let parse = |line: &str| serde_json::from_str::<serde_json::Value>(line).unwrap();
        assert_eq!(parse(&escaped), parse(&plain));
    }

    #[test]
    fn a_value_is_escaped_only_for_a_terminal() {
        let value = Some(&b"a\x07"[..]);
        assert_eq!(line(Encoder::values(false), None, value), "a\x07\n");
        assert_eq!(line(Encoder::values(true), None, value), "a\\u{7}\n");
    }
}
