//! Keys as people have them: several, halves, wrong ones, and files that an editor has saved.

use std::sync::Arc;

use segue::ErrorKind::{InvalidInput, PermissionDenied};
use segue::object_store::memory::InMemory;
use segue::storage::{Bucket, IndexType, RemoteStorageManager};

use super::*;
use crate::support::assert_fails;
use crate::support::metrics::Logs;
use crate::support::segments::{Layout, copy, listed, read_all};
use crate::support::store::TestStore;

fn public(id: &str, pair: usize) -> EncryptionKey {
    EncryptionKey::from_pem(id, &PAIRS[pair].1).unwrap()
}

#[tokio::test]
async fn a_public_key_writes_and_a_key_that_cannot_read_is_named() {
    let logs = Logs::capture();
    let store = TestStore::default();
    let none = StoreOptions::default();
    let segment = Layout::Kafka.segment(0, KIB);
    let writer = none.clone().key(public("a", 0)).encrypt_with("a");
    copy(&store.bucket_with(&writer), &segment).await.unwrap();

    let mut shown = String::new();
    for (options, words) in [
        (none.clone(), "key \"a\" was not given"),
        (none.clone().key(private("b", 0)), "key \"a\" was not given"),
        (writer.clone(), "only the public half"),
        (none.key(private("a", 1)), "does not open it"),
    ] {
        let bucket = store.bucket_with(&options);
        assert_fails(
            bucket.fetch_index(&segment, IndexType::Transaction).await,
            PermissionDenied,
            words,
        );
        let error = assert_fails(read_all(&bucket, &segment).await, PermissionDenied, words);
        assert_eq!(
            listed(&bucket, segment.partition()).await.unwrap().segments,
            std::slice::from_ref(&segment)
        );
        shown += &format!("{error:?} {options:?} {bucket:?} {}", logs.text());
    }
    assert!(
        shown.contains("EncryptionKey(\"a\")")
            && !shown.contains(PAIRS[1].0.lines().nth(5).unwrap())
    );
    read_all(&store.bucket_with(&writer.key(private("a", 0))), &segment)
        .await
        .unwrap();
}

#[test]
fn keys_that_contradict_each_other_are_refused() {
    for (options, words) in [
        (reader().key(public("a", 1)), "two different keys"),
        (reader().encrypt_with("b"), "\"b\", which was not given"),
        (both().chunk_size(1), "chunk size must be"),
    ] {
        assert_fails(
            Bucket::from_store(Arc::new(InMemory::new()), &options),
            InvalidInput,
            words,
        );
    }
}

#[test]
fn a_key_file_is_read_however_it_was_saved() {
    let (pem, half) = &PAIRS[0];
    let lines = Vec::from_iter(pem.lines());
    let unwrapped = format!(
        "{}\n{}\n{}",
        lines[0],
        lines[1..lines.len() - 1].concat(),
        lines[lines.len() - 1]
    );
    for text in [
        pem.replace('\n', "\r\n"),
        format!("\u{feff}{pem}"),
        format!("Bag Attributes\n    friendlyName: kafka\n\n{pem}\n\n"),
        format!("{half}{pem}"),
        unwrapped,
    ] {
        let options = StoreOptions::default().key(EncryptionKey::from_pem("a", text).unwrap());
        Bucket::from_store(Arc::new(InMemory::new()), &options.key(public("a", 0))).unwrap();
    }
    let elliptic = KeyPair::generate().unwrap().serialize_pem();
    for (id, text, words) in [
        ("a", String::new(), "no key in PEM form"),
        (
            "a",
            pem.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY"),
            "passphrase",
        ),
        ("a", elliptic, "no RSA key"),
        ("a:b", pem.clone(), "colon"),
    ] {
        assert_fails(EncryptionKey::from_pem(id, text), InvalidInput, words);
    }
}

#[tokio::test]
async fn a_pkcs_8_key_under_the_label_of_pkcs_1_loads() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, KIB);
    copy(&store.bucket_with(&encrypted()), &segment)
        .await
        .unwrap();
    let relabelled = PAIRS[0].0.replace(" PRIVATE KEY", " RSA PRIVATE KEY");
    let options = StoreOptions::default().key(EncryptionKey::from_pem("a", relabelled).unwrap());
    read_all(&store.bucket_with(&options), &segment)
        .await
        .unwrap();
}
