//! What only a folder can do wrong.

use std::fs;
use std::path::Path;

use segue::ErrorKind::{Conflict, Io, StoreNotFound};
use segue::Result;
use segue::replication::State;
use segue::storage::StoreOptions;
use tempfile::TempDir;

use super::{MIRROR_KEY, create, fails, orders, save, stored_offset};

async fn open(folder: &Path, create: bool) -> Result<State> {
    let options = StoreOptions::default().create(create);
    State::open(folder.to_str().unwrap(), &options).await
}

#[tokio::test]
async fn a_missing_folder_is_made_only_on_request() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("a/b");
    fails(open(&folder, false).await, StoreNotFound);
    let state = open(&folder, true).await.unwrap();
    create(&state, "mirror", 0).await.unwrap();
    assert!(folder.join(MIRROR_KEY).is_file());
}

#[tokio::test]
async fn a_folder_that_vanishes_does_not_read_as_empty() {
    let folder = TempDir::new().unwrap();
    let state = open(folder.path(), false).await.unwrap();
    let mut cursor = create(&state, "mirror", 0).await.unwrap();
    folder.close().unwrap();

    fails(state.cursor(&orders(), "mirror").await, StoreNotFound);
    fails(state.slowest_cursor(&orders()).await, StoreNotFound);
    fails(state.resolve_start(None, None).await, StoreNotFound);
    fails(save(&mut cursor, 10).await, StoreNotFound);
}

#[tokio::test]
async fn a_failed_write_leaves_the_old_value_and_the_owner() {
    let folder = TempDir::new().unwrap();
    let state = open(folder.path(), false).await.unwrap();
    let mut cursor = create(&state, "mirror", 10).await.unwrap();
    let draft = folder.path().join(MIRROR_KEY).with_file_name("+draft");
    fs::create_dir(&draft).unwrap();

    let message = fails(save(&mut cursor, 20).await, Io);
    assert!(message.contains("mirror.json"), "{message}");
    assert_eq!(stored_offset(&state, "mirror").await, Some(10));

    fs::remove_dir(&draft).unwrap();
    save(&mut cursor, 20).await.unwrap();
}

#[tokio::test]
async fn a_draft_left_by_a_crash_does_no_harm() {
    let folder = TempDir::new().unwrap();
    let state = open(folder.path(), false).await.unwrap();
    let mut cursor = create(&state, "mirror", 10).await.unwrap();
    let draft = folder.path().join(MIRROR_KEY).with_file_name("+draft");
    fs::write(draft, [b'x'; 4096]).unwrap();

    assert_eq!(state.cursors(None).await.unwrap().len(), 1);
    save(&mut cursor, 20).await.unwrap();
    assert_eq!(stored_offset(&state, "mirror").await, Some(20));
}

#[tokio::test]
async fn a_cursor_deleted_by_hand_is_not_brought_back() {
    let folder = TempDir::new().unwrap();
    let state = open(folder.path(), false).await.unwrap();
    let mut cursor = create(&state, "mirror", 10).await.unwrap();
    fs::remove_dir_all(folder.path().join("segue-state")).unwrap();

    fails(save(&mut cursor, 20).await, Conflict);
    assert_eq!(stored_offset(&state, "mirror").await, None);
}

#[tokio::test]
async fn a_key_prefix_applies_as_it_does_to_segments() {
    let folder = TempDir::new().unwrap();
    let options = StoreOptions::default().key_prefix("east/");
    let state = State::open(folder.path().to_str().unwrap(), &options).await;
    let state = state.unwrap();
    create(&state, "mirror", 0).await.unwrap();
    assert!(folder.path().join("east").join(MIRROR_KEY).is_file());
    assert_eq!(state.cursors(None).await.unwrap().len(), 1);
}
