//! What is stored, and what happens when something else has changed it.

use futures::TryStreamExt;
use segue::ErrorKind::{Corrupt, LimitExceeded, Unsupported};
use segue::replication::PolicyScope::{Broker, Namespace, Topic};
use segue::replication::StartAt::{Earliest, Latest};
use segue::storage::{Bucket, StoreOptions};

use super::place::Place;
use super::{BROKER_KEY, MIRROR_KEY, create, fails, orders, reset, stored_offset};

pub(super) async fn a_damaged_cursor_is_an_error_until_reset_or_removed(place: &Place) {
    let state = place.open().await;
    let orders = orders();
    create(&state, "sound", 1).await.unwrap();
    create(&state, "mirror", 600).await.unwrap();
    let record = place.read(MIRROR_KEY).await;
    let edited = record.replace(r#""offset":600"#, r#""offset":700"#);

    for damaged in [edited.as_str(), &record[..record.len() / 2], "", "{}"] {
        place.write(MIRROR_KEY, damaged).await;
        let message = fails(state.cursor(&orders, "mirror").await, Corrupt);
        assert!(message.contains(MIRROR_KEY), "{message}");
        assert!(message.contains("segue cursor reset"), "{message}");
        fails(state.claim_cursor(&orders, "mirror").await, Corrupt);
        fails(create(&state, "mirror", 0).await, Corrupt);
        fails(state.cursors(None).await, Corrupt);
        fails(state.slowest_cursor(&orders).await, Corrupt);

        reset(&state, "mirror", 5).await.unwrap();
        assert_eq!(stored_offset(&state, "mirror").await, Some(5));
    }
    place.write(MIRROR_KEY, &edited).await;
    assert!(state.remove_cursor(orders.name(), "mirror").await.unwrap());
    assert_eq!(
        state.slowest_cursor(&orders).await.unwrap().unwrap().name,
        "sound"
    );
}

pub(super) async fn a_record_under_another_key_is_corrupt(place: &Place) {
    let state = place.open().await;
    create(&state, "mirror", 600).await.unwrap();
    let record = place.read(MIRROR_KEY).await;
    let copy = MIRROR_KEY.replace("mirror", "copy");
    place.write(&copy, &record).await;

    let message = fails(state.cursor(&orders(), "copy").await, Corrupt);
    assert!(message.contains(&copy), "{message}");
    assert!(message.contains(MIRROR_KEY), "{message}");
}

pub(super) async fn a_damaged_policy_is_never_passed_over(place: &Place) {
    let state = place.open().await;
    place.write(BROKER_KEY, "earliest").await;
    let message = fails(state.resolve_start(None, Some("orders")).await, Corrupt);
    assert!(message.contains(BROKER_KEY), "{message}");

    let topic = Topic("orders".into());
    state.set_start_policy(&topic, Latest).await.unwrap();
    let resolved = state.resolve_start(None, Some("orders")).await.unwrap();
    assert_eq!(resolved, (Latest, Some(topic)));

    state.set_start_policy(&Broker, Earliest).await.unwrap();
    assert_eq!(state.start_policy(&Broker).await.unwrap(), Some(Earliest));
    place.write(BROKER_KEY, "earliest").await;
    assert!(state.remove_start_policy(&Broker).await.unwrap());
    assert_eq!(state.start_policy(&Broker).await.unwrap(), None);
}

pub(super) async fn a_newer_format_is_unsupported_and_left_alone(place: &Place) {
    let state = place.open().await;
    let orders = orders();
    let rest = r#""version":3,"of":"another shape"}"#;
    let crc = crc_fast::crc32_iscsi(rest.as_bytes());
    let record = format!(r#"{{"crc32c":"{crc:08x}",{rest}"#);
    place.write(MIRROR_KEY, &record).await;

    let message = fails(state.cursor(&orders, "mirror").await, Unsupported);
    assert!(message.contains("version 3"), "{message}");
    assert!(message.contains("upgrade segue"), "{message}");
    fails(state.slowest_cursor(&orders).await, Unsupported);
    fails(reset(&state, "mirror", 0).await, Unsupported);
    let removed = state.remove_cursor(orders.name(), "mirror");
    fails(removed.await, Unsupported);
    assert_eq!(place.read(MIRROR_KEY).await, record);
}

pub(super) async fn an_oversized_record_is_refused(place: &Place) {
    let state = place.open().await;
    place.write(MIRROR_KEY, &" ".repeat((4 << 20) + 1)).await;
    let message = fails(state.cursor(&orders(), "mirror").await, LimitExceeded);
    assert!(message.contains("mirror.json"), "{message}");
}

pub(super) async fn stray_files_are_not_cursors(place: &Place) {
    let state = place.open().await;
    let cursor = create(&state, "mirror", 600).await.unwrap();
    place.write(&format!("{MIRROR_KEY}.bak"), "old").await;
    let notes = "segue-state/clusters/default/cursors/notes.json";
    place.write(notes, "notes").await;
    assert_eq!(state.cursors(None).await.unwrap(), [cursor.saved().clone()]);
}

pub(super) async fn state_stays_in_its_folder_and_is_no_topic(place: &Place) {
    let state = place.open().await;
    let raw = place.raw();
    create(&state, "mirror", 0).await.unwrap();
    let scope = Namespace("../../../../outside".into());
    state.set_start_policy(&scope, Earliest).await.unwrap();

    let objects: Vec<_> = raw.list(None).try_collect().await.unwrap();
    let keys = objects.iter().map(|object| object.location.to_string());
    let mut keys: Vec<_> = keys.filter(|key| !key.ends_with("/+lock")).collect();
    keys.retain(|key| key != MIRROR_KEY);
    let namespaces = "segue-state/clusters/default/start-at/namespaces/";
    assert!(
        keys.len() == 1 && keys[0].starts_with(namespaces),
        "{keys:?}"
    );

    let bucket = Bucket::from_store(raw, &StoreOptions::default()).unwrap();
    assert!(bucket.partitions(None).await.unwrap().is_empty());
}
