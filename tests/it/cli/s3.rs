//! The command on `s3://` stores.

use rustix::process::Signal;
use wiremock::matchers::any;
use wiremock::{Mock, MockServer, ResponseTemplate};

use super::shell::{Shell, contents, folder_of_mib, log_bytes};
use crate::log::fixtures::{Folder, ONE_EPOCH, PARTITIONS, kafka_logs};
use crate::support::servers::s3::{Faults, Model};
use crate::support::servers::{BUCKET, ClosedPort, ModelS3, Scratch, localstack};

fn assert_round_trip(endpoint: &str) {
    let shell = Shell::on_s3(endpoint);
    let store = Scratch::on(endpoint).url();
    let upload = format!("upload {{}} {store} --include-active");
    shell.run_on(&upload, kafka_logs()).ok();
    for name in PARTITIONS {
        let run = shell.run(&format!("cat {store} {name} --format raw")).ok();
        assert_eq!(run.stdout, log_bytes(&kafka_logs().join(name)), "{name}");
    }
    shell.run_on("verify {}", &store).ok();
}

#[test]
fn kafkas_partitions_come_back_from_the_model_byte_for_byte() {
    assert_round_trip(&ModelS3::start().endpoint());
}

#[test]
#[ignore = "needs LocalStack: run localstack/test"]
fn kafkas_partitions_come_back_from_localstack_byte_for_byte() {
    assert_round_trip(&localstack());
}

#[test]
#[ignore = "needs LocalStack: run localstack/test"]
fn a_replica_keeps_its_cursor_and_policy_in_localstack() {
    let shell = Shell::on_s3(&localstack());
    let store = Scratch::on(&localstack()).url();
    let source = kafka_logs().join("epochs-0");
    shell
        .run_on("start-at set earliest --state {}", &store)
        .ok();
    for (flag, offset) in [("", 48), ("--include-active", 54)] {
        shell
            .run_on(&format!("upload {{}} {store} {flag}"), &source)
            .ok();
        shell
            .run_on("replicate {} epochs-0 --to replica --state {}", &store)
            .ok();
        let cursors = shell.run_on("cursor ls --state {} --json", &store).ok();
        assert_eq!(cursors.column("offset"), [offset]);
    }
    assert_eq!(log_bytes(&shell.path("replica")), log_bytes(&source));
}

#[test]
fn a_signal_aborts_open_multipart_uploads() {
    let folder = folder_of_mib(9);
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let server = ModelS3::start();
        // A part then takes over a minute.
        server.set_model(Model {
            connection_mib_per_s: Some(0.1),
            ..Model::instant()
        });
        let shell = Shell::on_s3(&server.endpoint());
        let line = format!("upload {{}} s3://{BUCKET} --include-active");
        let mut upload = shell.start(&line, folder.path());
        upload.until(|| server.stats().puts > 0);
        assert_eq!(server.stats().open_uploads, 1);

        upload.stop(signal).exits(code).says("run it again");
        assert_eq!(server.stats().open_uploads, 0);
        assert!(contents(&server.folder()).is_empty());
    }
}

#[test]
fn a_missing_bucket_is_told_from_a_missing_partition() {
    let server = ModelS3::start();
    let shell = Shell::on_s3(&server.endpoint());
    let run = shell.run("cat s3://absent orders-0").exits(1);
    run.says("s3://absent: the bucket does not exist");
    let run = shell.run(&format!("cat s3://{BUCKET} orders-0")).exits(1);
    run.says("has no partition orders-0");
}

#[tokio::test]
async fn refused_credentials_are_not_taken_for_an_empty_store() {
    let server = MockServer::start().await;
    let body = "<Error><Code>InvalidAccessKeyId</Code></Error>";
    let refusal = ResponseTemplate::new(403).set_body_string(body);
    Mock::given(any())
        .respond_with(refusal)
        .mount(&server)
        .await;
    // The mock answers from a thread of its own, so this one may block.
    let run = Shell::on_s3(&server.uri()).run(&format!("ls s3://{BUCKET}"));
    run.exits(1).says("credentials").says("InvalidAccessKeyId");
}

#[test]
fn an_unreachable_endpoint_is_named() {
    let port = ClosedPort::bind();
    let run = Shell::on_s3(&port.endpoint()).run(&format!("ls s3://{BUCKET} --deadline 200ms"));
    run.exits(1)
        .says(&format!("cannot connect to {}", port.endpoint()));
}

#[test]
fn a_log_of_many_segments_is_read_whole_with_few_descriptors() {
    let server = ModelS3::start();
    let borders = Vec::from_iter((0..=4000).step_by(10));
    let shell = Shell::on_s3(&server.endpoint());
    let folder = Folder::orders(&borders, ONE_EPOCH);
    shell
        .run_on(
            &format!("upload {{}} s3://{BUCKET} --include-active"),
            folder.path(),
        )
        .ok();
    server.set_model(Model {
        first_byte_ms: 5.0,
        ..Model::instant()
    });

    let run = shell.run_with_files(32, &format!("cat s3://{BUCKET} orders-0 --format raw"));

    assert!(run.ok().stdout == log_bytes(folder.path()));
}

#[test]
fn check_says_what_works_and_takes_settings() {
    let server = ModelS3::start();
    let shell = Shell::on_s3(&server.endpoint());
    let run = shell
        .run(&format!("check s3://{BUCKET}/kafka -o part_size=5MiB"))
        .ok();
    run.prints("ok      conditional writes")
        .says("has all that segue needs");
    let run = shell.run("check s3://other").exits(1);
    run.prints("FAILED  writes")
        .prints("does not exist")
        .prints("needed for tiering");
    shell
        .run(&format!("check s3://{BUCKET} -o colour=red"))
        .exits(2)
        .says("no setting colour");
}

#[cfg(feature = "gcs")]
#[test]
fn kafkas_partitions_and_a_cursor_work_on_the_google_model() {
    let server = ModelS3::start();
    let shell = Shell::new();
    let source = kafka_logs().join("epochs-0");
    let store = format!("gs://{BUCKET}/k");
    let aim = format!("-o endpoint={} -o bearer_token=test", server.endpoint());
    shell
        .run_on(
            &format!("upload {{}} {store} --include-active {aim}"),
            &source,
        )
        .ok();
    shell
        .run(&format!("start-at set earliest --state {store} {aim}"))
        .ok();
    let run = shell
        .run(&format!("cat {store} epochs-0 --format raw {aim}"))
        .ok();
    assert_eq!(run.stdout, log_bytes(&source));
    shell
        .run(&format!("start-at get --state {store} {aim}"))
        .ok()
        .prints("earliest");
}

#[test]
fn following_waits_for_a_store_that_is_down_at_the_start() {
    let server = ModelS3::start();
    let source = Folder::orders(&[0, 20, 20], ONE_EPOCH);
    let shell = Shell::on_s3(&server.endpoint());
    server.set_faults(Faults {
        error: 1.0,
        ..Faults::default()
    });
    let mut running = shell.start(
        &format!("upload {{}} s3://{BUCKET} --follow --deadline 300ms"),
        source.path(),
    );
    running.until(|| server.stats().faults > 20);

    server.set_faults(Faults::default());

    running.until(|| {
        shell
            .run(&format!("ls s3://{BUCKET}"))
            .text()
            .contains("orders-0")
    });
    running.stop(Signal::INT).says("it will be tried again");
}
