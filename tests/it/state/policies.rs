//! Start policies, on any store.

use segue::ErrorKind::{InvalidInput, LimitExceeded};
use segue::replication::PolicyScope::{self, Broker, GlobalTopic, Namespace, Topic};
use segue::replication::StartAt::{self, Earliest, Latest};
use segue::replication::State;

use super::fails;
use super::place::Place;

/// Narrowest first.
fn levels() -> [PolicyScope; 4] {
    [
        Topic("orders".into()),
        GlobalTopic("orders".into()),
        Namespace("tenant/ns".into()),
        Broker,
    ]
}

async fn resolve(state: &State) -> (StartAt, Option<PolicyScope>) {
    let resolved = state.resolve_start(Some("tenant/ns"), Some("orders"));
    resolved.await.unwrap()
}

pub(super) async fn the_narrowest_level_decides_in_all_16_combinations(place: &Place) {
    let state = place.open().await;
    for combination in 0..16_u8 {
        for (winner, others) in [(Earliest, Latest), (Latest, Earliest)] {
            let mut decider = None;
            for (bit, scope) in levels().into_iter().enumerate() {
                if (combination >> bit) & 1 == 0 {
                    state.remove_start_policy(&scope).await.unwrap();
                    continue;
                }
                let start_at = if decider.is_none() { winner } else { others };
                state.set_start_policy(&scope, start_at).await.unwrap();
                decider = decider.or(Some(scope));
            }
            let expected = (if decider.is_some() { winner } else { Latest }, decider);
            assert_eq!(resolve(&state).await, expected, "{combination:04b}");
            let reloaded = place.open().await;
            assert_eq!(resolve(&reloaded).await, expected, "{combination:04b}");
        }
    }
}

pub(super) async fn a_policy_is_set_changed_and_removed(place: &Place) {
    let state = place.open().await;
    let other = place.open().await;
    for scope in levels() {
        assert_eq!(other.start_policy(&scope).await.unwrap(), None);
        assert!(!state.remove_start_policy(&scope).await.unwrap());
        for start_at in [Earliest, Latest] {
            state.set_start_policy(&scope, start_at).await.unwrap();
            assert_eq!(other.start_policy(&scope).await.unwrap(), Some(start_at));
        }
        let elsewhere = other.resolve_start(Some("other"), Some("audit"));
        assert_eq!(elsewhere.await.unwrap().1.is_some(), scope == Broker);
        assert!(state.remove_start_policy(&scope).await.unwrap());
        assert_eq!(resolve(&other).await, (Latest, None));
    }
}

pub(super) async fn any_label_is_a_namespace_of_its_own(place: &Place) {
    let state = place.open().await;
    let short = ["a/b", "a_b", "A/B", "a%2Fb", "..", "../broker", "/", "\0"];
    let long = ["é".repeat(512), "é".repeat(511)];
    for label in short.map(String::from).into_iter().chain(long) {
        let unset = state.resolve_start(Some(&label), None).await.unwrap();
        assert_eq!(unset, (Latest, None), "{label:?}");
        let scope = Namespace(label.clone());
        state.set_start_policy(&scope, Earliest).await.unwrap();
        let set = state.resolve_start(Some(&label), None).await.unwrap();
        assert_eq!(set, (Earliest, Some(scope)));
    }
    fails(state.resolve_start(Some(""), None).await, InvalidInput);
    let too_long = Namespace("x".repeat(1025));
    fails(state.start_policy(&too_long).await, LimitExceeded);
}

pub(super) async fn clusters_share_only_global_policies(place: &Place) {
    let east = place.open().await.with_cluster("east").unwrap();
    let west = place.open().await.with_cluster("west").unwrap();
    for scope in levels() {
        east.set_start_policy(&scope, Earliest).await.unwrap();
        let shared = matches!(scope, GlobalTopic(_)).then_some(Earliest);
        assert_eq!(west.start_policy(&scope).await.unwrap(), shared, "{scope}");
    }
    let [local, global, ..] = levels();
    east.set_start_policy(&local, Latest).await.unwrap();
    assert_eq!(resolve(&east).await, (Latest, Some(local)));
    assert_eq!(resolve(&west).await, (Earliest, Some(global)));
}

#[test]
fn the_words_are_accepted_in_any_letter_case() {
    for (word, start_at) in [("earliest", Earliest), ("latest", Latest)] {
        assert_eq!(start_at.to_string(), word);
        let mixed = word.replace('e', "E");
        for text in [word.to_owned(), word.to_uppercase(), mixed] {
            assert_eq!(text.parse::<StartAt>().unwrap(), start_at);
        }
    }
}

#[test]
fn an_unknown_word_is_refused_with_the_choices() {
    let message = fails("oldest".parse::<StartAt>(), InvalidInput);
    for word in ["oldest", "earliest", "latest"] {
        assert!(message.contains(word), "{message}");
    }
}
