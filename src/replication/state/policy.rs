//! Start policies: where a cursor that does not exist yet begins.
//!
//! Each scope has a record of its own, so setting one never races with setting another.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::record::{Value, Written};
use crate::{Error, Result};

/// Where a new cursor starts. It is parsed from `earliest` or `latest`, in any letter case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StartAt {
    /// At the oldest retained record, in whichever tier it is.
    Earliest,
    /// At the high watermark: only what is written from then on is read.
    #[default]
    Latest,
}

impl StartAt {
    fn word(self) -> &'static str {
        match self {
            Self::Earliest => "earliest",
            Self::Latest => "latest",
        }
    }
}

impl fmt::Display for StartAt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.word())
    }
}

impl FromStr for StartAt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut choices = [Self::Earliest, Self::Latest].into_iter();
        let choice = choices.find(|choice| text.eq_ignore_ascii_case(choice.word()));
        choice.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a start position: use earliest or latest"
            ))
        })
    }
}

/// What a start policy applies to. [`State::resolve_start`](super::State::resolve_start) says which one wins.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PolicyScope {
    /// Every topic in this cluster.
    Broker,
    /// A group of topics in this cluster, under any label of 1 to 1,024 bytes, such as `tenant/ns`.
    Namespace(String),
    /// One topic in this cluster.
    Topic(String),
    /// One topic in every cluster that shares the store.
    GlobalTopic(String),
}

impl fmt::Display for PolicyScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broker => f.write_str("broker"),
            Self::Namespace(label) => write!(f, "namespace {label}"),
            Self::Topic(topic) => write!(f, "topic {topic}"),
            Self::GlobalTopic(topic) => write!(f, "global topic {topic}"),
        }
    }
}

/// A policy's record. Its key names the scope.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredPolicy {
    pub(super) start_at: StartAt,
}

impl Written for StoredPolicy {}

impl Value for StoredPolicy {
    const REMEDY: &'static str =
        "set the policy again, or remove it (`segue start-at set`, `segue start-at remove`)";
}
