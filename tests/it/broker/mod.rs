//! The broker's side: `Tiers`, reads across both tiers, the shared budget, and the examples.

mod budget;
mod examples;
mod formats;
mod leaders;
mod opaque;
mod reads;
mod retention;

use std::ops::Range;

use segue::broker::{TieredPartition, Tiers, TiersOptions};
use segue::log::ClosedSegment;
use segue::{Error, ErrorKind};

use crate::log::fixtures::{Epochs, batches, joined};
use crate::log::harness::{history, stack};
use crate::support::secs;
use crate::support::segments::partition;
use crate::support::store::TestStore;

/// A process of its own, with `orders-0` in a role.
fn broker(store: &TestStore, leads: bool, epochs: Epochs<'_>) -> (Tiers, TieredPartition) {
    let options = TiersOptions::default().retention_interval(secs(1));
    let tiers = Tiers::new(&stack(store), &options).unwrap();
    let orders = tiers.partition(&partition());
    if leads {
        orders.lead(history(epochs))
    } else {
        orders.follow(history(epochs))
    }
    (tiers, orders)
}

fn segment(offsets: Range<i64>, epochs: Epochs<'_>) -> ClosedSegment {
    ClosedSegment::bytes(
        joined(&batches(offsets.clone(), epochs)),
        offsets.start..=offsets.end - 1,
    )
}

fn close(orders: &TieredPartition, borders: &[i64], epochs: Epochs<'_>) {
    for pair in borders.windows(2) {
        orders
            .segment_closed(segment(pair[0]..pair[1], epochs))
            .unwrap();
    }
}

fn deletable(orders: &TieredPartition) -> i64 {
    orders.status().borrow().deletable_below
}

async fn until_deletable(orders: &TieredPartition, offset: i64) {
    let mut status = orders.status();
    let reached =
        tokio::time::timeout(secs(3600), status.wait_for(|s| s.deletable_below >= offset));
    assert!(reached.await.is_ok(), "{:?}", orders.status().borrow());
}

async fn until_error(orders: &TieredPartition, kind: ErrorKind) -> Error {
    let mut status = orders.status();
    let failed = tokio::time::timeout(secs(3600), status.wait_for(|s| s.error.is_some()));
    let error = failed.await.unwrap().unwrap().error.clone().unwrap();
    assert_eq!(error.kind(), kind, "{error}");
    error
}
