//! Credentials and endpoints from the AWS settings.
//!
//! Each test runs twice: as the parent, which sets up a server and the settings, and as the child
//! that has those settings and makes the requests.

use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use futures::future::try_join_all;
use segue::ErrorKind::PermissionDenied;
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{Bucket, RemoteStorageManager, StoreOptions};
use tokio::time::timeout;
use wiremock::matchers::{any, header_regex};
use wiremock::{Mock, MockServer, ResponseTemplate};

use crate::support::metrics::Logs;
use crate::support::segments::{
    Layout, Segment, assert_content, copy, listed, partition, read, read_all,
};
use crate::support::servers::{
    BUCKET, REGION, Rerun, Scratch, assert_confined, localstack, localstack_log, minio,
    open_bucket, ranges_of, until,
};
use crate::support::{KIB, MIB, assert_fails, secs};

const HOUR: Duration = secs(3600);
const SECRET: &str = "the-secret-key";
const TOKEN: &str = "the-session-token";
const MINIO_USER: &str = "segue-test";

fn segment() -> Segment {
    Layout::Plain.segment(0, MIB)
}

async fn serve_segment() -> MockServer {
    // Not one from the pool, which a late request of another test could reach.
    let server = MockServer::builder().start().await;
    Mock::given(any())
        .respond_with(ranges_of(&segment(), MIB))
        .mount(&server)
        .await;
    server
}

/// The access keys that signed the server's requests, each once.
async fn keys_seen(server: &MockServer) -> Vec<String> {
    let mut keys = Vec::new();
    for request in server.received_requests().await.unwrap() {
        let header = request.headers["authorization"].to_str().unwrap();
        let (_, scope) = header.split_once("Credential=").unwrap();
        keys.push(scope.split_once('/').unwrap().0.to_owned());
    }
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// A child whose `credential_process` gives `key1`, `key2` and so on, each good for about an hour,
/// and fails once it has given `most`.
fn with_process(server: &MockServer, most: u32) -> Rerun {
    let rerun = Rerun::new(&server.uri());
    let expiry = DateTime::<Utc>::from(SystemTime::now() + HOUR).to_rfc3339();
    let script = format!(
        r#"echo >>"$HOME/calls"
        n=$(($(wc -l <"$HOME/calls")))
        [ "$n" -le {most} ] || exit 1
        echo '{{"Version": 1, "AccessKeyId": "key'$n'", "SecretAccessKey": "{SECRET}",'
        echo '"SessionToken": "{TOKEN}", "Expiration": "{expiry}"}}'"#
    );
    fs::write(rerun.home().join("keys.sh"), script).unwrap();
    rerun.config("[default]\ncredential_process = sh \"$HOME/keys.sh\"\n")
}

/// Moves tokio's clock on, which is the one that ages credentials, and lets it run again for the
/// sake of real sockets.
pub(super) async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(!text.contains(SECRET) && !text.contains(TOKEN), "{text}");
}

#[tokio::test]
async fn keys_rotate_in_the_middle_of_a_long_read() {
    let Some(endpoint) = Rerun::endpoint() else {
        let server = serve_segment().await;
        with_process(&server, 3).run().await;
        assert_eq!(keys_seen(&server).await, ["key1", "key2", "key3"]);
        return;
    };
    let logs = Logs::capture();
    let segment = segment();
    // Requests are in flight when the clock jumps, and the small budget keeps more of them coming.
    let bucket = open_bucket(&endpoint, StoreOptions::default().deadline(3 * HOUR)).await;
    let options = PrefetchOptions::default().memory(128 * KIB);
    let prefetcher = Prefetcher::new(Arc::new(bucket.clone()), &options).unwrap();
    let mut stream = prefetcher.fetch_range(&segment, 0, None).await.unwrap();
    let mut position = 0;
    let mut rotations = vec![640 * KIB, 320 * KIB];
    while let Some(piece) = stream.try_next().await.unwrap() {
        assert_content(&segment, position, &piece);
        position += piece.len() as u64;
        if rotations.pop_if(|at| *at <= position).is_some() {
            skip(2 * HOUR).await;
        }
    }
    assert_eq!(position, segment.size());
    assert_no_secret(&format!("{bucket:?} {prefetcher:?} {}", logs.text()));
}

#[tokio::test]
async fn a_rotated_credentials_file_is_picked_up_after_five_minutes() {
    let Some(endpoint) = Rerun::endpoint() else {
        let server = serve_segment().await;
        Mock::given(header_regex("authorization", "Credential=revoked/"))
            .respond_with(ResponseTemplate::new(403))
            .with_priority(1)
            .mount(&server)
            .await;
        Rerun::new(&server.uri()).run().await;
        assert_eq!(keys_seen(&server).await, ["revoked", "rotated"]);
        return;
    };
    let write_key = |id: &str| {
        let text =
            format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = {SECRET}\n");
        fs::write(env::var("AWS_SHARED_CREDENTIALS_FILE").unwrap(), text).unwrap();
    };
    write_key("revoked");
    let bucket = open_bucket(&endpoint, StoreOptions::default()).await;
    assert_fails(read_all(&bucket, &segment()).await, PermissionDenied, "");

    write_key("rotated");
    skip(secs(5 * 60 + 1)).await;

    // The file is read in the background, so the first requests still have the old key.
    let accepted = async {
        while let Err(error) = read_all(&bucket, &segment()).await {
            assert_eq!(error.kind(), PermissionDenied, "{error}");
        }
    };
    timeout(secs(60), accepted)
        .await
        .expect("the old key is still in use");
}

#[tokio::test]
async fn reads_go_on_while_the_provider_is_down_and_the_old_keys_are_valid() {
    let Some(endpoint) = Rerun::endpoint() else {
        let server = serve_segment().await;
        with_process(&server, 1).run().await;
        assert_eq!(keys_seen(&server).await, ["key1"]);
        return;
    };
    let logs = Logs::capture();
    let bucket = open_bucket(&endpoint, StoreOptions::default()).await;
    read_all(&bucket, &segment()).await.unwrap();
    skip(HOUR - secs(4 * 60)).await;
    read_all(&bucket, &segment()).await.unwrap();
    until(|| logs.text().contains("keeping the old credentials")).await;
    read_all(&bucket, &segment()).await.unwrap();
    assert_no_secret(&logs.text());
}

#[tokio::test]
async fn without_credentials_the_error_says_how_to_give_some_and_nothing_is_sent() {
    let Some(endpoint) = Rerun::endpoint() else {
        let server = serve_segment().await;
        Rerun::new(&server.uri()).run().await;
        assert!(server.received_requests().await.unwrap().is_empty());
        return;
    };
    let bucket = open_bucket(&endpoint, StoreOptions::default()).await;
    assert_fails(
        read_all(&bucket, &segment()).await,
        PermissionDenied,
        "AWS_ACCESS_KEY_ID",
    );
}

#[tokio::test]
async fn the_endpoint_for_s3_wins_over_the_general_one() {
    let Some(endpoint) = Rerun::endpoint() else {
        let server = serve_segment().await;
        let rerun = Rerun::new(&server.uri()).keys("from-the-environment", SECRET);
        rerun.env("AWS_ENDPOINT_URL_S3", server.uri()).run().await;
        assert_eq!(keys_seen(&server).await, ["from-the-environment"]);
        return;
    };
    // Both settings are on loopback, so the client stays there whichever it takes.
    assert_confined(&endpoint);
    assert_confined(&env::var("AWS_ENDPOINT_URL").unwrap());
    let options = StoreOptions::default().region(REGION);
    let bucket = Bucket::open(&format!("s3://{BUCKET}"), &options)
        .await
        .unwrap();
    read_all(&bucket, &segment()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test"]
async fn many_requests_under_a_role_make_one_call_to_sts() {
    let Some(endpoint) = Rerun::endpoint() else {
        let calls = || localstack_log().matches("sts.AssumeRole").count();
        let before = calls();
        let config = format!(
            "[default]\nrole_arn = arn:aws:iam::000000000000:role/tiering\nsource_profile = user\n\
             [profile user]\naws_access_key_id = test\naws_secret_access_key = {SECRET}\n"
        );
        let rerun = Rerun::new(&localstack()).config(&config);
        rerun.env("AWS_ENDPOINT_URL_STS", localstack()).run().await;
        assert_eq!(calls() - before, 1);
        return;
    };
    let bucket = Scratch::on(&endpoint).open(StoreOptions::default()).await;
    let log = [0, 1, 2, 3].map(|number| Layout::Plain.segment(number, KIB));
    try_join_all(log.iter().map(|segment| copy(&bucket, segment)))
        .await
        .unwrap();
    for start in 0..10 {
        let reads = log
            .iter()
            .map(|segment| read(&bucket, segment, None, start, None));
        assert_eq!(try_join_all(reads).await.unwrap(), [KIB - start; 4]);
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run localstack/test"]
async fn every_kind_of_request_is_signed_correctly() {
    let Some(endpoint) = Rerun::endpoint() else {
        return Rerun::new(&minio())
            .keys(MINIO_USER, "segue-test-secret")
            .run()
            .await;
    };
    let bucket = Scratch::on(&endpoint).open(StoreOptions::default()).await;
    let multipart = Layout::Kafka.segment(0, 9 * MIB);
    let log = [multipart, Segment::plain("a b+c/~100%#größe", KIB)];
    for segment in &log {
        copy(&bucket, segment).await.unwrap();
        read_all(&bucket, segment).await.unwrap();
    }
    assert_eq!(bucket.partitions(None).await.unwrap(), [partition()]);
    assert_eq!(
        listed(&bucket, &partition()).await.unwrap().segments,
        log[..1]
    );
    for segment in &log {
        bucket.delete_log_segment_data(segment).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run localstack/test"]
async fn a_wrong_secret_is_refused_and_not_shown() {
    let Some(endpoint) = Rerun::endpoint() else {
        return Rerun::new(&minio()).keys(MINIO_USER, SECRET).run().await;
    };
    let logs = Logs::capture();
    let bucket = Scratch::on(&endpoint).open(StoreOptions::default()).await;
    let segment = Layout::Kafka.segment(0, KIB);
    for outcome in [
        read_all(&bucket, &segment).await,
        copy(&bucket, &segment).await,
        bucket.partitions(None).await.map(drop),
    ] {
        let error = assert_fails(outcome, PermissionDenied, "SignatureDoesNotMatch");
        assert_no_secret(&format!("{error:?} {bucket:?}"));
    }
    assert_no_secret(&logs.text());
}

#[tokio::test]
async fn a_profile_from_aws_login_is_said_to_be_unsupported() {
    let Some(endpoint) = Rerun::endpoint() else {
        let config = "[default]\nlogin_session = arn:aws:iam::000000000000:user/tiering\n";
        let server = serve_segment().await;
        return Rerun::new(&server.uri()).config(config).run().await;
    };
    let bucket = open_bucket(&endpoint, StoreOptions::default()).await;
    let read = read_all(&bucket, &segment()).await;
    assert_fails(read, PermissionDenied, "`aws login` is not supported");
}
