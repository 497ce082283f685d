//! A store's settings, from the options and from the AWS CLI's files.

use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use segue::ErrorKind::{InvalidInput, Unreachable};
use segue::storage::{Bucket, StoreOptions};
use tempfile::{NamedTempFile, TempDir};

use super::quirks::{Quirky, assert_segments_work};
use crate::support::relay::{Answer, Headers, relay};
use crate::support::segments::partition;
use crate::support::servers::{
    BUCKET, ClosedPort, ModelS3, Rerun, Scratch, aimed, localstack, open_bucket,
};
use crate::support::{assert_fails, ms};

const SECRET: &str = "the-secret";

type Seen = Arc<Mutex<Vec<(String, Headers)>>>;

/// A store that notes each request's method, target and headers.
async fn watched() -> (Quirky, Seen) {
    let seen = Seen::default();
    let noted = seen.clone();
    let store = Quirky::new(move |mut call| {
        noted.lock().push((
            format!("{} {}", call.method, call.target),
            call.headers.clone(),
        ));
        if call.headers["host"].starts_with(BUCKET) {
            call.target = format!("/{BUCKET}{}", call.target);
        }
        call.forward()
    });
    (store.await, seen)
}

/// In a child: lists the bucket that its environment names.
async fn list_as_set_up() {
    let bucket = Bucket::open(&format!("s3://{BUCKET}"), &StoreOptions::default())
        .await
        .unwrap();
    assert_eq!(bucket.partitions(None).await.unwrap(), []);
}

fn small_parts() -> StoreOptions {
    StoreOptions::default().set("Part.Size", "5 MiB")
}

#[tokio::test]
async fn encryption_and_checksums_go_on_every_object_and_the_class_on_data_alone() {
    let (store, seen) = watched().await;
    let options = small_parts()
        .set("server-side-encryption", "AES256")
        .set("aws_checksum_algorithm", "sha256")
        .set("storage_class", "STANDARD_IA");

    assert_segments_work(
        &open_bucket(&store.server.uri(), options).await,
        &partition(),
    )
    .await;

    let seen = seen.lock();
    let puts = seen.iter().filter(|(line, _)| line.starts_with("PUT"));
    assert!(
        puts.clone()
            .all(|(_, headers)| headers.contains_key("x-amz-checksum-sha256"))
    );
    assert_eq!(
        puts.filter(|(line, _)| line.contains("partNumber")).count(),
        2
    );
    let creates =
        |line: &str| line.contains("?uploads") || (line.starts_with("PUT") && !line.contains('?'));
    let created = Vec::from_iter(seen.iter().filter(|(line, _)| creates(line)));
    assert_eq!(created.len(), 6);
    for (line, headers) in created {
        assert_eq!(headers["x-amz-server-side-encryption"], "AES256");
        assert_eq!(
            headers.contains_key("x-amz-storage-class"),
            line.contains(".log"),
            "{line}"
        );
    }
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test"]
async fn localstack_encrypts_under_a_kms_key() {
    const KEY: &str = "arn:aws:kms:us-east-1:000000000000:key/00000000-0000-0000-0000-000000000001";
    let keys = Arc::new(Mutex::new(Vec::new()));
    let noted = keys.clone();
    let endpoint = localstack();
    let server = relay(&endpoint, move |call| {
        let is_read = call.is("GET", "") && !call.target.contains('?');
        let answer = call.forward();
        if is_read {
            noted.lock().push(
                answer
                    .headers
                    .get("x-amz-server-side-encryption-aws-kms-key-id")
                    .cloned(),
            );
        }
        answer
    });
    let server = server.await;
    let options = small_parts().set("server_side_encryption", "aws:kms");
    let bucket = Scratch::on(&server.uri())
        .open(options.set("sse_kms_key_id", KEY))
        .await;

    assert_segments_work(&bucket, &partition()).await;

    let keys = keys.lock();
    assert!(
        keys.len() >= 2 && keys.iter().all(|key| key.as_deref() == Some(KEY)),
        "{keys:?}"
    );
}

#[tokio::test]
async fn a_private_authority_is_trusted_only_when_it_is_named() {
    let server = ModelS3::start();
    let bundle = NamedTempFile::new().unwrap();
    fs::write(
        &bundle,
        format!("# Ours\n\n{}", server.authority()).replace('\n', "\r\n"),
    )
    .unwrap();
    let options = aimed(&server.endpoint(), small_parts())
        .endpoint(server.endpoint().replace("http", "https"));
    let open = async |options| {
        Bucket::open(&format!("s3://{BUCKET}"), &options)
            .await
            .unwrap()
    };

    let doubting = open(options.clone().deadline(ms(300))).await;
    assert_fails(doubting.partitions(None).await, Unreachable, "certificate");

    let trusting = open(options.set("ca_bundle", bundle.path().to_str().unwrap())).await;
    assert_segments_work(&trusting, &partition()).await;
}

#[tokio::test]
async fn the_aws_clis_ca_bundle_is_used() {
    if Rerun::endpoint().is_some() {
        return list_as_set_up().await;
    }
    let server = ModelS3::start();
    let child = Rerun::new(&server.endpoint()).keys("test", "test");
    let bundle = child.home().join("ca.pem");
    fs::write(&bundle, server.authority()).unwrap();
    let child = child
        .env("AWS_CA_BUNDLE", bundle)
        .env("NO_PROXY", "127.0.0.1");
    child
        .env(
            "AWS_ENDPOINT_URL",
            server.endpoint().replace("http", "https"),
        )
        .run()
        .await;
    assert!(server.stats().lists > 0);
}

#[tokio::test]
async fn the_default_profile_and_the_endpoint_variable_win_as_in_the_aws_cli() {
    if Rerun::endpoint().is_some() {
        return list_as_set_up().await;
    }
    let (store, seen) = watched().await;
    let closed = ClosedPort::bind();
    let config = format!(
        "[default]\naws_access_key_id = wrong\naws_secret_access_key = s\n\
         [profile other]\naws_access_key_id = right\naws_secret_access_key = s\nservices = own\n\
         [services own]\ns3 =\n  endpoint_url = {}\n",
        closed.endpoint()
    );
    let child = Rerun::new(&store.server.uri()).config(&config);
    child
        .env("AWS_DEFAULT_PROFILE", "other")
        .env("AWS_ENDPOINT_URL", store.server.uri())
        .run()
        .await;
    assert!(seen.lock()[0].1["authorization"].contains("Credential=right/"));
}

#[tokio::test]
async fn a_profile_puts_the_bucket_in_the_host_and_a_proxy_takes_the_request() {
    if let Some(proxy) = Rerun::endpoint() {
        let options = StoreOptions::default()
            .endpoint("http://store.invalid")
            .set("proxy_url", proxy);
        let bucket = Bucket::open(&format!("s3://{BUCKET}"), &options)
            .await
            .unwrap();
        return assert_eq!(bucket.partitions(None).await.unwrap(), []);
    }
    let (store, seen) = watched().await;
    let child = Rerun::new(&store.server.uri()).keys("test", "test");
    child
        .config("[default]\r\ns3 =\r\n  Addressing_Style = Virtual\r\n")
        .run()
        .await;
    assert_eq!(seen.lock()[0].1["host"], format!("{BUCKET}.store.invalid"));
}

#[tokio::test]
async fn an_expired_token_is_replaced_at_once() {
    let Some(endpoint) = Rerun::endpoint() else {
        let tokens = Arc::new(Mutex::new(Vec::new()));
        let noted = tokens.clone();
        let store = Quirky::new(move |call| {
            let token = call.headers["x-amz-security-token"].clone();
            let mut noted = noted.lock();
            noted.push(token.clone());
            if token == "old" && noted.len() > 1 {
                Answer::refusal(400, "ExpiredToken", "")
            } else {
                call.forward()
            }
        });
        let store = store.await;
        Rerun::new(&store.server.uri()).run().await;
        return assert_eq!(*tokens.lock(), ["old", "old", "new"]);
    };
    let bucket = open_bucket(&endpoint, StoreOptions::default()).await;
    for token in ["old", "new"] {
        let text = format!(
            "[default]\naws_access_key_id = a\naws_secret_access_key = s\naws_session_token = {token}\n"
        );
        fs::write(std::env::var("AWS_SHARED_CREDENTIALS_FILE").unwrap(), text).unwrap();
        bucket.partitions(None).await.unwrap();
    }
}

#[tokio::test]
async fn a_bad_setting_is_named_and_its_value_is_not() {
    let closed = ClosedPort::bind();
    let folder = TempDir::new().unwrap();
    for (name, value, words) in [
        ("storage_clas", SECRET, "no setting storage_clas"),
        ("sse_kms_key_id", SECRET, "needs server_side_encryption"),
        ("proxy_excludes", SECRET, "needs proxy_url"),
        ("timeout", SECRET, "no setting timeout"),
        ("part_size", SECRET, "part_size must be"),
        ("part_size", "4MiB", "part_size must be"),
        ("addressing_style", SECRET, "addressing_style must be"),
        ("use_fips_endpoint", SECRET, "true or false"),
        ("server_side_encryption", SECRET, "encryption"),
        ("storage_class", "the-secret\nclass", "control character"),
        ("proxy_url", "http://user:the-secret@[", "proxy_url"),
        ("endpoint", "http://user:the-secret@127.0.0.1:1", "no user"),
        ("ca_bundle", "/dev/null", "no PEM certificate"),
    ] {
        let options = aimed(&closed.endpoint(), StoreOptions::default()).set(name, value);
        let error = assert_fails(Bucket::open("s3://b", &options).await, InvalidInput, words);
        let shown = format!("{error} {error:?} {options:?}");
        assert!(!shown.contains(SECRET), "{shown}");
    }
    let options = StoreOptions::default().set("server_side_encryption", "AES256");
    assert_fails(
        Bucket::open(folder.path().to_str().unwrap(), &options).await,
        InvalidInput,
        "has no setting server_side_encryption",
    );
}

#[cfg(feature = "azure")]
#[tokio::test]
async fn a_404_from_a_token_service_is_no_missing_object() {
    use crate::support::segments::{Layout, read_all};

    let store = Quirky::new(|_| Answer::new(404, "")).await;
    let options = StoreOptions::default()
        .deadline(ms(300))
        .endpoint(store.server.uri())
        .set("account_name", "segue");
    let options = options
        .set("authority_host", store.server.uri())
        .set("tenant_id", "t");
    let options = options.set("client_id", "c").set("client_secret", SECRET);
    let bucket = Bucket::open(&format!("az://{BUCKET}"), &options)
        .await
        .unwrap();
    let outcome = read_all(&bucket, &Layout::Plain.segment(0, 10)).await;
    assert_fails(
        outcome,
        segue::ErrorKind::Unavailable,
        "the credentials' provider failed",
    );
}

#[cfg(feature = "azure")]
#[tokio::test]
#[ignore = "needs Azurite: run localstack/test"]
async fn azurite_takes_a_storage_class_for_segments_of_any_size() {
    let scratch = Scratch::azurite();
    assert_segments_work(
        &scratch
            .open(small_parts().set("storage_class", "Cool"))
            .await,
        &partition(),
    )
    .await;
}

/// A proxy that takes `delay` to open each tunnel to `server`.
async fn slow_proxy(server: std::net::SocketAddr, delay: std::time::Duration) -> String {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(client.read_u8().await?);
                }
                tokio::time::sleep(delay).await;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                let mut server = tokio::net::TcpStream::connect(server).await?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    url
}

#[tokio::test]
async fn a_connection_that_takes_seconds_to_open_is_waited_for() {
    let server = ModelS3::start();
    let address = server
        .endpoint()
        .trim_start_matches("http://")
        .parse()
        .unwrap();
    let options = aimed(&server.endpoint(), StoreOptions::default())
        .endpoint(server.endpoint().replace("http", "https"))
        .set("extra_certificates", server.authority())
        .set("proxy_url", slow_proxy(address, ms(5000)).await);
    let bucket = Bucket::open(&format!("s3://{BUCKET}"), &options).await;
    assert_eq!(bucket.unwrap().partitions(None).await.unwrap(), []);
}
