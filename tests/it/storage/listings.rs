//! S3's listings as they really come, through the real HTTP client.

use segue::ErrorKind;
use segue::storage::StoreOptions;
use wiremock::matchers::any;
use wiremock::{Mock, MockServer, Request, ResponseTemplate};

use crate::support::segments::listed;
use crate::support::segments::partition;
use crate::support::servers::open_bucket;
use crate::support::{assert_fails, ms};

fn folder() -> String {
    format!("orders-{}/0", partition().topic_id())
}

fn listing(children: &str) -> ResponseTemplate {
    ResponseTemplate::new(200)
        .set_body_string(format!("<ListBucketResult>{children}</ListBucketResult>"))
}

fn object(name: &str) -> String {
    format!(
        "<Contents><Key>{}/{name}</Key><Size>1</Size></Contents>",
        folder()
    )
}

/// Lists `orders-0` on a server that answers by the request's `start-after`, and returns the orphans.
async fn orphans(answer: fn(Option<&str>) -> ResponseTemplate) -> segue::Result<Vec<String>> {
    let server = MockServer::builder().start().await;
    let answer = move |request: &Request| {
        let after = request
            .url
            .query_pairs()
            .find(|(name, _)| name == "start-after");
        answer(after.as_ref().and_then(|(_, key)| key.rsplit('/').next()))
    };
    Mock::given(any()).respond_with(answer).mount(&server).await;
    let bucket = open_bucket(&server.uri(), StoreOptions::default().deadline(ms(300))).await;
    let inventory = listed(&bucket, &partition()).await?;
    let names = inventory
        .orphans
        .iter()
        .map(|(key, _)| key[folder().len() + 1..].to_owned());
    Ok(names.collect())
}

#[tokio::test]
async fn keys_that_are_no_valid_path_are_named_and_harm_nothing() {
    let found = orphans(|_| listing(&["..", "a&#x1;b", "notes//a"].map(object).concat())).await;
    assert_eq!(found.unwrap(), ["..", "a\u{1}b", "notes//a"]);
}

#[tokio::test]
async fn a_page_that_is_cut_and_has_no_token_is_followed_from_its_last_key() {
    let found = orphans(|after| match after {
        None => listing(&format!(
            "<IsTruncated>true</IsTruncated><NextMarker>a</NextMarker>{}",
            object("a")
        )),
        Some(_) => listing(&object("b")),
    });
    assert_eq!(found.await.unwrap(), ["a", "b"]);

    let stuck =
        orphans(|_| listing(&format!("<IsTruncated>true</IsTruncated>{}", object("a")))).await;
    assert_fails(stuck, ErrorKind::Unsupported, "cut a listing short");
}

#[tokio::test]
async fn an_answer_that_is_no_listing_is_not_an_empty_one() {
    let found =
        orphans(|_| ResponseTemplate::new(200).set_body_string("<html>Sign in</html>")).await;
    assert_fails(found, ErrorKind::Unavailable, "no listing");
}
