//! Busy cursors share writes, and are fenced as exactly as lone ones.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use segue::ErrorKind;
use segue::format::{EpochHistory, Position, Uuid};
use segue::replication::{Cursor, State};
use segue::storage::{StoreOptions, TopicIdPartition};
use tokio::time::{sleep, timeout};

use crate::buffer::seeds::{Run, run_seeds};
use crate::log::harness::history;
use crate::support::segments::{delete_object, keys, put_object};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, ms, secs};

const NAME: &str = "mirror";

fn process(store: &TestStore) -> State {
    State::from_store(Arc::new(store.clone()), &StoreOptions::default()).unwrap()
}

fn id(number: usize) -> TopicIdPartition {
    TopicIdPartition::new(Uuid::from_u128(1), "orders", number as i32).unwrap()
}

fn epochs() -> EpochHistory {
    history(&[(0, 0)])
}

async fn save_all(cursors: &mut [Cursor], offset: i64) {
    let epochs = epochs();
    let saves = cursors
        .iter_mut()
        .map(|cursor| cursor.save_together(Position::at(offset), &epochs));
    try_join_all(saves).await.unwrap();
}

/// Cursors at offset 10, of which all but the first few are in a group.
async fn busy(store: &TestStore, count: usize) -> Vec<Cursor> {
    let state = process(store);
    let mut cursors = Vec::new();
    for number in 0..count {
        cursors.push(
            state
                .create_cursor(&id(number), NAME, Position::at(1), &epochs())
                .await
                .unwrap(),
        );
    }
    for offset in [8, 9, 10] {
        save_all(&mut cursors, offset).await;
    }
    cursors
}

async fn offset_of(store: &TestStore, number: usize) -> segue::Result<i64> {
    Ok(process(store)
        .cursor(&id(number), NAME)
        .await?
        .unwrap()
        .position
        .offset)
}

#[tokio::test(start_paused = true)]
async fn a_thousand_busy_cursors_make_few_writes_and_idle_ones_none() {
    let store = TestStore::default().with_first_byte(ms(30));
    let mut cursors = busy(&store, 1000).await;
    let before = store.count(Operation::Put);
    for offset in 11..16 {
        tokio::join!(save_all(&mut cursors, offset), sleep(secs(1)));
    }
    assert!(store.count(Operation::Put) - before < 5 * 50);
    let requests = store.requests().len();
    sleep(secs(600)).await;
    assert_eq!(store.requests().len(), requests);
    assert_eq!(offset_of(&store, 999).await.unwrap(), 15);
}

#[tokio::test(start_paused = true)]
async fn a_save_that_is_no_longer_polled_holds_up_no_other_of_its_group() {
    let store = TestStore::default().with_first_byte(ms(30));
    let mut cursors = busy(&store, 40).await;
    let (others, last) = cursors.split_at_mut(39);
    let mut paused = Box::pin(save_all(last, 11));
    assert!(timeout(ms(1), &mut paused).await.is_err());

    let saved = timeout(secs(3600), save_all(others, 12)).await;

    saved.expect("the saves are stuck");
    paused.await;
    assert_eq!(offset_of(&store, 38).await.unwrap(), 12);
    assert_eq!(offset_of(&store, 39).await.unwrap(), 11);
}

#[tokio::test(start_paused = true)]
async fn a_claim_a_reset_or_a_removal_fences_one_member_and_no_other() {
    let store = TestStore::default();
    let mut cursors = busy(&store, 40).await;
    let other = process(&store);
    let start = Position::at(0);
    let claimed = other.claim_cursor(&id(39), NAME).await.unwrap().unwrap();
    assert_eq!(claimed.saved().position.offset, 10);
    other
        .reset_cursor(&id(38), NAME, start, &epochs())
        .await
        .unwrap();
    other.remove_cursor(id(37).name(), NAME).await.unwrap();
    // Its own record no longer says which group it is in.
    let all = keys(&store.objects()).await;
    let record = all.iter().find(|key| key.contains("/36/")).unwrap();
    put_object(&store.objects(), record, b"damaged".to_vec()).await;
    other
        .reset_cursor(&id(36), NAME, start, &epochs())
        .await
        .unwrap();

    for mut fenced in cursors.split_off(36) {
        for _ in 0..2 {
            let saved = fenced.save_together(Position::at(20), &epochs()).await;
            assert_fails(saved, ErrorKind::Conflict, "someone else");
        }
    }
    save_all(&mut cursors, 20).await;
    for (number, offset) in [(39, 10), (38, 0), (36, 0), (35, 20)] {
        assert_eq!(offset_of(&store, number).await.unwrap(), offset);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_or_damaged_group_is_an_error_until_its_owner_saves_again() {
    for lost in [true, false] {
        let store = TestStore::default();
        let mut cursors = busy(&store, 40).await;
        for group in keys(&store.objects())
            .await
            .iter()
            .filter(|key| key.contains("/groups/"))
        {
            if lost {
                delete_object(&store.objects(), group).await
            } else {
                put_object(&store.objects(), group, b"damaged".to_vec()).await
            }
        }
        assert_fails(offset_of(&store, 39).await, ErrorKind::Corrupt, "groups");
        let claim = process(&store).claim_cursor(&id(39), NAME).await;
        assert_fails(claim, ErrorKind::Corrupt, "groups");

        save_all(&mut cursors, 20).await;
        assert_eq!(offset_of(&store, 39).await.unwrap(), 20);
    }
}

#[test]
fn a_claim_finds_every_save_that_succeeded_and_none_succeeds_after_it() {
    run_seeds("state::together", 20, &["fenced", "dropped"], race);
}

async fn race(run: Arc<Run>) {
    let store = TestStore::default();
    let mut cursors = busy(&store, 30).await;
    let own = run.clone();
    store.set_rule(move |_| match own.pick(0..20) {
        0 => Fault::LostReply,
        1 => Fault::Error,
        _ => Fault::Delay(ms(own.pick(0..200))),
    });
    let run = &run;
    let store = &store;
    let races = cursors
        .iter_mut()
        .enumerate()
        .map(|(number, cursor)| async move {
            let owner = async {
                let mut saved = 10;
                for offset in 11.. {
                    // A new epoch every few offsets, which only the cursor's own record can hold.
                    let epochs =
                        EpochHistory::new((0..=offset / 14).map(|n| (n as i32, 14 * n))).unwrap();
                    let save = cursor.save_together(Position::at(offset), &epochs);
                    match tokio::time::timeout(ms(run.pick(100..4000)), save).await {
                        Ok(Ok(())) => saved = offset,
                        Ok(Err(error)) if error.kind() == ErrorKind::Conflict => break,
                        Ok(Err(error)) => panic!("{error}"),
                        Err(_) => run.note("dropped", offset),
                    }
                }
                run.note("fenced", saved);
                saved
            };
            let claimant = async {
                run.nap(15_000).await;
                let claimed = process(store).claim_cursor(&id(number), NAME).await;
                claimed.unwrap().unwrap().saved().clone()
            };
            let (saved, claimed) = tokio::join!(owner, claimant);
            let offset = claimed.position.offset;
            assert!(
                offset >= saved,
                "cursor {number} was saved at {saved} and claimed at {offset}"
            );
            assert_eq!(
                claimed.history.latest_epoch(),
                Some(((offset - 1) / 14) as i32)
            );
            assert_eq!(offset_of(store, number).await.unwrap(), offset);
        });
    join_all(races).await;
}
