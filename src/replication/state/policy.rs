//! Start policies: where a cursor that does not exist yet begins.
//!
//! Each scope has a record of its own, so setting one never races with setting another.

use std::fmt;
use std::str::FromStr;

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::State;
use super::record::{Value, Written, is_present};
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

/// What a start policy applies to. [`State::resolve_start`] says which one wins.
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
pub(super) struct Stored {
    start_at: StartAt,
}

impl Written for Stored {}

impl Value for Stored {
    const REMEDY: &'static str =
        "set the policy again, or remove it (`segue start-at set`, `segue start-at remove`)";
}

impl State {
    /// Sets the policy of `scope`, even over a damaged one. Cursors that exist do not move.
    pub async fn set_start_policy(&self, scope: &PolicyScope, start_at: StartAt) -> Result<()> {
        let key = self.scope.policy(scope)?;
        let set = self.records.update::<Stored, _>(&key, |found| {
            is_present(found)?;
            Ok(Some(Stored { start_at }))
        });
        set.await.map(drop)
    }

    /// The policy that is set on `scope` itself.
    pub async fn start_policy(&self, scope: &PolicyScope) -> Result<Option<StartAt>> {
        let key = self.scope.policy(scope)?;
        let stored = self.records.read::<Stored>(&key).await?;
        Ok(stored.map(|stored| stored.start_at))
    }

    /// Removes the policy of `scope`, even a damaged one, and says whether there was one.
    pub async fn remove_start_policy(&self, scope: &PolicyScope) -> Result<bool> {
        let key = self.scope.policy(scope)?;
        let present = is_present(self.records.read::<Stored>(&key).await)?;
        if present {
            self.records.store.delete(&key).await?;
        }
        Ok(present)
    }

    /// Where a new cursor on `topic` in `namespace` starts, and the scope that decided it.
    ///
    /// The first that is set wins: the topic's policy in this cluster, its global one, the
    /// namespace's, the broker's. With none, it is [`StartAt::Latest`] and no scope. In a
    /// [namespace](Self::with_namespace), the topic's policies there come before those outside it.
    ///
    /// # Errors
    ///
    /// A policy that could have decided and cannot be read is an error; it is never passed over.
    pub async fn resolve_start(
        &self,
        namespace: Option<&str>,
        topic: Option<&str>,
    ) -> Result<(StartAt, Option<PolicyScope>)> {
        let outer = self.scope.outer().map(|scope| self.within(scope));
        let mut levels = Vec::new();
        for (state, topic) in [self]
            .into_iter()
            .chain(&outer)
            .filter_map(|state| Some((state, topic?)))
        {
            let scopes = [PolicyScope::Topic, PolicyScope::GlobalTopic];
            levels.extend(scopes.map(|scope| (state, scope(topic.to_owned()))));
        }
        let namespace = namespace.or(self.scope.namespace());
        levels.extend(namespace.map(|label| (self, PolicyScope::Namespace(label.to_owned()))));
        levels.push((self, PolicyScope::Broker));
        let reads = Vec::from_iter(
            levels
                .iter()
                .map(|(state, scope)| state.start_policy(scope)),
        );
        let policies = join_all(reads).await;
        for ((_, scope), policy) in levels.into_iter().zip(policies) {
            if let Some(start_at) = policy? {
                return Ok((start_at, Some(scope)));
            }
        }
        Ok((StartAt::default(), None))
    }
}
