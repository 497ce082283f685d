//! Durable cursors and start policies. One suite runs on every kind of store.

mod cursors;
mod damage;
mod faults;
mod folder;
mod namespaces;
mod place;
mod policies;
mod released;
mod together;

use segue::format::{EpochHistory, Position, Uuid};
use segue::replication::{Cursor, State};
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Result};

use crate::support::assert_fails;

/// Makes a test of each behaviour on a new `Place::$place()`.
macro_rules! run_on {
    ($place:ident: $($(#[$attribute:meta])* $module:ident::$behaviour:ident,)+) => {$(
        #[tokio::test]
        $(#[$attribute])*
        async fn $behaviour() {
            crate::state::$module::$behaviour(&crate::state::place::Place::$place()).await;
        }
    )+};
}

/// What holds on any store.
macro_rules! suite {
    ($place:ident $(, #[$attribute:meta])?) => {
        run_on! { $place:
            $(#[$attribute])? cursors::a_saved_cursor_survives_a_reload,
            $(#[$attribute])? cursors::a_cursor_that_was_never_saved_resumes_where_it_started,
            $(#[$attribute])? cursors::a_cursor_keeps_only_the_epochs_below_its_position,
            $(#[$attribute])? cursors::a_claim_fences_the_earlier_owner,
            $(#[$attribute])? cursors::one_of_many_racing_creators_wins,
            $(#[$attribute])? cursors::one_of_many_racing_claimants_can_save,
            $(#[$attribute])? cursors::a_removed_cursor_is_not_brought_back_by_its_owner,
            $(#[$attribute])? cursors::a_reset_fences_the_owner_and_starts_a_new_life,
            $(#[$attribute])? cursors::a_cursor_of_another_topic_id_is_refused_until_reset,
            $(#[$attribute])? cursors::cursors_are_listed_in_order_and_the_slowest_is_found,
            $(#[$attribute])? cursors::bad_names_and_positions_are_refused,
            $(#[$attribute])? cursors::the_longest_names_work,
            $(#[$attribute])? cursors::clusters_have_their_own_cursors,
            $(#[$attribute])? policies::the_narrowest_level_decides_in_all_16_combinations,
            $(#[$attribute])? policies::a_policy_is_set_changed_and_removed,
            $(#[$attribute])? policies::any_label_is_a_namespace_of_its_own,
            $(#[$attribute])? policies::clusters_share_only_global_policies,
        }
    };
}

/// What needs to reach the stored bytes.
macro_rules! damage_suite {
    ($place:ident $(, #[$attribute:meta])?) => {
        run_on! { $place:
            $(#[$attribute])? damage::a_damaged_cursor_is_an_error_until_reset_or_removed,
            $(#[$attribute])? damage::a_record_under_another_key_is_corrupt,
            $(#[$attribute])? damage::a_damaged_policy_is_never_passed_over,
            $(#[$attribute])? damage::a_newer_format_is_unsupported_and_left_alone,
            $(#[$attribute])? damage::an_oversized_record_is_refused,
            $(#[$attribute])? damage::stray_files_are_not_cursors,
            $(#[$attribute])? damage::state_stays_in_its_folder_and_is_no_topic,
            $(#[$attribute])? released::records_of_format_1_are_read,
        }
    };
}

mod in_memory {
    suite!(memory);
}

mod in_a_host_store {
    suite!(host_store);
}

mod in_a_folder {
    suite!(folder);
    damage_suite!(folder);
}

mod in_an_object_store {
    suite!(objects);
    damage_suite!(objects);
}

#[cfg(feature = "s3")]
mod on_localstack {
    suite!(localstack, #[ignore = "needs LocalStack: run localstack/test"]);
    damage_suite!(localstack, #[ignore = "needs LocalStack: run localstack/test"]);
}

#[cfg(feature = "s3")]
mod on_minio {
    suite!(minio, #[ignore = "needs MinIO: run localstack/test"]);
    damage_suite!(minio, #[ignore = "needs MinIO: run localstack/test"]);
}

#[cfg(all(feature = "s3", feature = "azure"))]
mod on_azurite {
    suite!(azurite, #[ignore = "needs Azurite: run localstack/test"]);
    damage_suite!(azurite, #[ignore = "needs Azurite: run localstack/test"]);
}

#[cfg(all(feature = "s3", feature = "gcs"))]
mod on_the_google_model {
    suite!(google_model);
    damage_suite!(google_model);
}

/// Where the cursor `mirror` on [`orders`] is kept.
const MIRROR_KEY: &str = "segue-state/clusters/default/cursors/orders/0/mirror.json";

const BROKER_KEY: &str = "segue-state/clusters/default/start-at/broker.json";

fn partition(topic_id: u128, topic: &str, number: i32) -> TopicIdPartition {
    TopicIdPartition::new(Uuid::from_u128(topic_id), topic, number).unwrap()
}

fn orders() -> TopicIdPartition {
    partition(1, "orders", 0)
}

fn history() -> EpochHistory {
    EpochHistory::new([(1, 0), (3, 500), (4, 900)]).unwrap()
}

fn at(offset: i64) -> Position {
    history().position_at(offset)
}

async fn create(state: &State, name: &str, offset: i64) -> Result<Cursor> {
    state
        .create_cursor(&orders(), name, at(offset), &history())
        .await
}

async fn save(cursor: &mut Cursor, offset: i64) -> Result<()> {
    cursor.save(at(offset), &history()).await
}

async fn reset(state: &State, name: &str, offset: i64) -> Result<()> {
    state
        .reset_cursor(&orders(), name, at(offset), &history())
        .await
}

async fn stored_offset(state: &State, name: &str) -> Option<i64> {
    let cursor = state.cursor(&orders(), name).await.unwrap();
    cursor.map(|cursor| cursor.position.offset)
}

/// Asserts the kind of a failure, and returns its message.
#[track_caller]
fn fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind) -> String {
    assert_fails(outcome, kind, "").to_string()
}
