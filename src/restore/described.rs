//! Reads the output of `kafka-topics.sh --describe`, as it was saved or pasted.
//!
//! A topic's line is known by its labels, so tabs may have become spaces, and prompts, titles and log lines
//! may stand between. A line that was cut or wrapped is an error: it could halve a number.

use std::collections::BTreeMap;

use crate::format::Uuid;
use crate::storage::partition::check_name;
use crate::{Error, Result};

const LABELS: [&str; 7] = [
    "topic:",
    "topicid:",
    "partitioncount:",
    "replicationfactor:",
    "configs:",
    "markedfordeletion:",
    "partition:",
];

/// In one restore, whose plan takes a few KiB of memory for each.
pub(super) const MOST_PARTITIONS: i32 = 200_000;

/// What the lost cluster said of a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct DescribedTopic {
    pub(super) id: Option<Uuid>,
    pub(super) partitions: i32,
    pub(super) replicas: usize,
    pub(super) settings: BTreeMap<String, String>,
}

/// The topics by name.
pub(super) fn parse(text: &str) -> Result<BTreeMap<String, DescribedTopic>> {
    let mut topics = BTreeMap::new();
    let mut after_topic = false;
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).zip(1_usize..);
    let mut last = 0;
    while let Some((line, number)) = lines.next() {
        let mut line = line.to_owned();
        // A setting's value can be JSON, with line breaks of its own.
        while fields(&line)
            .get("configs:")
            .is_some_and(|text| depth(text) > 0)
        {
            let more = lines
                .next()
                .filter(|(more, _)| !fields(more).contains_key("topic:"));
            line += more
                .ok_or_else(|| cut().context(format_args!("line {number}")))?
                .0;
        }
        let read = read_line(&line, after_topic, &mut topics);
        after_topic = read.map_err(|error| error.context(format_args!("line {number}")))?;
        last = number;
    }
    if after_topic {
        let message = "the file ends inside it, so its last value may be cut; if it is whole, end it with a line break";
        return Err(Error::invalid(message).context(format_args!("line {last}")));
    }
    if topics.is_empty() {
        return Err(Error::invalid(
            "it describes no topic; save the output of `kafka-topics.sh --describe`",
        ));
    }
    Ok(topics)
}

fn cut() -> Error {
    Error::invalid("it is cut short or wrapped; each topic needs its whole line")
}

/// The braces that are open at the end of `text`.
fn depth(text: &str) -> isize {
    text.matches('{').count() as isize - text.matches('}').count() as isize
}

/// Returns whether it is a topic's line.
fn read_line(
    line: &str,
    after_topic: bool,
    topics: &mut BTreeMap<String, DescribedTopic>,
) -> Result<bool> {
    let fields = fields(line);
    let first_word = |label| {
        fields
            .get(label)
            .and_then(|text: &&str| text.split_whitespace().next())
    };
    let Some(name) = first_word("topic:") else {
        let is_settings = |c: char| c.is_ascii_alphanumeric() || "._=,:-*".contains(c);
        let rest = line.trim();
        let continues = rest.chars().all(is_settings) && rest.contains(char::is_alphanumeric);
        return if (after_topic && continues) || fields.contains_key("configs:") {
            Err(cut())
        } else {
            Ok(false)
        };
    };
    if let Some(number) = first_word("partition:") {
        let count = topics.get(name).map_or(0, |topic| topic.partitions);
        return match number.parse() {
            Ok(number) if (0..count).contains(&number) => Ok(false),
            _ => Err(Error::invalid(format!(
                "no line above it gives {name} a PartitionCount that includes partition {number}"
            ))),
        };
    }
    if fields.len() == 1 {
        return Ok(false);
    }

    check_name("topic", name)?;
    let count = |label| {
        let text = first_word(label).ok_or_else(cut)?;
        let count = text
            .parse()
            .ok()
            .filter(|n| (1..=MOST_PARTITIONS).contains(n));
        count.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a number of partitions or replicas, from 1 to {MOST_PARTITIONS}"
            ))
        })
    };
    let topic = DescribedTopic {
        settings: settings(fields.get("configs:").ok_or_else(cut)?)?,
        id: first_word("topicid:").map(str::parse).transpose()?,
        partitions: count("partitioncount:")?,
        replicas: count("replicationfactor:")? as usize,
    };
    match topics.insert(name.to_owned(), topic.clone()) {
        Some(earlier) if earlier != topic => Err(Error::invalid(format!(
            "{name} is described a second time, and differently; keep the newer"
        ))),
        _ => Ok(true),
    }
}

/// The text after each label that starts a word, up to the next.
fn fields(line: &str) -> BTreeMap<&'static str, &str> {
    let lower = line.to_ascii_lowercase();
    let starts_word = |at: &usize| !line[..*at].ends_with(|c: char| c.is_alphanumeric());
    let find = |label: &'static str| {
        let at = lower
            .match_indices(label)
            .map(|(at, _)| at)
            .find(starts_word);
        Some((at?, label))
    };
    let mut found = Vec::from_iter(LABELS.into_iter().filter_map(find));
    found.sort_unstable();
    let ends = found.iter().skip(1).map(|next| next.0).chain([line.len()]);
    let field = |(&(at, label), end): (&(usize, &'static str), usize)| {
        (label, line[at + label.len()..end].trim())
    };
    found.iter().zip(ends).map(field).collect()
}

/// Commas part the settings, and also the items of a value that is a list.
fn settings(text: &str) -> Result<BTreeMap<String, String>> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for piece in text
        .split(',')
        .map(str::trim)
        .filter(|piece| !piece.is_empty())
    {
        let is_inside = pairs.last().is_some_and(|(_, value)| depth(value) > 0);
        match (
            piece.split_once('=').filter(|_| !is_inside),
            pairs.last_mut(),
        ) {
            (Some((name, value)), _) => {
                pairs.push((name.trim().to_ascii_lowercase(), value.trim().to_owned()));
            }
            (None, Some((_, list))) => *list = format!("{list},{piece}"),
            (None, None) => {
                return Err(Error::invalid(format!(
                    "the setting {piece:?} has no value"
                )));
            }
        }
    }
    Ok(pairs.into_iter().collect())
}
