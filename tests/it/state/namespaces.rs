//! Topics of one name in several namespaces.

use segue::format::{Position, Uuid};
use segue::replication::{PolicyScope, StartAt, State};
use segue::storage::TopicIdPartition;

use crate::log::harness::history;

fn orders(id: u128) -> TopicIdPartition {
    TopicIdPartition::new(Uuid::from_u128(id), "orders", 0).unwrap()
}

async fn create(state: &State, id: u128, offset: i64) {
    let position = Position::at(offset);
    let epochs = history(&[(0, 0)]);
    state
        .create_cursor(&orders(id), "mirror", position, &epochs)
        .await
        .unwrap();
}

async fn offset(state: &State, id: u128) -> Option<i64> {
    let cursor = state.cursor(&orders(id), "mirror").await.unwrap();
    if cursor.is_some() {
        assert_eq!(state.slowest_cursor(&orders(id)).await.unwrap(), cursor);
    }
    cursor.map(|cursor| cursor.position.offset)
}

async fn start(state: &State) -> StartAt {
    state.resolve_start(None, Some("orders")).await.unwrap().0
}

#[tokio::test]
async fn each_has_its_own_cursors_and_start_policy() {
    let state = State::in_memory();
    let [one, two] = ["a/one", "a_one"].map(|label| state.with_namespace(label).unwrap());
    create(&one, 1, 10).await;
    create(&two, 2, 20).await;
    one.set_start_policy(&PolicyScope::Topic("orders".into()), StartAt::Earliest)
        .await
        .unwrap();

    assert_eq!(
        (offset(&one, 1).await, offset(&two, 2).await),
        (Some(10), Some(20))
    );
    assert_eq!(
        (start(&one).await, start(&two).await),
        (StartAt::Earliest, StartAt::Latest)
    );
    assert_eq!(
        (offset(&state, 1).await, start(&state).await),
        (None, StartAt::Latest)
    );
    assert_eq!(one.cursors(None).await.unwrap().len(), 1);
}

#[tokio::test]
async fn what_was_stored_outside_any_namespace_keeps_its_meaning() {
    let state = State::in_memory();
    let topic = PolicyScope::Topic("orders".into());
    create(&state, 1, 10).await;
    state
        .set_start_policy(&topic, StartAt::Earliest)
        .await
        .unwrap();
    let [one, two] = ["one", "two"].map(|label| state.with_namespace(label).unwrap());

    let mut cursor = one
        .claim_cursor(&orders(1), "mirror")
        .await
        .unwrap()
        .unwrap();
    cursor
        .save(Position::at(30), &history(&[(0, 0)]))
        .await
        .unwrap();
    two.set_start_policy(&topic, StartAt::Latest).await.unwrap();

    assert_eq!(
        (offset(&state, 1).await, offset(&one, 1).await),
        (Some(30), Some(30))
    );
    assert_eq!(offset(&two, 2).await, None);
    assert_eq!(
        (start(&one).await, start(&two).await),
        (StartAt::Earliest, StartAt::Latest)
    );
}
