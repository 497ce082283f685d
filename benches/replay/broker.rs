//! A broker with many partitions, of which few are active. Each has a leader's tiering, a read buffer and
//! a replicator.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use segue::broker::{RetentionPolicy, TieredPartition, Tiers, TiersOptions};
use segue::format::{Batch, BatchBuilder, EpochHistory, Position, Uuid};
use segue::log::{ClosedSegment, LogSource, LogView, Page, TieredLog};
use segue::prefetch::PrefetchOptions;
use segue::replication::{ReadBuffer, Receipt, Replicator, SavedCursor, Shipment, Sink, State};
use segue::storage::{StoreOptions, TopicIdPartition};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::report::{self, Targets};
use crate::support::run::Run;
use crate::support::s3::Model;
use crate::support::stage::{BUCKET, Stage};
use crate::support::{KIB, MIB, Result, mib};
use crate::{Job, TIGHT_BUDGET};

const REPLICATION_BUDGET: u64 = 64 * MIB;

/// An active partition gets a batch of this size at each tick.
const BATCH_BYTES: usize = 16 << 10;
const TICK: Duration = Duration::from_millis(500);

/// Each closes a segment once in the measured time.
const TICKS: i64 = 40;
const WARM_UP_TICKS: i64 = 20;
const IDLE: Duration = Duration::from_secs(10);

/// A segment's data, indexes and manifest.
const OWN_REQUESTS: f64 = 3.0;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Broker {
    partitions: usize,
    active: usize,
    closes_segments: bool,
}

/// A hot log whose batches are made as they are read, so that it takes no memory of its own.
struct Hot {
    id: TopicIdPartition,
    template: Batch,
    history: EpochHistory,
    end: watch::Sender<i64>,
}

#[segue::async_trait]
impl LogSource for Hot {
    fn partition(&self) -> &TopicIdPartition {
        &self.id
    }

    async fn view(&self) -> segue::Result<LogView> {
        Ok(LogView::new(0..*self.end.borrow(), self.history.clone()).local_only())
    }

    async fn read(&self, offset: i64, _: usize) -> segue::Result<Page> {
        self.view().await?.check(Position::at(offset + 1))?;
        Ok(Page::new(
            vec![self.template.assigned(offset, 1)?],
            offset + 1,
        ))
    }

    async fn changed(&self, seen: &LogView) -> segue::Result<()> {
        let _ = self
            .end
            .subscribe()
            .wait_for(|end| *end != seen.high_watermark)
            .await;
        Ok(())
    }
}

struct Discard;

#[segue::async_trait]
impl Sink for Discard {
    async fn start(&self, _: &SavedCursor) -> segue::Result<()> {
        Ok(())
    }

    async fn send(&self, _: Shipment) -> segue::Result<Receipt> {
        Ok(Receipt::Durable)
    }

    async fn rewind(&self, _: &SavedCursor, _: std::ops::Range<i64>) -> segue::Result<()> {
        Ok(())
    }
}

impl Broker {
    /// Its samples are the segments that it closed, its requests to start, and those once all were idle.
    pub async fn measure(self) -> Result<Run> {
        let segue = child::open(PrefetchOptions::default().memory(TIGHT_BUDGET)).await?;
        let store = StoreOptions::default().endpoint(child::endpoint()?);
        let state = State::open(&format!("s3://{BUCKET}"), &store).await?;
        let tiers = Tiers::new(
            &segue,
            &TiersOptions::default().replication_memory(REPLICATION_BUDGET),
        )?;
        let template = BatchBuilder::new(0, 1)
            .record(-1, None, Some(&[7; BATCH_BYTES]))
            .build()?;
        let history = EpochHistory::new([(1, 0)])?;
        let topic = Uuid::random();
        let starting = Meter::start()?;
        let week = RetentionPolicy::default().max_age(Duration::from_secs(7 * 24 * 3600));
        let open = |number: usize| {
            let template = template.clone();
            let history = history.clone();
            let tiers = tiers.clone();
            let state = state.clone();
            let week = week.clone();
            async move {
                let id = TopicIdPartition::new(topic, &format!("t{}", self.active), number as i32)?;
                let partition = tiers.partition(&id);
                partition.lead(history.clone());
                partition.set_retention(week);
                let hot = Arc::new(Hot {
                    id,
                    template,
                    history,
                    end: watch::Sender::new(0),
                });
                let log = Arc::new(TieredLog::new(hot.clone(), partition.log())?);
                let buffer = ReadBuffer::with_budget(log, tiers.budget());
                let replicator = Replicator::builder(buffer, state, "mirror")
                    .follow(true)
                    .open()
                    .await?;
                Ok::<_, segue::Error>((hot, partition, replicator))
            }
        };
        let mut all = Vec::new();
        let mut runs = JoinSet::new();
        let mut watched = Vec::new();
        let mut opened = stream::iter(0..self.partitions)
            .map(open)
            .buffer_unordered(64)
            .boxed();
        while let Some((hot, partition, replicator)) = opened.try_next().await? {
            watched.push(replicator.progress());
            runs.spawn(replicator.run(&Discard));
            all.push((hot, partition));
        }
        until_quiet().await?;
        let to_start = starting.stop(0, Vec::new())?.requests();

        let active = &all[..self.active];
        for end in 1..=WARM_UP_TICKS {
            tick(active, end, None).await?;
        }
        let meter = Meter::start()?;
        let mut closed = 0;
        for step in 0..TICKS {
            closed += tick(
                active,
                WARM_UP_TICKS + 1 + step,
                self.closes_segments.then_some(step),
            )
            .await?;
        }
        let mut run = meter.stop(0, Vec::new())?;
        until_quiet().await?;
        let idle = Meter::start()?;
        sleep(IDLE).await;
        run.samples = vec![
            closed as f64,
            to_start,
            idle.stop(0, Vec::new())?.requests(),
        ];

        let saved = watched[..self.active]
            .iter()
            .all(|p| p.borrow().saved.offset == WARM_UP_TICKS + TICKS);
        let tiered = active
            .iter()
            .all(|(_, partition)| partition.status().borrow().lag_segments == 0);
        match (saved, tiered, runs.try_join_next()) {
            (true, true, None) => Ok(run),
            outcome => Err(format!("the broker did not keep up: {outcome:?}").into()),
        }
    }
}

/// Adds a batch to each log, and closes the segments whose turn is `step`. Returns how many.
async fn tick(
    active: &[(Arc<Hot>, TieredPartition)],
    end: i64,
    step: Option<i64>,
) -> Result<usize> {
    let mut closed = 0;
    for (number, (hot, partition)) in active.iter().enumerate() {
        hot.end.send_replace(end);
        if step == Some(number as i64 % TICKS) {
            let mut bytes = Vec::new();
            for offset in 0..end {
                bytes.extend_from_slice(hot.template.assigned(offset, 1)?.bytes());
            }
            partition.segment_closed(ClosedSegment::bytes(bytes, 0..=end - 1))?;
            closed += 1;
        }
    }
    sleep(TICK).await;
    Ok(closed)
}

/// Waits for three seconds without a request, or for a minute.
async fn until_quiet() -> Result<()> {
    for _ in 0..20 {
        let meter = Meter::start()?;
        sleep(Duration::from_secs(3)).await;
        if meter.stop(0, Vec::new())?.requests() == 0.0 {
            break;
        }
    }
    Ok(())
}

pub fn broker(options: &Options, targets: &mut Targets) -> Result<()> {
    report::section(
        "broker",
        format!(
            "Every partition is led, has retention by age, and is followed by a replicator through a \
             read buffer. An active one gets {} KiB every {TICK:?}. The budgets are {} and {} MiB.",
            BATCH_BYTES >> 10,
            mib(TIGHT_BUDGET),
            mib(REPLICATION_BUDGET)
        ),
    );
    let figures = [
        "Requests to start, a partition",
        "Segments a second",
        "Other requests a second",
        "Requests when idle",
        "Peak RSS, MiB",
    ];
    report::header("Partitions, active", &figures);
    for (partitions, active, closes_segments) in
        [(options.pick(10_000, 1000), 100, true), (1000, 1000, false)]
    {
        let job = Job::Broker(Broker {
            partitions,
            active,
            closes_segments,
        });
        let run = Stage::new([Log::linked(1, 16 * KIB)])?.run(Model::s3(), &job)?;
        let closed = run.samples[0];
        let label = format!("{partitions}, {active}");
        let others = (run.requests() - OWN_REQUESTS * closed) / run.seconds;
        let row = [
            run.samples[1] / partitions as f64,
            closed / run.seconds,
            others,
            run.samples[2],
            mib(run.peak_rss),
        ];
        report::row(&label, &row);
        targets.under(format!("{label}: other requests a second"), others, 50.0);
        targets.at_most(format!("{label}: requests when idle"), row[3], 0.0);
        let limit =
            1.25 * mib(TIGHT_BUDGET + REPLICATION_BUDGET) + mib(20 * KIB * partitions as u64);
        targets.at_most(format!("{label}: peak RSS, MiB"), row[4], limit);
    }
    Ok(())
}
