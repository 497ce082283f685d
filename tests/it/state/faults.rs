//! Object stores that lose replies, refuse, fall silent, or differ on a missing key.

use std::sync::Arc;

use object_store::ObjectStoreExt;
use object_store::path::Path;
use segue::ErrorKind::{Conflict, PermissionDenied, Unavailable};
use segue::replication::{PolicyScope, StartAt, State};
use segue::storage::StoreOptions;
use tokio::time::timeout;

use super::{MIRROR_KEY, create, fails, orders, save, stored_offset};
use crate::support::ms;
use crate::support::store::{Fault, Operation, TestStore};

fn open() -> (TestStore, State) {
    let store = TestStore::default();
    let state = State::from_store(Arc::new(store.clone()), &StoreOptions::default());
    (store, state.unwrap())
}

fn next_put(store: &TestStore, fault: Fault) {
    store.inject(fault, 1, |request| request.operation == Operation::Put);
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_reply_is_lost_still_succeeds() {
    let (store, state) = open();
    let orders = orders();
    next_put(&store, Fault::LostReply);
    let mut first = create(&state, "mirror", 10).await.unwrap();
    next_put(&store, Fault::LostReply);
    save(&mut first, 20).await.unwrap();

    next_put(&store, Fault::LostReply);
    let mut second = state
        .claim_cursor(&orders, "mirror")
        .await
        .unwrap()
        .unwrap();
    assert_eq!(second.saved().position.offset, 20);
    save(&mut second, 30).await.unwrap();
    next_put(&store, Fault::LostReply);
    fails(save(&mut first, 30).await, Conflict);

    next_put(&store, Fault::LostReply);
    assert!(state.remove_cursor(orders.name(), "mirror").await.unwrap());

    next_put(&store, Fault::LostReply);
    let scope = PolicyScope::Broker;
    let set = state.set_start_policy(&scope, StartAt::Earliest);
    set.await.unwrap();
    let (start_at, _) = state.resolve_start(None, None).await.unwrap();
    assert_eq!(start_at, StartAt::Earliest);
}

#[tokio::test(start_paused = true)]
async fn a_save_that_is_dropped_midway_does_not_fence_its_owner() {
    for (fault, left_at) in [(Fault::LostReply, 20), (Fault::NeverAnswer, 10)] {
        let (store, state) = open();
        let mut cursor = create(&state, "mirror", 10).await.unwrap();
        next_put(&store, fault);
        assert!(timeout(ms(1), save(&mut cursor, 20)).await.is_err());
        assert_eq!(stored_offset(&state, "mirror").await, Some(left_at));

        save(&mut cursor, 10).await.unwrap();
        assert_eq!(stored_offset(&state, "mirror").await, Some(10));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_or_silence_never_reads_as_absent() {
    for (fault, kind) in [
        (Fault::Denied, PermissionDenied),
        (Fault::NeverAnswer, Unavailable),
    ] {
        let (store, state) = open();
        create(&state, "mirror", 10).await.unwrap();
        store.set_rule(move |request| match request.operation {
            Operation::Get => fault,
            _ => Fault::None,
        });
        fails(state.cursor(&orders(), "mirror").await, kind);
        fails(state.claim_cursor(&orders(), "mirror").await, kind);
        fails(state.slowest_cursor(&orders()).await, kind);
        fails(state.resolve_start(None, Some("orders")).await, kind);
    }
}

#[tokio::test(start_paused = true)]
async fn not_found_in_answer_to_a_save_fences_the_owner() {
    let (store, state) = open();
    let mut cursor = create(&state, "mirror", 10).await.unwrap();
    let path = Path::from(MIRROR_KEY);
    store.objects().delete(&path).await.unwrap();
    next_put(&store, Fault::NotFound);
    fails(save(&mut cursor, 20).await, Conflict);
}

#[cfg(feature = "s3")]
#[tokio::test]
#[ignore = "needs MinIO: run localstack/test"]
async fn a_removal_holds_on_a_store_that_lets_a_missing_key_match() {
    use crate::support::servers::{Rerun, minio};

    let Some(endpoint) = Rerun::endpoint() else {
        let child = Rerun::new(&minio()).keys("segue-test", "segue-test-secret");
        return child.run().await;
    };
    let place = super::place::Place::Cloud(crate::support::servers::Scratch::on(&endpoint));
    super::cursors::a_removed_cursor_is_not_brought_back_by_its_owner(&place).await;
}
