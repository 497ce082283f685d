//! The logs of the group and transaction coordinators, which a restore writes afresh.

use std::collections::HashMap;
use std::path::Path;

use super::folder::RestoredFolder;
use super::groups::Commits;
use super::origin::Origin;
use super::partition::Adopted;
use super::topics::{CONSUMER_OFFSETS, TRANSACTION_STATE};
use crate::{Result, Segue, time};

/// Replaces those among `adopted`: the groups' with their committed offsets alone, and the transactions' with nothing.
/// Returns the number of groups.
pub(super) async fn rewrite(
    origin: &mut Origin,
    segue: &Segue,
    adopted: &mut [Adopted],
    scratch: &Path,
) -> Result<usize> {
    let ends = HashMap::from_iter(adopted.iter().map(|adopted| {
        let partition = &adopted.folder.partition;
        (
            partition.name().clone(),
            (partition.topic_id(), adopted.report.offsets.end),
        )
    }));
    let folders = adopted.iter().map(|adopted| &adopted.folder);
    let logs = folders.filter(|folder| folder.partition.topic() == CONSUMER_OFFSETS);
    let logs = Vec::from_iter(logs.filter_map(RestoredFolder::download));
    let spool = origin.spool(logs, scratch, &|_| {}).await?;
    let committed_at = commit_time(origin.point.time, time::now());
    let mut groups = 0;
    for adopted in adopted {
        let partition = adopted.folder.partition.clone();
        let mut commits = Commits::default();
        match (partition.topic(), adopted.folder.download()) {
            (CONSUMER_OFFSETS, Some(log)) => {
                let mut pages = log.pages(segue, &spool).await?;
                while let Some(page) = pages.next().await? {
                    let applied = page.iter().try_for_each(|batch| commits.apply(batch));
                    applied.map_err(|error| error.context(&partition))?;
                }
                origin.problems.extend(pages.losses);
            }
            (TRANSACTION_STATE, _) => {}
            _ => continue,
        }
        commits.clamp(&ends);
        groups += commits.groups();
        let start = adopted.report.offsets.end;
        let batches = commits.encode(start, adopted.epoch, committed_at)?;
        adopted.folder = RestoredFolder::made_up(partition, adopted.epoch, start, batches)?;
    }
    origin.problems.extend(spool.problems);
    Ok(groups)
}

/// A commit expires a week after its time, so this is within the last day. Every node's run must choose the same, so it
/// changes only as the cut becomes a whole day older.
fn commit_time(cut: i64, now: i64) -> i64 {
    cut + (now - cut).max(0) / time::DAY * time::DAY
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::DAY;

    #[test]
    fn commits_are_recent_and_have_one_time_on_both_sides_of_midnight() {
        let cut = 100 * DAY - 600_000;
        assert_eq!(commit_time(cut, 100 * DAY - 1), cut);
        assert_eq!(commit_time(cut, 100 * DAY + 1), cut);
        assert_eq!(commit_time(cut, 110 * DAY), cut + 10 * DAY);
    }
}
