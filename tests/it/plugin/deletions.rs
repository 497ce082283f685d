//! Topics that are deleted.

use segue::ErrorKind::{Conflict, NotFound};
use segue::owners::status;
use segue::plugin::Deletion;

use super::{Broker, plan, settle, verify};
use crate::log::fixtures::files;
use crate::support::segments::{LOG, keys};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, secs, timed};

async fn objects_left(store: &TestStore) -> usize {
    let keys = keys(&store.objects()).await;
    keys.iter().filter(|key| key.starts_with("orders-")).count()
}

#[tokio::test(start_paused = true)]
async fn a_deletion_in_an_outage_returns_at_once_and_is_finished_after_a_restart() {
    let store = TestStore::default();
    let mut broker = Broker::start(&store, "a").await;
    let segments = broker.fill(20).await;
    store.set_rule(|_| Fault::NeverAnswer);
    for segment in &segments {
        let (deleted, took) = timed(broker.plugin.delete(segment, Deletion::Topic, None)).await;
        assert_eq!((deleted.unwrap(), took), ((), secs(0)));
    }
    settle().await;
    broker.restart(&store).await;
    store.heal();
    settle().await;
    assert_eq!(objects_left(&store).await, 0);
    assert_eq!(files(broker.disk.path().parent().unwrap(), "").len(), 1);
    assert!(status(&store.bucket()).await.unwrap().is_empty());
    assert_fails(broker.copy(200..210).await, Conflict, "deleted");
}

#[tokio::test(start_paused = true)]
async fn what_a_lost_cluster_left_of_a_deleted_topic_is_not_restored_and_the_next_clears_it() {
    let store = TestStore::default();
    let broker = Broker::start(&store, "a").await;
    let segments = broker.fill(3).await;
    store.set_rule(|request| match request.operation {
        Operation::Delete if request.key.ends_with(LOG) => Fault::Denied,
        _ => Fault::None,
    });
    broker
        .plugin
        .delete(&segments[0], Deletion::Topic, None)
        .await
        .unwrap();
    settle().await;
    drop(broker);
    store.heal();
    assert_ne!(objects_left(&store).await, 0);
    assert!(verify(&store).await.problems.is_empty());
    assert_fails(plan(&store).await, NotFound, "no topics");

    let _next = Broker::start(&store, "b").await;
    settle().await;
    assert_eq!(objects_left(&store).await, 0);
}
