//! Records in the released format, which every later release must read.
//!
//! `format-1.jsonl` has one record a line, each naming its key. It must never change.

use segue::format::Position;
use segue::replication::PolicyScope::{self, Broker, GlobalTopic, Namespace, Topic};
use segue::replication::StartAt::{self, Earliest, Latest};
use serde_json::Value;

use super::place::Place;
use super::{create, orders, save};

const FORMAT_1: &str = include_str!("format-1.jsonl");

fn policies() -> [(PolicyScope, StartAt); 4] {
    [
        (Broker, Latest),
        (Namespace("tenant/ns".into()), Earliest),
        (Topic("orders".into()), Latest),
        (GlobalTopic("orders".into()), Earliest),
    ]
}

fn key_of(record: &str) -> String {
    let record: Value = serde_json::from_str(record).unwrap();
    record["key"].as_str().unwrap().to_owned()
}

/// A record with what is random in it blanked.
fn without_chance(record: &str) -> Value {
    let mut record: Value = serde_json::from_str(record).unwrap();
    for pointer in ["/crc32c", "/write", "/value/id", "/value/owner"] {
        if let Some(field) = record.pointer_mut(pointer) {
            *field = Value::Null;
        }
    }
    record
}

pub(super) async fn records_of_format_1_are_read(place: &Place) {
    for record in FORMAT_1.lines() {
        place.write(&key_of(record), &format!("{record}\n")).await;
    }
    let state = place.open().await;
    for (scope, start_at) in policies() {
        assert_eq!(state.start_policy(&scope).await.unwrap(), Some(start_at));
    }
    let mut cursor = state
        .claim_cursor(&orders(), "mirror")
        .await
        .unwrap()
        .unwrap();
    let saved = cursor.saved().clone();
    assert_eq!((saved.position, saved.origin), (Position::new(600, 3), 20));
    assert_eq!(saved.history.entries(), [(1, 0), (3, 500)]);
    assert_eq!(saved.id.to_string(), "outH6bJiQHyQjBtNMZ3DiQ");
    assert_eq!(state.cursors(None).await.unwrap(), [saved]);
    save(&mut cursor, 700).await.unwrap();
}

#[tokio::test]
async fn this_release_writes_format_1() {
    let place = Place::objects();
    let orders = orders();
    let state = place.open().await;
    let mut cursor = create(&state, "mirror", 20).await.unwrap();
    save(&mut cursor, 600).await.unwrap();
    create(&state, "removed", 0).await.unwrap();
    state.remove_cursor(orders.name(), "removed").await.unwrap();
    for (scope, start_at) in policies() {
        state.set_start_policy(&scope, start_at).await.unwrap();
    }
    for record in FORMAT_1.lines() {
        let written = place.read(&key_of(record)).await;
        assert_eq!(without_chance(&written), without_chance(record));
    }
}
