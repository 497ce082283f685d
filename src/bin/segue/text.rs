//! Text for people: tables, counts, sizes, times, and bytes made safe for a terminal.

use std::fmt::{self, Display, Write};

use bytesize::ByteSize;
use chrono::{DateTime, SecondsFormat};

/// What a table shows for a value that is not known.
const UNKNOWN: &str = "-";

/// Lines up `rows` under `headings`. A column of figures is aligned to the right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![headings.map(str::to_owned)];
    lines.extend(rows);
    let is_figure = |cell: &str| cell == UNKNOWN || cell.starts_with(|c: char| c.is_ascii_digit());
    let columns: [(usize, bool); N] = std::array::from_fn(|column| {
        let cells = || lines.iter().map(move |line| line[column].as_str());
        let width = cells().map(str::len).max().unwrap_or(0);
        (width, cells().skip(1).all(is_figure))
    });
    let mut text = String::new();
    for line in &lines {
        let cells = line.iter().zip(columns).map(|(cell, (width, right))| {
            if right {
                format!("{cell:>width$}")
            } else {
                format!("{cell:<width$}")
            }
        });
        text.push_str(cells.collect::<Vec<_>>().join("  ").trim_end());
        text.push('\n');
    }
    text
}

pub fn or_unknown(value: Option<impl Display>) -> String {
    value.map_or_else(|| UNKNOWN.to_owned(), |value| value.to_string())
}

/// Such as "1 segment" and "2 segments".
pub fn count(number: impl Display, noun: &str) -> String {
    match number.to_string().as_str() {
        "1" => format!("1 {noun}"),
        number if noun.ends_with("ch") => format!("{number} {noun}es"),
        number => format!("{number} {noun}s"),
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize::b(bytes).display().iec().to_string()
}

/// A Kafka timestamp, which is negative if there is none, in RFC 3339.
pub fn time(milliseconds: i64) -> String {
    let time = DateTime::from_timestamp_millis(milliseconds).filter(|_| milliseconds >= 0);
    or_unknown(time.map(|time| time.to_rfc3339_opts(SecondsFormat::Secs, true)))
}

/// Whether a terminal may act on it: a control character, or a bidirectional embedding, override or
/// isolate, which reorders the text after it.
pub fn controls_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `bytes` with an escape for each [control character](controls_terminal), and for each byte that is not UTF-8.
pub fn printable(bytes: &[u8]) -> String {
    escaped(bytes).to_string()
}

/// As [`printable`], without making a copy.
pub fn escaped(bytes: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        for chunk in bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                if controls_terminal(character) {
                    character.escape_default().fmt(f)?
                } else {
                    f.write_char(character)?
                }
            }
            chunk.invalid().escape_ascii().fmt(f)?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_invalid_bytes_are_escaped_and_other_text_is_not() {
        let bytes = b"caf\xc3\xa9\n\x1b[2J\x7f\xc2\x9b\xff";
        assert_eq!(printable(bytes), r"café\n\u{1b}[2J\u{7f}\u{9b}\xff");
    }

    #[test]
    fn bidirectional_overrides_are_escaped_and_right_to_left_letters_are_not() {
        let text = "\u{202e}a\u{2066}\u{5d0}";
        assert_eq!(printable(text.as_bytes()), "\\u{202e}a\\u{2066}\u{5d0}");
    }

    #[test]
    fn figures_are_aligned_to_the_right_and_words_to_the_left() {
        let rows = [["orders-0", "7"], ["a-1", "1200"]].map(|row| row.map(str::to_owned));
        let expected = "NAME       LAG\norders-0     7\na-1       1200\n";
        assert_eq!(table(["NAME", "LAG"], rows), expected);
    }
}
