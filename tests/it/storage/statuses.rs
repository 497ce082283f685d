//! What each of S3's answers comes to mean, through the real HTTP client.

use std::error::Error as _;

use segue::ErrorKind::{
    self, Corrupt, InvalidRange, NotFound, PermissionDenied, StoreNotFound, Throttled, Unavailable,
    Unreachable, Unsupported,
};
use segue::storage::{Bucket, IndexType, RemoteStorageManager, StoreOptions};
use wiremock::matchers::any;
use wiremock::{Mock, MockServer, Respond, ResponseTemplate};

use crate::support::metrics::Logs;
use crate::support::segments::{Layout, Segment, content, copy, listed, partition, read_all};
use crate::support::servers::{BUCKET, ClosedPort, open_bucket, ranges_of};
use crate::support::{assert_fails, secs};

const SIZE: u64 = 4000;

/// S3 echoes the request, session token and all, in the body of some errors.
const SECRET: &str = "the-session-token";

fn segment() -> Segment {
    Layout::Plain.segment(0, SIZE)
}

fn refusal(status: u16, code: &str) -> ResponseTemplate {
    ResponseTemplate::new(status).set_body_string(format!(
        "<Error><Code>{code}</Code><Message>As the store puts it</Message>\
         <CanonicalRequest>x-amz-security-token:{SECRET}</CanonicalRequest></Error>"
    ))
}

async fn answering(answer: impl Respond + 'static) -> MockServer {
    // Not one from the pool, which a late request of another test could reach.
    let server = MockServer::builder().start().await;
    Mock::given(any()).respond_with(answer).mount(&server).await;
    server
}

async fn patient(server: &MockServer) -> Bucket {
    open_bucket(&server.uri(), StoreOptions::default()).await
}

/// For tests that wait for the deadline.
async fn impatient(endpoint: &str) -> Bucket {
    open_bucket(endpoint, StoreOptions::default().deadline(secs(1))).await
}

async fn requests(server: &MockServer) -> usize {
    server.received_requests().await.unwrap().len()
}

async fn assert_fails_at_once(answer: ResponseTemplate, kind: ErrorKind, words: &str) {
    let server = answering(answer).await;
    let outcome = read_all(&patient(&server).await, &segment()).await;
    assert!(!assert_fails(outcome, kind, words).is_retryable());
    assert_eq!(requests(&server).await, 1);
}

async fn assert_fails_after_retries(answer: impl Respond + 'static, kind: ErrorKind, words: &str) {
    let server = answering(answer).await;
    let bucket = impatient(&server.uri()).await;
    let outcome = read_all(&bucket, &segment()).await;
    assert!(assert_fails(outcome, kind, words).is_retryable());
    // Any more would be object_store's own retries.
    assert!((2..=bucket.stats().requests).contains(&(requests(&server).await as u64)));
}

#[tokio::test]
async fn a_403_is_permission_denied() {
    let words = "check the credentials and their permissions (HTTP 403, AccessDenied, As the store";
    assert_fails_at_once(refusal(403, "AccessDenied"), PermissionDenied, words).await;
}

#[tokio::test]
async fn a_404_names_the_missing_object() {
    let words = format!("s3://{BUCKET}/plain/000000.log: no such object");
    assert_fails_at_once(refusal(404, "NoSuchKey"), NotFound, &words).await;
}

#[tokio::test]
async fn a_missing_bucket_is_never_a_missing_segment_or_an_empty_store() {
    let server = answering(refusal(404, "NoSuchBucket")).await;
    let bucket = patient(&server).await;
    let segment = Layout::Kafka.segment(0, SIZE);
    for outcome in [
        read_all(&bucket, &segment).await,
        bucket
            .fetch_index(&segment, IndexType::Transaction)
            .await
            .map(drop),
        copy(&bucket, &segment).await,
        bucket.delete_log_segment_data(&segment).await,
        bucket.partitions(None).await.map(drop),
        listed(&bucket, &partition()).await.map(drop),
    ] {
        assert_fails(
            outcome,
            StoreNotFound,
            &format!("s3://{BUCKET}: the bucket does not exist"),
        );
    }
}

#[tokio::test]
async fn a_416_means_that_the_object_is_shorter_than_its_metadata() {
    assert_fails_at_once(
        refusal(416, "InvalidRange"),
        Corrupt,
        "shorter than its metadata",
    )
    .await;
}

#[tokio::test]
async fn a_200_in_answer_to_part_of_an_object_is_not_served() {
    let whole = ResponseTemplate::new(200).set_body_bytes(content(&segment(), 0..SIZE).to_vec());
    let server = answering(whole).await;
    let bucket = patient(&server).await;
    for (start, end) in [(1, None), (0, Some(SIZE - 2))] {
        assert_fails(
            bucket.fetch_range(&segment(), start, end).await,
            Unsupported,
            "ignored a byte range",
        );
    }
    assert_eq!(requests(&server).await, 2);
}

#[tokio::test]
async fn a_lasting_500_is_unavailable() {
    assert_fails_after_retries(refusal(500, "InternalError"), Unavailable, "HTTP 500").await;
}

#[tokio::test]
async fn a_lasting_503_is_throttled() {
    assert_fails_after_retries(refusal(503, "SlowDown"), Throttled, "HTTP 503, SlowDown").await;
}

#[tokio::test]
async fn a_passing_500_or_503_is_not_seen() {
    let server = answering(ranges_of(&segment(), SIZE)).await;
    for answer in [refusal(500, "InternalError"), refusal(503, "SlowDown")] {
        let once = Mock::given(any()).respond_with(answer).up_to_n_times(1);
        once.with_priority(1).mount(&server).await;
    }
    let bucket = patient(&server).await;
    read_all(&bucket, &segment()).await.unwrap();
    assert_eq!(
        (requests(&server).await, bucket.stats().failed_requests),
        (3, 2)
    );
}

#[tokio::test]
async fn a_well_framed_short_body_is_resumed() {
    let server = answering(ranges_of(&segment(), 1500)).await;
    read_all(&patient(&server).await, &segment()).await.unwrap();
    let received = server.received_requests().await.unwrap();
    let ranges: Vec<_> = received
        .iter()
        .map(|r| r.headers["range"].to_str().unwrap())
        .collect();
    assert_eq!(
        ranges,
        ["bytes=0-3999", "bytes=1500-3999", "bytes=3000-3999"]
    );
}

#[tokio::test]
async fn a_body_that_stays_short_is_an_error_and_not_an_end() {
    assert_fails_after_retries(ranges_of(&segment(), 0), Unavailable, "too short").await;
}

#[tokio::test]
async fn an_unreachable_endpoint_is_named() {
    let port = ClosedPort::bind();
    let outcome = read_all(&impatient(&port.endpoint()).await, &segment()).await;
    let words = format!("cannot connect to {}", port.endpoint());
    assert!(assert_fails(outcome, Unreachable, &words).is_retryable());
}

#[tokio::test]
async fn a_wrong_range_is_refused_without_a_request() {
    let server = answering(ranges_of(&segment(), SIZE)).await;
    let outcome = patient(&server)
        .await
        .fetch_range(&segment(), SIZE, None)
        .await;
    assert_fails(
        outcome,
        InvalidRange,
        "starts at 4000, but the segment has 4000 bytes",
    );
    assert_eq!(requests(&server).await, 0);
}

#[tokio::test]
async fn a_secret_in_an_error_body_reaches_no_error_and_no_log() {
    let logs = Logs::capture();
    let server = answering(refusal(403, "SignatureDoesNotMatch")).await;
    let retried = Mock::given(any()).respond_with(refusal(500, "InternalError"));
    retried
        .up_to_n_times(1)
        .with_priority(1)
        .mount(&server)
        .await;
    let bucket = patient(&server).await;
    let segment = segment();
    for outcome in [
        read_all(&bucket, &segment).await,
        copy(&bucket, &segment).await,
        bucket.delete_log_segment_data(&segment).await,
        bucket.partitions(None).await.map(drop),
        listed(&bucket, &partition()).await.map(drop),
    ] {
        let error = assert_fails(outcome, PermissionDenied, "SignatureDoesNotMatch");
        let shown = format!("{error} {error:?} {:?} {bucket:?}", error.source());
        assert!(!shown.contains(SECRET), "{shown}");
    }
    let log = logs.text();
    assert!(
        log.contains("InternalError") && !log.contains(SECRET),
        "{log}"
    );
}
