//! Brokers, elections, kills and outages, with restores to the times that the status offers.

use std::sync::Arc;

use segue::storage::StoreOptions;

use super::cluster::{COMPACTED, Cluster, PLAIN, TIERED};
use crate::buffer::seeds::{Run, run_seeds};
use crate::support::store::{Fault, TestStore};
use crate::support::{ms, secs};

const BROKERS: usize = 3;

#[test]
fn every_time_that_the_status_offers_is_whole() {
    let expected = [
        "election",
        "unclean election",
        "kill",
        "outage",
        "cleaning",
        "deletion",
        "tiering",
        "restore",
        "fresh",
    ];
    run_seeds("every_time_that_the_status", 6, &expected, scenario);
}

async fn scenario(run: Arc<Run>) {
    let store = TestStore::default().with_first_byte(ms(run.pick(5..40)));
    let window = secs(run.choose(&[20, 40, 3600]));
    let mut cluster = Cluster::start(store, StoreOptions::default(), BROKERS, window).await;
    cluster.create("events", 2, PLAIN);
    cluster.create("users", 2, COMPACTED);
    cluster.create("orders", 2, TIERED);
    let mut heals_at = 0;
    let mut healthy_since = cluster.now();
    for second in 0..100 {
        if second == heals_at {
            cluster.store.heal();
        } else if second > heals_at && run.chance(0.02) {
            run.note("outage", second);
            heals_at = second + run.pick(1..25);
            break_store(&cluster.store, &run);
        }
        if second <= heals_at {
            healthy_since = cluster.now();
        }
        disturb(&mut cluster, &run).await;
        for place in 0..cluster.partitions.len() {
            work(&mut cluster, place, &run).await;
        }
        cluster.tick().await;
        if second > heals_at.max(5) && run.chance(0.06) {
            check(&cluster, &run, healthy_since).await;
        }
    }
    cluster.store.heal();
    cluster.idle(3).await;
    (0..BROKERS).for_each(|node| cluster.kill(node));
    check(&cluster, &run, healthy_since).await;
    let problems = cluster
        .backup()
        .await
        .verify(&cluster.segue())
        .await
        .unwrap()
        .problems;
    assert!(problems.is_empty(), "{problems:?}");
}

fn break_store(store: &TestStore, run: &Arc<Run>) {
    let (run, share) = (run.clone(), run.choose(&[0.3, 1.0]));
    store.set_rule(move |_| {
        if run.chance(share) {
            run.choose(&[Fault::Error, Fault::LostReply, Fault::Delay(secs(3))])
        } else {
            Fault::None
        }
    });
}

async fn disturb(cluster: &mut Cluster, run: &Run) {
    let node = run.pick(0..BROKERS);
    let running = cluster.running();
    if !running.contains(&node) && run.chance(0.3) {
        run.note("restart", node as i64);
        cluster.restart(node).await;
    } else if running.len() > 1 && running.contains(&node) && run.chance(0.04) {
        run.note("kill", node as i64);
        cluster.kill(node);
    }
    let running = cluster.running();
    for (place, partition) in cluster.partitions.iter_mut().enumerate() {
        if run.chance(if running.contains(&partition.leader) {
            0.02
        } else {
            0.6
        }) {
            let next = run.choose(&running);
            let is_clean = run.chance(0.7);
            if is_clean {
                partition.replicate(next, || false);
            }
            run.note(
                if is_clean {
                    "election"
                } else {
                    "unclean election"
                },
                place as i64,
            );
            partition.elect(next);
        }
    }
}

async fn work(cluster: &mut Cluster, place: usize, run: &Run) {
    let running = cluster.running();
    let partition = &mut cluster.partitions[place];
    if !running.contains(&partition.leader) {
        return;
    }
    for _ in 0..run.pick(0..3) {
        partition.write(run.pick(1..5));
        if run.chance(0.15) {
            partition.log().roll();
        }
    }
    for &node in running.iter().filter(|_| run.chance(0.7)) {
        partition.replicate(node, || run.chance(0.15));
    }
    let replicated = partition.replicated();
    let leader = partition.leader;
    run.say(format_args!(
        "{} on {leader}: {:?}",
        partition.id.clone(),
        partition.log().log
    ));
    if partition.settings == COMPACTED && run.chance(0.2) {
        run.note("cleaning", place as i64);
        partition.replicas[run.choose(&running)].clean(replicated);
    } else if partition.settings != COMPACTED && run.chance(0.04) {
        run.note("deletion", place as i64);
        partition.log().raise_start(run.pick(0..=replicated));
    } else if partition.settings == TIERED && run.chance(0.3) {
        run.note("tiering", place as i64);
        cluster.tier(place).await;
    }
}

async fn check(cluster: &Cluster, run: &Run, healthy_since: i64) {
    let status = cluster.status().await;
    assert!(status.problems.is_empty(), "{:?}", status.problems);
    let (first, last) = status.window.into_inner();
    for until in [None, Some(run.choose(&[first, run.pick(first..=last)]))] {
        run.note("restore", until.map_or(0, |until| until - last));
        // The window of a running cluster moves on.
        let restored = match cluster
            .restore(|restore| until.into_iter().fold(restore, |r, until| r.until(until)))
            .await
        {
            Err(error)
                if error.to_string().contains("the backup reaches from")
                    && until < Some(*cluster.status().await.window.start()) =>
            {
                continue;
            }
            // Offsets that the broker had deleted before the backup came to them.
            Err(error)
                if status
                    .missed
                    .iter()
                    .any(|(partition, _)| error.to_string().contains(&partition.to_string())) =>
            {
                continue;
            }
            restored => restored.unwrap(),
        };
        assert_eq!(restored.partitions.len(), cluster.partitions.len());
        cluster.assert_whole(&restored);
        let due = until.unwrap_or(cluster.now()) - 10_000;
        for partition in restored
            .partitions
            .iter()
            .filter(|_| due > healthy_since + 10_000)
        {
            let id = &partition.partition;
            let reports = &cluster.reports[&partition.partition];
            let then = reports.range(..=due).next_back().unwrap().1;
            let kept = reports
                .range(due..)
                .map(|(_, log)| then.fork(log))
                .min()
                .unwrap_or(0);
            assert!(
                partition.offsets.end >= kept,
                "{id} ends at {}, and had {kept}",
                partition.offsets.end
            );
            run.note("fresh", kept);
        }
    }
}
