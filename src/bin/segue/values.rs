//! The values that flags take: sizes, times, names, places in a log and choices.

use std::time::{SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
use chrono::{DateTime, NaiveDate, NaiveTime};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use segue::ErrorKind;
use segue::format::Position;
use segue::log::{LogView, RemoteLog};
use segue::prefetch::PrefetchMode;
use segue::replication::StartAt;
use segue::storage::TopicPartition;

use crate::failure::{Failure, Outcome};

const TIME_EXAMPLE: &str =
    "a date in UTC such as 2025-01-31, or an RFC 3339 time such as 2025-01-31T12:00:00Z";

/// A place in a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Earliest,
    Latest,
    Offset(i64),
    /// The first record at or after this time, in milliseconds since the Unix epoch.
    Time(i64),
}

impl Place {
    pub fn parse(text: &str) -> Result<Self, String> {
        match (text.parse::<StartAt>(), text.parse::<i64>()) {
            (Ok(StartAt::Earliest), _) => Ok(Self::Earliest),
            (Ok(StartAt::Latest), _) => Ok(Self::Latest),
            (_, Ok(offset @ 0..)) => Ok(Self::Offset(offset)),
            _ => time(text)
                .map(Self::Time)
                .ok_or_else(|| format!("use earliest, latest, an offset, or {TIME_EXAMPLE}")),
        }
    }

    /// Its offset in `log`. `flag` is the one that gave it, for the advice if it is out of range.
    pub async fn resolve(self, log: &RemoteLog, view: &LogView, flag: &str) -> Outcome<i64> {
        let start = view.start;
        let end = view.high_watermark;
        let offset = match self {
            Self::Earliest => start,
            Self::Latest => end,
            Self::Offset(offset) => offset,
            Self::Time(time) => match log.offset_for_timestamp(time).await? {
                Some(offset) => offset,
                // Not `end`: if `view` has a hot tier, the record may be anywhere in that.
                None => log.view().await?.high_watermark.max(start).min(end),
            },
        };
        view.check(Position::at(offset)).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::BelowStart => format!("read from {start} or {flag} earliest"),
                _ => format!("give {flag} an offset from {start} to {end}, or tier the rest first"),
            };
            Failure::from(error.context(log.partition())).advise(advice)
        })?;
        Ok(offset)
    }
}

fn time(text: &str) -> Option<i64> {
    // A year of two digits would leave the order of the parts in doubt.
    let date = NaiveDate::parse_from_str(&text.replace('/', "-"), "%F").ok();
    let date = date.filter(|_| text.bytes().take_while(u8::is_ascii_digit).count() == 4);
    let midnight = date.map(|date| date.and_time(NaiveTime::MIN).and_utc());
    let time = midnight.or_else(|| Some(DateTime::parse_from_rfc3339(text).ok()?.to_utc()));
    time.map(|time| time.timestamp_millis())
}

/// A time, as milliseconds since the Unix epoch.
pub fn moment(text: &str) -> Result<i64, String> {
    time(text).ok_or_else(|| format!("use {TIME_EXAMPLE}"))
}

/// A time, or an age that is counted back from now, as milliseconds since the Unix epoch.
pub fn time_or_age(text: &str) -> Result<i64, String> {
    let from_age = || {
        let age = humantime::parse_duration(text).ok()?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?;
        i64::try_from(now.saturating_sub(age).as_millis()).ok()
    };
    let time = time(text).or_else(from_age);
    time.ok_or_else(|| format!("use an age such as 36h or 7d, or {TIME_EXAMPLE}"))
}

pub fn size(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        Ok(size) => Ok(size.as_u64()),
        Err(_) => Err("use a size such as 512KiB, 64MiB or 1GB".to_owned()),
    }
}

/// Bytes a second, with or without `/s`.
pub fn rate(text: &str) -> Result<u64, String> {
    size(text.strip_suffix("/s").unwrap_or(text))
}

/// The name of a topic, or of a cursor or a cluster, which follow the same rule.
pub fn name(text: &str) -> Result<String, &'static str> {
    match TopicPartition::new(text, 0) {
        Ok(_) => Ok(text.to_owned()),
        Err(_) => Err("use a name that Kafka allows a topic, of letters, digits, '.', '_' and '-'"),
    }
}

pub fn offset() -> impl TypedValueParser<Value = i64> {
    clap::value_parser!(i64).range(0..)
}

pub fn prefetch_mode() -> impl TypedValueParser<Value = PrefetchMode> {
    let words = PossibleValuesParser::new(["across", "within", "off"]);
    words.try_map(|word| word.parse::<PrefetchMode>())
}

pub fn start_at() -> impl TypedValueParser<Value = StartAt> {
    let words = PossibleValuesParser::new(["earliest", "latest"]);
    words.try_map(|word| word.parse::<StartAt>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_a_word_an_offset_or_a_time_in_any_zone() {
        assert_eq!(Place::parse("EARLIEST"), Ok(Place::Earliest));
        assert_eq!(Place::parse("500"), Ok(Place::Offset(500)));
        let time = Place::parse("1970-01-01T02:00:01.5+02:00");
        assert_eq!(time, Ok(Place::Time(1500)));
        for date in ["1970-01-02", "1970/1/2"] {
            assert_eq!(Place::parse(date), Ok(Place::Time(86_400_000)));
        }
        for wrong in [
            "-1",
            "yesterday",
            "25-01-31",
            "01/02/2025",
            "2025-01-31T12:00:00",
            "",
        ] {
            assert!(Place::parse(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_age_needs_a_unit_and_stops_at_the_unix_epoch() {
        assert!(time_or_age("7").is_err());
        assert_eq!(time_or_age("9000years"), Ok(0));
    }
}
