//! What a fetch handler asks of a `TieredLog`, wherever the border between the tiers lies.

use segue::format::{Batch, BatchBuilder};
use segue::log::{LogSource, TieredLog};

use super::*;
use crate::support::memory_log::MemoryLog;

/// Producer 1 aborts 0 and 5 at 8, producer 2 commits 1 at 3 and aborts 4 at 6, and producer 3 has 9 open.
fn entry(offset: i64, epoch: i32) -> Batch {
    let time = 10 * offset;
    let data = BatchBuilder::new(offset, epoch).record(10 * offset, None, None);
    let batch = match offset {
        0 | 5 => data.transactional(1).build(),
        1 | 4 => data.transactional(2).build(),
        9 => data.transactional(3).build(),
        3 => BatchBuilder::commit(offset, epoch, 2, time),
        6 => BatchBuilder::abort(offset, epoch, 2, time),
        8 => BatchBuilder::abort(offset, epoch, 1, time),
        _ => data.build(),
    };
    batch.unwrap()
}

async fn committed(log: &TieredLog, mut offset: i64) -> Vec<i64> {
    let mut read = Vec::new();
    loop {
        let page = log.read_committed(offset, 150).await.unwrap();
        read.extend(
            page.batches
                .iter()
                .filter(|b| !b.is_control())
                .map(Batch::base_offset),
        );
        if std::mem::replace(&mut offset, page.next_offset) == page.next_offset {
            return read;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn answers_are_the_same_wherever_the_tiers_meet_and_as_that_moves() {
    for first_border in 0..11 {
        let store = TestStore::default();
        let hot = MemoryLog::new();
        (0..11).for_each(|offset| hot.push(entry(offset, 1)));
        let tiers = Tiers::new(&stack(&store), &TiersOptions::default()).unwrap();
        let orders = tiers.partition(hot.partition());
        orders.lead(history(&[(1, 0)]));
        let log = TieredLog::new(hot.clone(), orders.log()).unwrap();
        let mut tiered = 0;
        for border in first_border..=11 {
            if border > tiered {
                let bytes = joined(&hot.batches()[tiered as usize..border as usize]);
                orders
                    .segment_closed(ClosedSegment::bytes(bytes, tiered..=border - 1))
                    .unwrap();
                until_deletable(&orders, border).await;
                hot.delete_locally(border);
                tiered = border;
            }
            assert_eq!(log.last_stable_offset().await.unwrap(), 9, "{border}");
            for from in 0..=11 {
                let expected =
                    Vec::from_iter([1, 2, 7].into_iter().filter(|offset| *offset >= from));
                assert_eq!(
                    committed(&log, from).await,
                    expected,
                    "from {from}, border {border}"
                );
                let found = log.offset_for_timestamp(10 * from - 5).await.unwrap();
                assert_eq!(found, (from < 11).then_some(from), "border {border}");
            }
            let aborted = log.aborted_transactions(2..5).await.unwrap();
            let spans = aborted
                .transactions
                .iter()
                .map(|a| (a.first_offset, a.last_offset));
            assert_eq!(
                (Vec::from_iter(spans), aborted.complete),
                (vec![(4, 6), (0, 8)], true)
            );
            assert!(!log.aborted_transactions(0..10).await.unwrap().complete);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_abort_on_a_dead_branch_is_forgotten() {
    let store = TestStore::default();
    let hot = MemoryLog::new();
    (0..11).for_each(|offset| hot.push(entry(offset, 1)));
    let cold = stack(&store)
        .log_by_id(hot.partition().clone())
        .await
        .unwrap();
    let log = TieredLog::new(hot.clone(), cold).unwrap();
    assert_eq!(committed(&log, 0).await, [1, 2, 7]);

    hot.fork_as(8, 2);
    assert_eq!(log.last_stable_offset().await.unwrap(), 0);
    hot.push(BatchBuilder::commit(8, 2, 1, 0).unwrap());

    assert_eq!(committed(&log, 0).await, [0, 1, 2, 5, 7]);
}
