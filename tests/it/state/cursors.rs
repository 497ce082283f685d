//! The life of a cursor, on any store.

use futures::future::join_all;
use segue::ErrorKind::{Conflict, InvalidInput};
use segue::format::{Position, Uuid};
use segue::replication::{PolicyScope, SavedCursor, StartAt};

use super::place::Place;
use super::{at, create, fails, history, orders, partition, reset, save, stored_offset};

const RACERS: i64 = 8;

pub(super) async fn a_saved_cursor_survives_a_reload(place: &Place) {
    let state = place.open().await;
    assert_eq!(stored_offset(&state, "mirror").await, None);
    assert!(
        state
            .claim_cursor(&orders(), "mirror")
            .await
            .unwrap()
            .is_none()
    );

    let mut cursor = create(&state, "mirror", 20).await.unwrap();
    let id = cursor.saved().id;
    save(&mut cursor, 600).await.unwrap();

    let state = place.open().await;
    let found = state.cursor(&orders(), "mirror").await.unwrap().unwrap();
    assert_eq!(&found, cursor.saved());
    assert_eq!(found.partition, orders());
    assert_eq!(found.name, "mirror");
    assert_eq!(found.position, Position::new(600, 3));
    assert_eq!((found.origin, found.id), (20, id));
    // Looking is not claiming.
    save(&mut cursor, 700).await.unwrap();
}

pub(super) async fn a_cursor_that_was_never_saved_resumes_where_it_started(place: &Place) {
    drop(create(&place.open().await, "mirror", 950).await.unwrap());
    let state = place.open().await;
    fails(create(&state, "mirror", 2000).await, Conflict);
    let cursor = state
        .claim_cursor(&orders(), "mirror")
        .await
        .unwrap()
        .unwrap();
    assert_eq!(cursor.saved().position, at(950));
}

pub(super) async fn a_cursor_keeps_only_the_epochs_below_its_position(place: &Place) {
    let state = place.open().await;
    let mut cursor = create(&state, "mirror", 0).await.unwrap();
    for (offset, epochs) in [(500, 1), (501, 2), (1000, 3), (400, 1), (0, 0)] {
        save(&mut cursor, offset).await.unwrap();
        let found = state.cursor(&orders(), "mirror").await.unwrap().unwrap();
        assert_eq!(found.position, at(offset));
        assert_eq!(found.history.entries(), &history().entries()[..epochs]);
    }
}

pub(super) async fn a_claim_fences_the_earlier_owner(place: &Place) {
    let mut first = create(&place.open().await, "mirror", 10).await.unwrap();
    let state = place.open().await;
    let mut second = state
        .claim_cursor(&orders(), "mirror")
        .await
        .unwrap()
        .unwrap();
    assert_eq!(second.saved(), first.saved());

    let message = fails(save(&mut first, 20).await, Conflict);
    assert!(message.contains("orders-0: the cursor mirror"), "{message}");
    assert_eq!(first.saved().position, at(10));
    save(&mut second, 30).await.unwrap();
    fails(save(&mut first, 40).await, Conflict);
    assert_eq!(stored_offset(&state, "mirror").await, Some(30));
}

pub(super) async fn one_of_many_racing_creators_wins(place: &Place) {
    let state = place.open().await;
    let racers = (0..RACERS).map(|offset| {
        let state = state.clone();
        tokio::spawn(async move { create(&state, "mirror", offset).await })
    });
    let mut winners = Vec::new();
    for outcome in join_all(racers).await {
        match outcome.unwrap() {
            Ok(cursor) => winners.push(cursor.saved().position.offset),
            Err(error) => assert_eq!(error.kind(), Conflict, "{error}"),
        }
    }
    assert_eq!(winners, [stored_offset(&state, "mirror").await.unwrap()]);
}

pub(super) async fn one_of_many_racing_claimants_can_save(place: &Place) {
    let state = place.open().await;
    create(&state, "mirror", 0).await.unwrap();
    let racers = (0..RACERS).map(|_| {
        let state = state.clone();
        tokio::spawn(async move { state.claim_cursor(&orders(), "mirror").await })
    });
    let mut owners = 0;
    for outcome in join_all(racers).await {
        let mut cursor = outcome.unwrap().unwrap().unwrap();
        match save(&mut cursor, 10).await {
            Ok(()) => owners += 1,
            Err(error) => assert_eq!(error.kind(), Conflict, "{error}"),
        }
    }
    assert_eq!(owners, 1);
}

pub(super) async fn a_removed_cursor_is_not_brought_back_by_its_owner(place: &Place) {
    let state = place.open().await;
    let name = orders().name().clone();
    assert!(!state.remove_cursor(&name, "mirror").await.unwrap());
    let mut old = create(&state, "mirror", 10).await.unwrap();
    assert!(state.remove_cursor(&name, "mirror").await.unwrap());
    assert!(!state.remove_cursor(&name, "mirror").await.unwrap());

    fails(save(&mut old, 20).await, Conflict);
    assert_eq!(stored_offset(&state, "mirror").await, None);
    assert!(
        state
            .claim_cursor(&orders(), "mirror")
            .await
            .unwrap()
            .is_none()
    );
    assert!(state.cursors(None).await.unwrap().is_empty());

    let new = create(&state, "mirror", 10).await.unwrap();
    assert_ne!(new.saved().id, old.saved().id);
    fails(save(&mut old, 20).await, Conflict);
}

pub(super) async fn a_reset_fences_the_owner_and_starts_a_new_life(place: &Place) {
    let state = place.open().await;
    let mut old = create(&state, "mirror", 700).await.unwrap();
    reset(&state, "mirror", 100).await.unwrap();
    fails(save(&mut old, 800).await, Conflict);

    let found = state.cursor(&orders(), "mirror").await.unwrap().unwrap();
    assert_eq!((found.position, found.origin), (at(100), 100));
    assert_ne!(found.id, old.saved().id);

    reset(&state, "absent", 5).await.unwrap();
    assert_eq!(stored_offset(&state, "absent").await, Some(5));
}

pub(super) async fn a_cursor_of_another_topic_id_is_refused_until_reset(place: &Place) {
    let state = place.open().await;
    let again = partition(2, "orders", 0);
    let history = history();
    let mut old = create(&state, "mirror", 10).await.unwrap();

    let message = fails(state.cursor(&again, "mirror").await, Conflict);
    for id in [1, 2].map(Uuid::from_u128) {
        assert!(message.contains(&id.to_string()), "{message}");
    }
    fails(state.claim_cursor(&again, "mirror").await, Conflict);
    let created = state.create_cursor(&again, "mirror", at(0), &history);
    fails(created.await, Conflict);
    assert_eq!(state.slowest_cursor(&again).await.unwrap(), None);
    save(&mut old, 20).await.unwrap();

    let reset = state.reset_cursor(&again, "mirror", at(0), &history);
    reset.await.unwrap();
    let found = state.cursor(&again, "mirror").await.unwrap().unwrap();
    assert_eq!((found.partition, found.position), (again, at(0)));
}

pub(super) async fn cursors_are_listed_in_order_and_the_slowest_is_found(place: &Place) {
    let state = place.open().await;
    let history = history();
    assert_eq!(state.slowest_cursor(&orders()).await.unwrap(), None);
    let one = partition(1, "orders", 1);
    for (on, name, offset) in [
        (partition(1, "orders", 10), "a", 1),
        (one.clone(), "c", 30),
        (one.clone(), "b", 40),
        (partition(2, "orders", 1), "stale", 2),
        (partition(1, "orders", 2), "a", 3),
        (partition(3, "audit", 1), "z", 4),
    ] {
        let created = state.create_cursor(&on, name, at(offset), &history);
        created.await.unwrap();
    }
    let offsets = |cursors: Vec<SavedCursor>| -> Vec<i64> {
        cursors.iter().map(|found| found.position.offset).collect()
    };
    let all = state.cursors(None).await.unwrap();
    assert_eq!(offsets(all), [4, 40, 30, 2, 3, 1]);
    let some = state.cursors(Some(one.name())).await.unwrap();
    assert_eq!(offsets(some), [40, 30, 2]);

    assert_eq!(state.slowest_cursor(&one).await.unwrap().unwrap().name, "c");
    state.remove_cursor(one.name(), "c").await.unwrap();
    assert_eq!(state.slowest_cursor(&one).await.unwrap().unwrap().name, "b");
}

pub(super) async fn bad_names_and_positions_are_refused(place: &Place) {
    let state = place.open().await;
    let orders = orders();
    let long = "x".repeat(250);
    let names = ["", ".", "..", "../x", "/x", "a/b", "a\\b", "a\0", "+lock"];
    for name in names.into_iter().chain([long.as_str()]) {
        fails(create(&state, name, 0).await, InvalidInput);
        fails(reset(&state, name, 0).await, InvalidInput);
        fails(state.cursor(&orders, name).await, InvalidInput);
        fails(state.claim_cursor(&orders, name).await, InvalidInput);
        fails(state.remove_cursor(orders.name(), name).await, InvalidInput);
        fails(state.with_cluster(name), InvalidInput);
        for scope in [PolicyScope::Topic, PolicyScope::GlobalTopic] {
            let scope = scope(name.to_owned());
            let set = state.set_start_policy(&scope, StartAt::Earliest);
            fails(set.await, InvalidInput);
        }
    }
    fails(create(&state, "mirror", -1).await, InvalidInput);
    assert!(state.cursors(None).await.unwrap().is_empty());
}

pub(super) async fn the_longest_names_work(place: &Place) {
    let name = "x".repeat(249);
    let history = history();
    let state = place.open().await.with_cluster(&name).unwrap();
    let on = partition(1, &name, i32::MAX);
    let created = state.create_cursor(&on, &name, at(0), &history);
    let mut cursor = created.await.unwrap();
    save(&mut cursor, i64::MAX).await.unwrap();
    assert_eq!(state.cursors(None).await.unwrap(), [cursor.saved().clone()]);

    let scope = PolicyScope::Topic(name.clone());
    let set = state.set_start_policy(&scope, StartAt::Earliest);
    set.await.unwrap();
    let resolved = state.resolve_start(None, Some(&name)).await.unwrap();
    assert_eq!(resolved, (StartAt::Earliest, Some(scope)));
}

pub(super) async fn clusters_have_their_own_cursors(place: &Place) {
    let home = place.open().await;
    let west = home.with_cluster("west").unwrap();
    let mut ours = create(&home, "mirror", 10).await.unwrap();
    create(&west, "mirror", 5).await.unwrap();
    save(&mut ours, 20).await.unwrap();

    assert_eq!(stored_offset(&west, "mirror").await, Some(5));
    let home = west.with_cluster("default").unwrap();
    assert_eq!(home.cursors(None).await.unwrap(), [ours.saved().clone()]);
}
