//! What comes back, and what does not.

use segue::restore::{Plan, RestoredBackup, RestoredPartition, SCRIPT};

use crate::text::{count, or_unknown, printable, table, time};

const WITHOUT_BACKUP: &str = "\
Not restored: records that were not tiered yet, consumer groups' offsets, transactional ids, ACLs, \
users and quotas.
Each partition ends where its tiering did, so a transaction may be back in only some of its partitions.
";

/// A table, and under it a line for each hole, dead branch and aborted transaction.
pub fn partitions(plan: &Plan) -> String {
    let partitions = &plan.partitions;
    let row = |restored: &RestoredPartition| {
        let offsets = Some(&restored.offsets).filter(|offsets| !offsets.is_empty());
        [
            restored.partition.to_string(),
            or_unknown(offsets.map(|offsets| offsets.start)),
            or_unknown(offsets.map(|offsets| offsets.end - 1)),
            restored.segments.to_string(),
            time(
                plan.backup
                    .as_ref()
                    .map_or(restored.max_timestamp, |_| restored.as_of)
                    .unwrap_or(-1),
            ),
        ]
    };
    let newest = if plan.backup.is_some() {
        "AS OF"
    } else {
        "NEWEST RECORD"
    };
    let headings = ["PARTITION", "FIRST", "LAST", "SEGMENTS", newest];
    let mut text = table(headings, partitions.iter().map(row));
    for restored in partitions {
        let holes = restored.holes.iter().map(|hole| format!("hole: {hole}"));
        let dead = restored.dead_branches.iter().map(|dead| {
            format!(
                "dead branch: a deposed leader's offsets {} to {} are not served",
                dead.start,
                dead.end - 1
            )
        });
        let aborted = restored.aborted.iter().map(|open| {
            format!(
                "aborted: the transaction of producer {} that was open from offset {}",
                open.producer_id, open.first_offset
            )
        });
        for line in holes.chain(dead).chain(aborted) {
            text += &format!("{}: {}\n", restored.partition, printable(line.as_bytes()));
        }
    }
    text
}

/// All that is not a partition.
pub fn rest(plan: &Plan) -> String {
    let mut text = "\n".to_owned()
        + &plan
            .backup
            .as_ref()
            .map_or(WITHOUT_BACKUP.to_owned(), of_backup);
    if plan.script.is_some() {
        text += &format!(
            "Retention is held. Once you have checked the cluster, run this in a restored folder: \
             sh {SCRIPT} --bootstrap-server HOST:PORT\n"
        );
    }
    let id = plan.cluster_id;
    text + &format!(
        "The cluster id is now {id}. Kafka refuses a node that does not get this one.\n"
    )
}

fn of_backup(backup: &RestoredBackup) -> String {
    let mut text = format!(
        "The cut was at {}. It has the offsets of {}, {}, {} and {}.\n\
         Transactions that were not committed by {} are aborted.\n",
        time(backup.time),
        count(backup.groups, "group"),
        count(backup.acls, "ACL"),
        count(backup.quotas, "quota"),
        count(backup.users, "SCRAM credential"),
        time(backup.transactions_to),
    );
    for (id, transactions) in &backup.rolled_back {
        let id = printable(id.as_bytes());
        let transactions = count(transactions, "later commit");
        text += &format!("  {id}: {transactions}\n");
    }
    if backup.acls > 0 {
        text += "The ACLs count only if every node has the lost cluster's authorizer.class.name.\n";
    }
    text
}
