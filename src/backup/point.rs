//! A cluster at a point in time, from the journals of its brokers.

use std::cmp::Reverse;
use std::collections::{HashMap, hash_map};
use std::ops::RangeInclusive;

use futures::future::{BoxFuture, try_join_all};

use super::cut::{self, Cut, LogState, LogStates};
use super::journal::{Journal, Kind, RESTORE};
use super::metadata::Metadata;
use crate::storage::TopicIdPartition;
use crate::{Error, Result};

#[derive(Debug, Clone)]
pub(crate) struct Point {
    /// That of its newest cut.
    pub(crate) time: i64,
    /// That of the cluster's oldest cut.
    pub(crate) first: i64,
    /// The oldest time of which no broker had deleted anything by then.
    pub(crate) earliest: i64,
    pub(crate) logs: LogStates,
    /// For each partition, the place among `journals` of the one whose state holds.
    pub(crate) sources: HashMap<TopicIdPartition, usize>,
    /// The last cut of each broker's journal and its node, oldest journal first.
    pub(crate) cuts: Vec<(i32, Cut)>,
    /// The cuts that cannot be read. Their brokers count with an earlier one.
    pub(crate) problems: Vec<Error>,
    pub(crate) journals: Vec<Journal>,
    /// The places of the brokers' journals, each with its cut. The first knows most of the cluster's metadata.
    metadata_sources: Vec<(usize, Cut)>,
}

impl Point {
    /// `journals` are those of one cluster. `None` if no broker had written a cut by `until`.
    pub(crate) fn load(
        journals: Vec<Journal>,
        until: i64,
    ) -> BoxFuture<'static, Result<Option<Self>>> {
        Box::pin(async move {
            let states =
                try_join_all(journals.iter().map(|journal| last_state(journal, until))).await?;
            let mut best = HashMap::<TopicIdPartition, (LogState, usize)>::new();
            let mut cuts = Vec::new();
            let mut problems = Vec::new();
            let mut informed = Vec::new();
            for (place, (mut chain, unread)) in states.into_iter().enumerate() {
                problems.extend(unread);
                for (partition, log) in cut::replay(&chain) {
                    match best.entry(partition) {
                        hash_map::Entry::Occupied(known) if known.get().0.rank() > log.rank() => {}
                        entry => _ = entry.insert_entry((log, place)),
                    }
                }
                if let Some(cut) = chain.pop().filter(|_| journals[place].node != RESTORE) {
                    informed.push((place, cut.clone()));
                    cuts.push((journals[place].node, cut));
                }
            }
            if informed.is_empty() {
                return problems.into_iter().next().map_or(Ok(None), Err);
            }
            informed.sort_unstable_by_key(|(place, cut)| {
                Reverse((cut.metadata_offset, cut.time, *place))
            });
            let brokers = journals.iter().filter(|journal| journal.node != RESTORE);
            let first = brokers
                .filter_map(|journal| journal.bases().first().copied())
                .min();
            let latest =
                |time: fn(&Cut) -> i64| cuts.iter().map(|(_, cut)| time(cut)).fold(0, i64::max);
            Ok(Some(Self {
                time: latest(|cut| cut.time),
                first: first.unwrap_or(0),
                earliest: latest(|cut| cut.time.saturating_sub(cut.window)),
                sources: best
                    .iter()
                    .map(|(p, (_, place))| (p.clone(), *place))
                    .collect(),
                logs: best.into_iter().map(|(p, (log, _))| (p, log)).collect(),
                cuts,
                problems,
                journals,
                metadata_sources: informed,
            }))
        })
    }

    /// The times to offer. They are shown in whole seconds, so it starts at one if it can.
    pub(crate) fn window(&self) -> RangeInclusive<i64> {
        ((self.earliest + 999) / 1000 * 1000).min(self.time)..=self.time
    }

    /// The place of the journal that knows most of the cluster's metadata.
    pub(crate) fn metadata_source(&self) -> usize {
        self.metadata_sources[0].0
    }

    pub(crate) async fn metadata(&self) -> Result<Metadata> {
        let (place, cut) = &self.metadata_sources[0];
        let journal = &self.journals[*place];
        let newest = journal
            .of(Kind::Metadata)
            .rfind(|object| object.time <= cut.time);
        let object = newest.filter(|object| Some(object.time) >= cut.metadata_time);
        let absent = || Error::corrupt("the metadata of its cut is gone").context(journal.folder());
        Metadata::read(&journal.bucket, object.ok_or_else(absent)?).await
    }

    /// If the metadata is lost, it is the newest that any broker has, which may be older. The loss is then returned too.
    pub(crate) async fn best_metadata(&self) -> Result<(Metadata, Option<Error>)> {
        let loss = match self.metadata().await {
            Err(error) if error.is_loss() => error,
            newest => return Ok((newest?, None)),
        };
        let mut objects = Vec::new();
        for (place, cut) in &self.metadata_sources {
            let journal = &self.journals[*place];
            let own = journal
                .of(Kind::Metadata)
                .filter(|object| object.time <= cut.time);
            objects.extend(own.map(|object| (journal, object)));
        }
        objects.sort_by_key(|(_, object)| Reverse(object.time));
        for (journal, object) in objects {
            match Metadata::read(&journal.bucket, object).await {
                Err(error) if error.is_loss() => {}
                older => return Ok((older?, Some(loss))),
            }
        }
        Err(loss)
    }
}

/// The last chain of cuts by `until` that can be read, and why any later ones cannot.
async fn last_state(journal: &Journal, until: i64) -> Result<(Vec<Cut>, Vec<Error>)> {
    let mut problems = Vec::new();
    for base in journal
        .bases()
        .into_iter()
        .rev()
        .filter(|base| *base <= until)
    {
        let chain = journal.chain(base, until).await?;
        problems.extend(chain.problem);
        if !chain.cuts.is_empty() {
            return Ok((chain.cuts, problems));
        }
    }
    Ok((Vec::new(), problems))
}
