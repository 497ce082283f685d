//! Google's and Azure's credentials, against a mock that is both the store and the source of tokens.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use segue::ErrorKind::PermissionDenied;
use segue::storage::{Bucket, StoreOptions};
use wiremock::matchers::{any, header, path_regex};
use wiremock::{Mock, MockServer, Request, ResponseTemplate};

use super::credentials::skip;
use crate::support::segments::{Layout, Segment, read_all};
use crate::support::servers::{BUCKET, ClosedPort, Rerun, assert_confined, ranges_of};
use crate::support::{KIB, assert_fails, secs};

fn segment() -> Segment {
    Layout::Plain.segment(0, KIB)
}

/// Serves the segment, and `token1`, `token2` and so on up to `most`. Each is good for four minutes, so
/// object_store would renew it at every request.
async fn serve(most: u32) -> (MockServer, Arc<AtomicU32>) {
    let server = MockServer::builder().start().await;
    let asked = Arc::<AtomicU32>::default();
    let count = asked.clone();
    let token = move |_: &Request| {
        let number = count.fetch_add(1, SeqCst) + 1;
        let expiry = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 240;
        let body = format!(
            r#"{{"access_token":"token{number}","expires_in":240,"expires_on":"{expiry}"}}"#
        );
        ResponseTemplate::new(if number <= most { 200 } else { 500 }).set_body_string(body)
    };
    Mock::given(path_regex("token$"))
        .respond_with(token)
        .mount(&server)
        .await;
    let data = Mock::given(any()).respond_with(ranges_of(&segment(), KIB));
    data.with_priority(9).mount(&server).await;
    (server, asked)
}

async fn refuse(server: &MockServer, token: &str) {
    let refusal = Mock::given(header("authorization", format!("Bearer {token}")));
    refusal
        .respond_with(ResponseTemplate::new(401))
        .mount(server)
        .await;
}

async fn open(scheme: &str, endpoint: &str, settings: &[(&str, &str)]) -> Bucket {
    assert_confined(endpoint);
    let options = StoreOptions::default().endpoint(endpoint).deadline(secs(3));
    let options = settings
        .iter()
        .fold(options, |options, (name, value)| options.set(name, *value));
    Bucket::open(&format!("{scheme}://{BUCKET}"), &options)
        .await
        .unwrap()
}

async fn azure(endpoint: &str) -> Bucket {
    let identity = format!("{endpoint}/token");
    open(
        "az",
        endpoint,
        &[("account_name", "a"), ("msi_endpoint", &identity)],
    )
    .await
}

#[tokio::test]
async fn a_machines_token_is_not_asked_for_through_the_environments_proxy() {
    let Some(endpoint) = Rerun::endpoint() else {
        // The proxy has the data, and the machine's endpoint the tokens.
        let (proxy, through_proxy) = serve(9).await;
        let (machine, direct) = serve(9).await;
        let rerun = Rerun::new(&machine.uri()).env("HTTP_PROXY", proxy.uri());
        let host = machine.address().to_string();
        rerun
            .env("GCE_METADATA_HOST", &host)
            .env("GCE_METADATA_IP", &host)
            .run()
            .await;
        assert_eq!((through_proxy.load(SeqCst), direct.load(SeqCst)), (0, 2));
        assert_eq!(proxy.received_requests().await.unwrap().len(), 2);
        return;
    };
    read_all(&azure(&endpoint).await, &segment()).await.unwrap();
    read_all(&open("gs", &endpoint, &[]).await, &segment())
        .await
        .unwrap();
}

#[tokio::test]
async fn the_old_token_is_used_while_no_new_one_can_be_had() {
    let Some(_) = Rerun::endpoint() else {
        return Rerun::new(&ClosedPort::bind().endpoint()).run().await;
    };
    let (server, asked) = serve(1).await;
    let bucket = azure(&server.uri()).await;
    while asked.load(SeqCst) < 3 {
        read_all(&bucket, &segment()).await.unwrap();
        skip(secs(11)).await;
    }
}

#[tokio::test]
async fn a_token_that_is_refused_is_renewed_once() {
    let Some(_) = Rerun::endpoint() else {
        return Rerun::new(&ClosedPort::bind().endpoint()).run().await;
    };
    let (server, asked) = serve(9).await;
    let bucket = azure(&server.uri()).await;
    refuse(&server, "token1").await;
    read_all(&bucket, &segment()).await.unwrap();
    refuse(&server, "token2").await;
    assert_fails(read_all(&bucket, &segment()).await, PermissionDenied, "401");
    assert_eq!(asked.load(SeqCst), 2);
}

#[cfg(all(feature = "zstd", feature = "encryption"))]
#[tokio::test]
async fn a_google_key_file_is_read_again_when_its_key_is_refused() {
    let (server, _) = serve(0).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let write_key = |pair: usize| {
        let key = serde_json::json!({
            "type": "service_account",
            "private_key": crate::transforms::PAIRS[pair].0,
            "private_key_id": format!("key{pair}"),
            "client_email": "segue@example.invalid",
        });
        std::fs::write(file.path(), key.to_string()).unwrap();
    };
    write_key(0);
    let setting = ("application_credentials", file.path().to_str().unwrap());
    let bucket = open("gs", &server.uri(), &[setting]).await;
    read_all(&bucket, &segment()).await.unwrap();
    let sent = server.received_requests().await.unwrap().remove(0).headers;
    refuse(
        &server,
        &sent["authorization"].to_str().unwrap()["Bearer ".len()..],
    )
    .await;
    write_key(1);
    read_all(&bucket, &segment()).await.unwrap();
}

#[tokio::test]
async fn an_azure_endpoint_and_a_signature_need_no_account_name() {
    let (server, _) = serve(0).await;
    let bucket = open("az", &server.uri(), &[("sas_key", "sv=1&sig=s")]).await;
    read_all(&bucket, &segment()).await.unwrap();
    let sent = server.received_requests().await.unwrap().remove(0).url;
    assert!(sent.query().unwrap().contains("sig=s"), "{sent}");
}

#[tokio::test]
async fn an_azure_upload_sees_that_its_blocks_were_committed_though_the_reply_was_lost() {
    commit_beside_an_object_of_the_same_size(true)
        .await
        .unwrap();
}

#[tokio::test]
async fn an_older_object_does_not_pass_for_an_upload_whose_only_commit_was_refused() {
    let outcome = commit_beside_an_object_of_the_same_size(false).await;
    assert_eq!(outcome.unwrap_err().kind(), segue::ErrorKind::Conflict);
}

async fn commit_beside_an_object_of_the_same_size(loses_a_reply: bool) -> segue::Result<()> {
    use wiremock::matchers::{method, query_param};

    let server = MockServer::builder().start().await;
    let segment = Layout::Plain.segment(0, crate::support::segments::TWO_PARTS);
    let commit = || Mock::given(query_param("comp", "blocklist"));
    if loses_a_reply {
        commit()
            .respond_with(ResponseTemplate::new(500))
            .up_to_n_times(1)
            .mount(&server)
            .await;
    }
    let refusal = ResponseTemplate::new(400).insert_header("x-ms-error-code", "InvalidBlockList");
    commit()
        .respond_with(refusal)
        .expect(1)
        .mount(&server)
        .await;
    let stored = ResponseTemplate::new(200)
        .insert_header("etag", "\"1\"")
        .insert_header("last-modified", "Tue, 14 Nov 2023 22:13:20 GMT");
    let whole = stored
        .clone()
        .set_body_bytes(vec![0; segment.size() as usize]);
    Mock::given(method("HEAD"))
        .respond_with(whole)
        .mount(&server)
        .await;
    Mock::given(method("PUT"))
        .respond_with(stored)
        .mount(&server)
        .await;
    let bucket = open("az", &server.uri(), &[("sas_key", "sv=1&sig=s")]).await;
    crate::support::segments::copy(&bucket, &segment)
        .await
        .map(drop)
}
