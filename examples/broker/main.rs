//! Two small brokers in one process, which replicate eight partitions and tier them to a folder.
//!
//! A producer commits and aborts transactions while leaders change and local files are deleted. Then a
//! replica that has lagged all along catches up, and a consumer reads what was committed. Kill it at any
//! moment and run it again: nothing that it acknowledged is lost.
//!
//! Run it with `cargo run --example broker -- FOLDER [TRANSACTIONS]`. All of its tiering is in
//! `tiering.rs`.

mod hot;
mod tiering;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use segue::Segue;
use segue::broker::{Tiers, TiersOptions};
use segue::format::{Batch, BatchBuilder, Uuid};
use segue::log::LogSource;
use segue::replication::{FolderSink, Replicator, StartAt, State};
use segue::storage::{StoreOptions, TopicIdPartition};
use tokio::time::timeout;

use self::hot::HotLog;
use self::tiering::Replica;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PARTITIONS: usize = 8;
const PRODUCER: i64 = 1;
const PAGE_BYTES: usize = 1 << 20;
const TIERING_TIMEOUT: Duration = Duration::from_secs(120);

/// The brokers close their segments at different offsets.
const SEGMENT_BYTES: [u64; 2] = [600, 900];

struct Partition {
    replicas: Vec<Replica>,
    leader: usize,
}

impl Partition {
    /// Makes the longer log the leader, or the other broker's if they are equal.
    async fn elect(&mut self) -> Outcome {
        let rank = |broker: &usize| (self.replicas[*broker].hot.end(), *broker != self.leader);
        self.leader = (0..2).max_by_key(rank).unwrap_or(0);
        let leader = &self.replicas[self.leader];
        let follower = &self.replicas[1 - self.leader];
        let latest = leader
            .hot
            .history()
            .latest_epoch()
            .max(follower.hot.history().latest_epoch());
        let history = leader
            .hot
            .history()
            .with_epoch(latest.map_or(0, |e| e + 1), leader.hot.end())?;
        for (replica, leads) in [(follower, false), (leader, true)] {
            replica.hot.set_history(&history)?;
            replica.elected(leads);
        }
        while follower.hot.end() < leader.hot.end() {
            for batch in leader
                .log
                .read(follower.hot.end(), PAGE_BYTES)
                .await?
                .batches
            {
                follower.hot.append(&batch)?;
            }
        }
        Ok(())
    }

    /// Returns the batch's offset, once both brokers have it.
    fn produce(&self, batch: &Batch) -> Outcome<i64> {
        let leader = &self.replicas[self.leader].hot;
        let batch = batch.assigned(leader.end(), leader.history().latest_epoch().unwrap_or(0))?;
        leader.append(&batch)?;
        self.replicas[1 - self.leader].hot.append(&batch)?;
        self.replicas.iter().try_for_each(Replica::committed)?;
        Ok(batch.base_offset())
    }
}

#[tokio::main]
async fn main() -> Outcome {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments
        .next()
        .ok_or("usage: broker FOLDER [TRANSACTIONS]")?;
    run(
        Path::new(&folder),
        arguments.next().map_or(Ok(400), |n| n.parse())?,
    )
    .await
}

/// Runs both brokers in `root` for this many transactions, and prints what was acknowledged and consumed.
pub async fn run(root: &Path, transactions: usize) -> Outcome {
    let store = root.join("bucket").display().to_string();
    let cursors = State::open(&store, &StoreOptions::default().create(true)).await?;
    let mut brokers = Vec::new();
    for _ in SEGMENT_BYTES {
        brokers.push(Tiers::new(
            &Segue::open(&store).await?,
            &TiersOptions::default(),
        )?);
    }
    let now = i64::try_from(SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis())?;
    let commit = BatchBuilder::commit(0, 0, PRODUCER, now)?;
    let abort = BatchBuilder::abort(0, 0, PRODUCER, now)?;

    let mut partitions = Vec::new();
    for number in 0..PARTITIONS {
        let id =
            TopicIdPartition::new(Uuid::from_name(b"orders"), "orders", i32::try_from(number)?)?;
        let mut partition = Partition {
            replicas: Vec::new(),
            leader: number % 2,
        };
        for (broker, tiers) in brokers.iter().enumerate() {
            let dir = root.join(format!("broker-{broker}/{id}"));
            let hot = HotLog::open(dir, id.clone(), SEGMENT_BYTES[broker])?;
            partition
                .replicas
                .push(Replica::new(Arc::new(hot), tiers, &cursors)?);
        }
        partition.elect().await?;
        // A crash may have left a transaction open.
        partition.produce(&abort)?;
        partitions.push(partition);
    }

    for step in 0..transactions {
        let number = step % PARTITIONS;
        let commits = step % 5 != 0;
        let partition = &mut partitions[number];
        let value = if commits { "kept" } else { "aborted" };
        let data = BatchBuilder::new(0, 0).transactional(PRODUCER);
        let offset = partition.produce(&data.record(now, None, Some(value.as_bytes())).build()?)?;
        if step % 27 == 0 {
            partition.elect().await?;
        }
        partition.produce(if commits { &commit } else { &abort })?;
        if commits {
            println!("acknowledged {number} {offset} {value}");
        }
    }

    for (number, partition) in partitions.iter().enumerate() {
        let leader = &partition.replicas[partition.leader];
        // So that these readers need the cold tier, however fast the producer was.
        for replica in &partition.replicas {
            timeout(TIERING_TIMEOUT, replica.offload(leader.hot.active_base()))
                .await
                .map_err(|_| format!("partition {number} was not tiered in time"))??;
        }
        let standby = FolderSink::new(root.join(format!("standby/{}", leader.log.partition())));
        let replicator = Replicator::builder(leader.buffer.clone(), cursors.clone(), "standby");
        replicator
            .start_at(StartAt::Earliest)
            .open()
            .await?
            .run(&standby)
            .await?;

        let mut offset = 0;
        let stable = leader.log.last_stable_offset().await?;
        while offset < stable {
            let page = leader.log.read_committed(offset, PAGE_BYTES).await?;
            for batch in page.batches.iter().filter(|batch| !batch.is_control()) {
                for record in batch.records()? {
                    let value = String::from_utf8(record.value.unwrap_or_default().into())?;
                    println!("consumed {number} {} {value}", record.offset);
                }
            }
            offset = page.next_offset;
        }
    }
    for tiers in brokers {
        tiers.stop().await;
    }
    Ok(())
}
