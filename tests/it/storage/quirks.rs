//! Stores that differ from a polite S3 in one way each.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use object_store::local::LocalFileSystem;
use parking_lot::Mutex;
use segue::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
use segue::format::{EpochHistory, Position, Uuid};
use segue::replication::State;
use segue::storage::{Bucket, RemoteStorageManager, StoreOptions, TopicIdPartition};
use wiremock::MockServer;

use crate::support::relay::{Answer, Call, relay};
use crate::support::segments::{Layout, copy, keys, listed, partition, read_all, segment_of};
use crate::support::servers::s3::Model;
use crate::support::servers::{BUCKET, ModelS3, Scratch, aimed, minio, open_bucket};
use crate::support::{KIB, MIB, assert_fails, secs};

const TWO_PARTS: u64 = 5 * MIB + 1;

pub(super) struct Quirky {
    model: ModelS3,
    pub(super) server: MockServer,
}

impl Quirky {
    pub(super) async fn new(quirk: impl Fn(Call) -> Answer + Send + Sync + 'static) -> Self {
        let model = ModelS3::start();
        let server = relay(&model.endpoint(), quirk).await;
        Self { model, server }
    }

    async fn bucket(&self) -> Bucket {
        open_bucket(
            &self.server.uri(),
            StoreOptions::default().set("part_size", "5MiB"),
        )
        .await
    }

    async fn assert_segments_work(&self) {
        assert_segments_work(&self.bucket().await, &partition()).await;
        assert_eq!(
            keys(&LocalFileSystem::new_with_prefix(self.model.folder()).unwrap()).await,
            [""; 0]
        );
    }

    async fn state(&self) -> State {
        let options = aimed(&self.server.uri(), StoreOptions::default());
        State::open(&format!("s3://{BUCKET}"), &options)
            .await
            .unwrap()
    }

    async fn assert_cursors_work(&self) {
        let state = self.state().await;
        let history = EpochHistory::new([(0, 0)]).unwrap();
        let mut first = state
            .create_cursor(&partition(), "c", Position::at(0), &history)
            .await
            .unwrap();
        first.save(Position::at(1), &history).await.unwrap();
        let mut second = self
            .state()
            .await
            .claim_cursor(&partition(), "c")
            .await
            .unwrap()
            .unwrap();
        second.save(Position::at(2), &history).await.unwrap();
        assert_fails(
            first.save(Position::at(3), &history).await,
            segue::ErrorKind::Conflict,
            "",
        );
        assert_eq!(
            state
                .cursor(&partition(), "c")
                .await
                .unwrap()
                .unwrap()
                .position
                .offset,
            2
        );
    }

    /// What `check` finds missing.
    async fn lacks(&self) -> Vec<&'static str> {
        let found = self.bucket().await.check().await.into_iter();
        found
            .filter_map(|found| found.problem.map(|_| found.name))
            .collect()
    }
}

/// Uploads a segment of one part and one of two, and lists, reads and deletes them.
pub(super) async fn assert_segments_work(bucket: &Bucket, partition: &TopicIdPartition) {
    let log = [
        segment_of(partition, 0, KIB),
        segment_of(partition, 1, TWO_PARTS),
    ];
    for segment in &log {
        copy(bucket, segment).await.unwrap();
    }
    assert_eq!(listed(bucket, partition).await.unwrap().segments, log);
    for segment in &log {
        read_all(bucket, segment).await.unwrap();
        bucket.delete_log_segment_data(segment).await.unwrap();
    }
    let left = listed(bucket, partition).await.unwrap();
    assert!(left.segments.is_empty() && left.orphans.is_empty());
}

fn object_lock(call: Call) -> Answer {
    match (call.is("PUT", ""), call.headers.contains_key("content-md5")) {
        (true, false) => Answer::refusal(
            400,
            "InvalidRequest",
            "Object Lock needs Content-MD5 or a checksum header",
        ),
        (_, true) if !call.headers["authorization"].contains("content-md5") => {
            Answer::refusal(403, "AccessDenied", "A header is not signed")
        }
        _ => call.forward(),
    }
}

#[tokio::test]
async fn a_bucket_under_object_lock_gets_its_checksums() {
    let store = Quirky::new(object_lock).await;
    store.assert_segments_work().await;
    store.assert_cursors_work().await;
}

#[tokio::test]
#[ignore = "needs MinIO: run localstack/test"]
async fn minio_accepts_those_checksums_and_their_signatures() {
    let server = relay(&minio(), object_lock).await;
    let scratch = Scratch::minio();
    let options = scratch
        .aim(StoreOptions::default().set("part_size", "5MiB"))
        .endpoint(server.uri());
    assert_segments_work(
        &Bucket::open(&scratch.url(), &options).await.unwrap(),
        &partition(),
    )
    .await;
}

#[tokio::test]
async fn a_refused_bulk_delete_is_done_key_by_key() {
    for (status, code) in [
        (501, "NotImplemented"),
        (400, "InvalidRequest"),
        (404, "NoSuchKey"),
        (405, ""),
    ] {
        let store = Quirky::new(move |call| {
            if call.is("POST", "?delete") {
                Answer::refusal(status, code, "")
            } else {
                call.forward()
            }
        });
        store.await.assert_segments_work().await;
    }
}

#[tokio::test]
async fn a_key_that_fails_in_a_bulk_delete_is_retried_or_reported() {
    let failing = |code: &'static str| {
        let calls = AtomicU32::new(0);
        Quirky::new(move |call| {
            if call.is("POST", "?delete") && calls.fetch_add(1, Relaxed) == 0 {
                Answer::new(
                    200,
                    format!(
                        "<DeleteResult><Error><Key>k</Key><Code>{code}</Code></Error></DeleteResult>"
                    ),
                )
            } else {
                call.forward()
            }
        })
    };
    failing("InternalError").await.assert_segments_work().await;

    let store = failing("AccessDenied").await;
    let segment = Layout::Kafka.segment(0, KIB);
    let outcome = store.bucket().await.delete_log_segment_data(&segment).await;
    assert_fails(outcome, PermissionDenied, "AccessDenied");
}

#[tokio::test]
async fn a_range_of_a_whole_object_may_be_answered_with_200() {
    let store = Quirky::new(|call| {
        let answer = call.forward();
        let whole = format!(
            "bytes 0-{}/{}",
            answer.body.len().saturating_sub(1),
            answer.body.len()
        );
        if answer.headers.get("content-range") == Some(&whole) {
            Answer {
                status: 200,
                ..answer.without("content-range")
            }
        } else {
            answer
        }
    });
    store.await.assert_segments_work().await;
}

#[tokio::test]
async fn segments_need_no_etag_date_or_length() {
    let store = Quirky::new(|call| {
        let mut answer = call.forward().without("etag").without("last-modified");
        if answer.body.starts_with(b"<?xml") {
            answer.body = String::from_utf8(answer.body)
                .unwrap()
                .replace("ETag>", "Other>")
                .into();
        }
        if answer.body.is_empty() {
            answer
        } else {
            answer.with("transfer-encoding", "chunked")
        }
    });
    let store = store.await;
    store.assert_segments_work().await;
    let history = EpochHistory::default();
    let created = store
        .state()
        .await
        .create_cursor(&partition(), "c", Position::at(0), &history)
        .await;
    assert_fails(created, Unsupported, "no ETags");
}

#[tokio::test]
async fn cursors_work_if_a_put_has_no_etag_or_conditions_have_no_quotes() {
    let silent = Quirky::new(|call| {
        if call.is("PUT", "") {
            call.forward().without("etag").with("x-amz-version-id", "v")
        } else {
            call.forward()
        }
    });
    silent.await.assert_cursors_work().await;

    let ceph = Quirky::new(|mut call| {
        call.headers
            .entry("if-match".into())
            .and_modify(|tag| *tag = format!("\"{tag}\""));
        call.forward()
    });
    ceph.await.assert_cursors_work().await;
}

#[tokio::test]
async fn every_operation_is_retried_after_a_passing_refusal() {
    for (status, code) in [
        (400, "RequestTimeout"),
        (400, "KMS.ThrottlingException"),
        (409, "OperationAborted"),
        (502, ""),
    ] {
        let seen = Mutex::new(HashSet::new());
        let store = Quirky::new(move |call| {
            let asked = ["uploads", "uploadId", "delete", "list-type", ".json"]
                .map(|words| call.target.contains(words));
            if seen.lock().insert((call.method.clone(), asked)) {
                Answer::refusal(status, code, "")
            } else {
                call.forward()
            }
        });
        let store = store.await;
        store.assert_segments_work().await;
        store.assert_cursors_work().await;
    }
}

#[tokio::test]
async fn a_redirect_names_the_region_and_is_not_followed() {
    let other = MockServer::builder().start().await;
    for status in [301, 307] {
        let location = other.uri();
        let store = Quirky::new(move |_| {
            Answer::new(status, "")
                .with("x-amz-bucket-region", "eu-north-1")
                .with("location", &location)
        });
        let store = store.await;
        assert_fails(
            store.bucket().await.partitions(None).await,
            InvalidInput,
            "the bucket is in eu-north-1",
        );
    }
    assert!(other.received_requests().await.unwrap().is_empty());
}

#[tokio::test]
async fn an_error_gives_its_own_advice_and_the_request_id() {
    for (status, code, words) in [
        (403, "InvalidObjectState", "archived"),
        (403, "RequestTimeTooSkewed", "clock"),
        (400, "KMS.DisabledException", "KMS key is disabled"),
    ] {
        let store =
            Quirky::new(move |_| Answer::refusal(status, code, "").with("x-amz-request-id", "R1"))
                .await;
        let outcome = read_all(&store.bucket().await, &Layout::Plain.segment(0, KIB)).await;
        let error = assert_fails(outcome, PermissionDenied, words);
        assert!(error.to_string().contains("request id R1"), "{error}");
    }
}

#[tokio::test]
async fn a_topic_may_be_named_like_an_error() {
    let store = Quirky::new(|call| {
        let key = call.target.clone();
        let completes = call.is("POST", "uploadId");
        let mut answer = call.forward();
        if completes {
            let echo = format!("<Key>{key}</Key><ETag>");
            answer.body = String::from_utf8(answer.body)
                .unwrap()
                .replace("<ETag>", &echo)
                .into();
        }
        answer
    });
    let store = store.await;
    for topic in ["SlowDown", "InternalError"] {
        let partition = TopicIdPartition::new(Uuid::random(), topic, 0).unwrap();
        assert_segments_work(&store.bucket().await, &partition).await;
    }
}

#[tokio::test]
async fn a_check_names_what_a_store_lacks() {
    for (header, missing) in [
        ("range", "ranges"),
        ("if-match", "conditional writes"),
        ("if-none-match", "conditional writes"),
    ] {
        let store = Quirky::new(move |mut call| {
            call.headers.remove(header);
            call.forward()
        });
        assert_eq!(store.await.lacks().await, [missing]);
    }
    for (method, words, missing) in [
        ("PUT", "", "writes"),
        ("GET", "list-type", "listing"),
        ("GET", "/none", "missing keys"),
        ("POST", "uploads", "multipart uploads"),
        ("POST", "?delete", "deletes"),
    ] {
        let store = Quirky::new(move |call| {
            if call.is(method, words) {
                Answer::refusal(403, "AccessDenied", "")
            } else {
                call.forward()
            }
        });
        assert_eq!(store.await.lacks().await, [missing]);
    }
}

#[tokio::test]
#[ignore = "takes over a minute: run localstack/test"]
async fn uploads_that_are_moving_finish() {
    let uplink = async {
        let server = ModelS3::start();
        server.set_model(Model {
            link_mib_per_s: Some(200.0 / 1024.0),
            slice_kib: 16,
            ..Model::instant()
        });
        let bucket = server.bucket().await;
        copy(&bucket, &Layout::Plain.segment(0, 12 * MIB))
            .await
            .unwrap();
        assert_eq!(bucket.stats().failed_requests, 0);
    };
    let completion = async {
        let completions = Arc::new(AtomicU32::new(0));
        let counted = completions.clone();
        let store = Quirky::new(move |call| {
            if call.is("POST", "uploadId") {
                counted.fetch_add(1, Relaxed);
                Answer {
                    delay: secs(66),
                    ..call.forward()
                }
            } else {
                call.forward()
            }
        });
        store.await.assert_segments_work().await;
        assert_eq!(completions.load(Relaxed), 1);
    };
    tokio::join!(uplink, completion);
}

#[tokio::test]
async fn an_object_that_is_absent_twice_gives_the_same_error_twice() {
    let requests = AtomicU32::new(0);
    let store = Quirky::new(move |_| {
        let id = ["R1", "R2"][requests.fetch_add(1, Relaxed) as usize % 2];
        Answer::refusal(404, "NoSuchKey", "").with("x-amz-request-id", id)
    });
    let store = store.await;
    let bucket = store.bucket().await;
    let segment = Layout::Plain.segment(0, KIB);
    let read = async || read_all(&bucket, &segment).await.unwrap_err().to_string();

    let first = read().await;

    assert!(first.contains(segment.plain_key().unwrap()), "{first}");
    assert_eq!(read().await, first);
}
