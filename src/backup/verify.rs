//! Reads all of a backup that is not a segment, and checks that its cuts name only what is stored.

use futures::{StreamExt, TryStreamExt, stream};

use super::Backup;
use super::journal::{Journal, Kind};
use super::metadata::Metadata;
use super::pack::Pack;
use super::source::RecordSources;
use super::spool::Packs;
use crate::format::Batch;
use crate::log::{Depth, Snapshot};
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result, Segue};

/// Packs or partitions that are read at once.
const AT_ONCE: usize = 8;

/// What [`Backup::verify`] found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BackupCheck {
    /// The packs that were read.
    pub packs: usize,
    /// The bytes of their batches.
    pub bytes: u64,
    /// An error for each damaged object, and for each stretch of offsets that a cut names and nothing has.
    pub problems: Vec<Error>,
}

impl BackupCheck {
    /// A running cluster deletes objects all the time, so one that has gone is no problem.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.is_damage() => {
                let is_new = self
                    .problems
                    .iter()
                    .all(|known| known.to_string() != error.to_string());
                self.problems.extend(is_new.then_some(error));
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

impl Backup {
    /// Reads its packs, cuts and metadata, and looks for the records of its newest time and its oldest. Segments are
    /// [verified](Segue::verify) by themselves.
    pub async fn verify(&self, segue: &Segue) -> Result<BackupCheck> {
        let mut check = BackupCheck::default();
        let packs = Packs::list(self).await?;
        let reads = Vec::from_iter(packs.all.values().map(|pack| read_pack(pack)));
        let mut reads = stream::iter(reads).buffered(AT_ONCE);
        while let Some(read) = reads.next().await {
            if let Some(bytes) = check.note(read)? {
                check.packs += 1;
                check.bytes += bytes;
            }
        }
        check.problems.extend(packs.problems.clone());
        let journals = self.journals().await?;
        let newest = check.note(self.newest().await)?.flatten();
        let earliest = newest.as_ref().map_or(0, |point| point.earliest);
        for journal in &journals {
            read_journal(journal, earliest, &mut check).await?;
        }
        // A running cluster's oldest time is about to go, but brokers keep a little more than their window.
        for time in newest.iter().flat_map(|point| [point.earliest, point.time]) {
            let found = self.holes(segue, &packs, time).await;
            for hole in check.note(found)?.unwrap_or_default() {
                check.note::<()>(Err(hole))?;
            }
        }
        Ok(check)
    }

    async fn holes(&self, segue: &Segue, known: &Packs, time: i64) -> Result<Vec<Error>> {
        let Some(point) = self.point(time).await? else {
            return Ok(Vec::new());
        };
        let topics = point.metadata().await?.topics;
        let mut logs = Vec::from_iter(point.logs);
        logs.retain(|(partition, _)| topics.contains_key(&partition.topic_id()));
        let mut holes = Vec::new();
        // A listing that a merge overtakes can miss both its input and its result.
        for _ in 0..2 {
            let packs = known.relisted(self).await?;
            let list = |partition: TopicIdPartition| async move {
                segue
                    .unloaded_log(partition)
                    .fresh_snapshot(Depth::WHOLE)
                    .await
            };
            let lists = Vec::from_iter(logs.iter().map(|(partition, _)| list(partition.clone())));
            let stored: Vec<Snapshot> = stream::iter(lists).buffered(AT_ONCE).try_collect().await?;
            let mut stored = stored.iter();
            holes.clear();
            logs.retain(|(partition, log)| {
                let own = stored
                    .next()
                    .map(|stored| RecordSources::new(stored, log, &packs, time).holes(0));
                let own = own.unwrap_or_default();
                holes.extend(own.iter().map(|hole| hole.clone().context(partition)));
                !own.is_empty()
            });
        }
        Ok(holes)
    }
}

/// Returns the bytes of its batches.
async fn read_pack(pack: &Pack) -> Result<u64> {
    for bytes in pack.read(&pack.head.extents).await? {
        Batch::parse_all(bytes).map_err(|error| error.context(pack.bundle.key()))?;
    }
    Ok(pack.bundle.size)
}

async fn read_journal(journal: &Journal, earliest: i64, check: &mut BackupCheck) -> Result<()> {
    let bases = journal.bases();
    // Large packs outlive their cuts.
    let first = bases
        .partition_point(|base| *base <= earliest)
        .saturating_sub(1);
    let chains = Vec::from_iter(
        bases[first..]
            .iter()
            .map(|base| journal.chain(*base, i64::MAX)),
    );
    let mut chains = stream::iter(chains).buffered(AT_ONCE);
    while let Some(chain) = chains.next().await {
        check.note(chain.and_then(|chain| chain.problem.map_or(Ok(()), Err)))?;
    }
    for object in journal.of(Kind::Metadata) {
        check.note(Metadata::read(&journal.bucket, object).await)?;
    }
    Ok(())
}
