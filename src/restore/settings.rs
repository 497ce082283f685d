//! A restored topic's settings: the old ones that every tested Kafka accepts, perhaps with retention held.
//!
//! Nothing validates what a controller is bootstrapped with, and a bad value stops the brokers that hold the
//! topic. So each is checked here.

use std::collections::{BTreeMap, BTreeSet};

use self::Values::{Choice, Integer, List, Ratio};
use super::bootstrap::{KAFKA_4_1, KAFKA_4_4};
use crate::backup::metadata::{Configs, is_on};
use crate::{Error, Result};

/// The settings to put back once the cluster has been checked. `None` is the brokers' default.
pub(super) type HeldConfigs = BTreeMap<String, Option<String>>;

enum Values {
    /// The least and the most.
    Integer(i64, i64),
    Ratio,
    Choice(&'static [&'static str]),
    /// Any of these, with commas between.
    List(&'static [&'static str]),
}

const INT: i64 = i32::MAX as i64;
const LONG: i64 = i64::MAX;
const FLAG: Values = Choice(&["true", "false"]);

/// Kafka 4.1 raised the least `segment.bytes` to this.
const SMALLEST_SEGMENT: i64 = 1 << 20;

const KNOWN: [(&str, Values); 34] = [
    ("cleanup.policy", List(&["compact", "delete"])),
    ("compression.gzip.level", Integer(-1, 9)),
    ("compression.lz4.level", Integer(1, 17)),
    (
        "compression.type",
        Choice(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
    ),
    ("compression.zstd.level", Integer(-131_072, 22)),
    ("delete.retention.ms", Integer(0, LONG)),
    ("file.delete.delay.ms", Integer(0, LONG)),
    ("flush.messages", Integer(1, LONG)),
    ("flush.ms", Integer(0, LONG)),
    ("index.interval.bytes", Integer(0, INT)),
    ("internal.segment.bytes", Integer(14, INT)),
    ("local.retention.bytes", Integer(-2, LONG)),
    ("local.retention.ms", Integer(-2, LONG)),
    ("max.compaction.lag.ms", Integer(1, LONG)),
    ("max.message.bytes", Integer(0, INT)),
    ("message.timestamp.after.max.ms", Integer(0, LONG)),
    ("message.timestamp.before.max.ms", Integer(0, LONG)),
    (
        "message.timestamp.type",
        Choice(&["CreateTime", "LogAppendTime"]),
    ),
    ("min.cleanable.dirty.ratio", Ratio),
    ("min.compaction.lag.ms", Integer(0, LONG)),
    ("min.insync.replicas", Integer(1, INT)),
    ("preallocate", FLAG),
    ("remote.copy.lag.bytes", Integer(-1, LONG)),
    ("remote.copy.lag.ms", Integer(-1, LONG)),
    ("remote.log.copy.disable", FLAG),
    ("remote.log.delete.on.disable", FLAG),
    ("remote.storage.enable", FLAG),
    ("retention.bytes", Integer(i64::MIN, LONG)),
    ("retention.ms", Integer(-1, LONG)),
    ("segment.bytes", Integer(14, INT)),
    ("segment.index.bytes", Integer(4, INT)),
    ("segment.jitter.ms", Integer(0, LONG)),
    ("segment.ms", Integer(1, LONG)),
    ("unclean.leader.election.enable", FLAG),
];

/// The first `metadata.version` whose Kafka has a setting, if not all have. An earlier one refuses to alter a topic with it.
pub(super) fn known_since(name: &str) -> Option<i16> {
    match name {
        "internal.segment.bytes" => Some(KAFKA_4_1),
        "remote.copy.lag.bytes" | "remote.copy.lag.ms" => Some(KAFKA_4_4),
        _ => None,
    }
}

impl Values {
    /// The value as Kafka spells it.
    fn check(&self, text: &str) -> Option<String> {
        match self {
            Integer(least, most) => {
                let number = text.parse().ok().filter(|n| (least..=most).contains(&n));
                number.as_ref().map(i64::to_string)
            }
            Ratio => {
                let number = text.parse().ok().filter(|n| (0.0..=1.0).contains(n));
                number.as_ref().map(f64::to_string)
            }
            Choice(all) => {
                let found = all.iter().find(|choice| choice.eq_ignore_ascii_case(text));
                found.map(ToString::to_string)
            }
            List(all) => {
                let items = text.split(',').map(|item| Choice(all).check(item.trim()));
                let items = items.collect::<Option<BTreeSet<_>>>()?;
                Some(Vec::from_iter(items).join(","))
            }
        }
    }
}

/// How a topic is to be served.
pub(super) struct Needs {
    /// Whether Kafka is to read it from the bucket.
    pub(super) is_tiered: bool,
    /// Whether it did so in the old cluster, whose default `cleanup.policy` must then have suited that.
    pub(super) was_tiered: bool,
    pub(super) holds_retention: bool,
    pub(super) read_only: bool,
    pub(super) replicas: usize,
}

/// Returns the settings, those that are held back, and a line for each other way in which they differ from `old`.
pub(super) fn restored(
    old: &Configs,
    needs: &Needs,
) -> Result<(Configs, HeldConfigs, Vec<String>)> {
    let mut new = Configs::new();
    let mut dropped = Vec::new();
    let mut changes = Vec::new();
    // Only Kafka 4.2 and later allow it. Retention then applies to local files alone.
    let keeps_all = old
        .get("cleanup.policy")
        .is_some_and(|policy| policy.trim().is_empty());
    for (name, text) in old {
        match KNOWN.iter().find(|known| known.0 == name) {
            Some(_) if name == "cleanup.policy" && keeps_all => {
                new.insert(name.clone(), "delete".to_owned());
                changes.push(
                    "its empty cleanup.policy becomes delete, with unlimited retention".to_owned(),
                );
            }
            Some((_, values)) => {
                let bad = || Error::invalid(format!("{name} cannot be {text:?}"));
                new.insert(name.clone(), values.check(text.trim()).ok_or_else(bad)?);
            }
            None => dropped.push(name.as_str()),
        }
    }
    if !dropped.is_empty() {
        changes.push(format!(
            "these settings are not restored: {}",
            dropped.join(", ")
        ));
    }
    let number = |settings: &Configs, name| settings.get(name)?.parse::<i64>().ok();
    for (name, allowed, why) in [
        (
            "min.insync.replicas",
            1..=needs.replicas as i64,
            "it has no more replicas",
        ),
        (
            "segment.bytes",
            SMALLEST_SEGMENT..=INT,
            "Kafka allows no less",
        ),
    ] {
        if let Some(old) = number(&new, name).filter(|old| !allowed.contains(old)) {
            let value = old.clamp(*allowed.start(), *allowed.end());
            changes.push(format!("{name} is {value} in place of {old}, since {why}"));
            new.insert(name.to_owned(), value.to_string());
        }
    }

    let before = new.clone();
    let mut held = HeldConfigs::new();
    let expires = new
        .get("cleanup.policy")
        .is_none_or(|policy| policy != "compact");
    for unit in ["ms", "bytes"]
        .into_iter()
        .filter(|_| keeps_all || (needs.holds_retention && expires))
    {
        let total = format!("retention.{unit}");
        let local = format!("local.retention.{unit}");
        // The disk keeps what it did before. Local retention deletes only what is tiered.
        let limits = [
            new.remove(&local),
            new.insert(total.clone(), "-1".to_owned()),
        ];
        let limit = limits
            .into_iter()
            .flatten()
            .find(|limit| !limit.starts_with('-'));
        let copies = needs.is_tiered && !needs.read_only && !is_on(&new, "remote.log.copy.disable");
        new.extend(limit.filter(|_| copies).map(|limit| (local.clone(), limit)));
        let changed = [total, local]
            .into_iter()
            .filter(|name| new.get(name) != before.get(name));
        held.extend(
            changed
                .filter(|_| !needs.read_only && !keeps_all)
                .map(|name| (name.clone(), before.get(&name).cloned())),
        );
    }
    if needs.is_tiered {
        new.insert("remote.storage.enable".to_owned(), "true".to_owned());
        if !needs.was_tiered {
            new.insert("cleanup.policy".to_owned(), "delete".to_owned());
        }
        if needs.read_only {
            new.insert("remote.log.copy.disable".to_owned(), "true".to_owned());
        }
    }
    Ok((new, held, changes))
}
