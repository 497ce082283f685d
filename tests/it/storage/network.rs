//! Faults of real connections, which a mock cannot make, against the model of S3.

use std::fs;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use segue::ErrorKind::Io;
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{Bucket, IndexType, LogSegmentData, RemoteStorageManager};

use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, Segment, TWO_PARTS, copy, key, keys, listed, log_file,
    partition, read, read_all, read_index,
};
use crate::support::servers::s3::{Faults, Model};
use crate::support::servers::{ModelS3, until};
use crate::support::{KIB, assert_fails};

/// A server that holds one segment, and a client that has reached it.
async fn serving(size: u64) -> (ModelS3, Bucket, Segment) {
    let server = ModelS3::start();
    let segment = Layout::Kafka.segment(0, size);
    let bucket = server.bucket().await;
    copy(&bucket, &segment).await.unwrap();
    (server, bucket, segment)
}

async fn stored_keys(server: &ModelS3) -> Vec<String> {
    keys(&LocalFileSystem::new_with_prefix(server.folder()).unwrap()).await
}

/// Reads a segment whose first `times` bodies have `faults`. No byte may be received twice.
async fn assert_resumed(faults: Faults, times: u64) {
    let (server, bucket, segment) = serving(512 * KIB).await;
    bucket.prepare(&segment).await.unwrap();
    let before = bucket.stats().bytes_downloaded;
    server.set_faults(Faults {
        limit: Some(times),
        ..faults
    });
    read_all(&bucket, &segment).await.unwrap();
    assert_eq!(server.stats().faults, times);
    assert!(server.stats().data_gets > times);
    assert_eq!(bucket.stats().bytes_downloaded - before, segment.size());
}

#[tokio::test]
async fn a_cut_body_is_resumed() {
    assert_resumed(
        Faults {
            cut: 1.0,
            ..Faults::default()
        },
        3,
    )
    .await;
}

#[tokio::test]
async fn a_silent_body_is_resumed() {
    assert_resumed(
        Faults {
            silent: 1.0,
            ..Faults::default()
        },
        1,
    )
    .await;
}

#[tokio::test]
async fn a_trickling_body_is_given_up_and_resumed() {
    assert_resumed(
        Faults {
            trickle: 1.0,
            ..Faults::default()
        },
        1,
    )
    .await;
}

#[tokio::test]
async fn a_reset_connection_is_retried() {
    assert_resumed(
        Faults {
            reset: 1.0,
            ..Faults::default()
        },
        3,
    )
    .await;
}

#[tokio::test]
async fn a_log_is_written_listed_and_replayed_through_a_storm_of_503s_and_cuts() {
    let server = ModelS3::start();
    let bucket = server.bucket().await;
    server.set_faults(Faults {
        throttle: 0.3,
        cut: 0.2,
        limit: Some(20),
        ..Faults::default()
    });
    let log = [0, 1, 2, 3].map(|number| Layout::Kafka.segment(number, 256 * KIB));
    for segment in &log {
        copy(&bucket, segment).await.unwrap();
    }
    assert_eq!(listed(&bucket, &partition()).await.unwrap().segments, log);

    let before = server.stats().faults;
    server.set_faults(Faults {
        throttle: 0.3,
        cut: 0.2,
        limit: Some(20),
        ..Faults::default()
    });
    let options = PrefetchOptions::default().memory(256 * KIB);
    let prefetcher = Prefetcher::new(Arc::new(bucket), &options).unwrap();
    for (number, segment) in log.iter().enumerate() {
        read_index(&prefetcher, segment, IndexType::Offset)
            .await
            .unwrap();
        let length = read(&prefetcher, segment, log.get(number + 1), 0, None).await;
        assert_eq!(length.unwrap(), segment.size());
    }
    assert!(server.stats().faults > before);
}

#[tokio::test]
async fn a_read_outlasts_an_outage() {
    let (server, bucket, segment) = serving(64 * KIB).await;
    server.set_faults(Faults {
        outage: true,
        ..Faults::default()
    });
    let recovery = async {
        until(|| bucket.stats().failed_requests >= 6).await;
        server.set_faults(Faults::default());
    };
    let (outcome, ()) = tokio::join!(read_all(&bucket, &segment), recovery);
    outcome.unwrap();
}

#[tokio::test]
async fn a_multipart_upload_retries_only_what_failed() {
    let server = ModelS3::start();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = server.bucket().await;
    // The first three writes are applied, but reported as failed.
    server.set_faults(Faults {
        lost_reply: 1.0,
        limit: Some(3),
        ..Faults::default()
    });
    copy(&bucket, &segment).await.unwrap();
    assert_eq!((server.stats().faults, server.stats().open_uploads), (3, 0));
    assert!(server.stats().puts <= 2 + 2 + 3, "{:?}", server.stats());
    read_all(&bucket, &segment).await.unwrap();
}

#[tokio::test]
async fn a_multipart_upload_outlasts_errors_and_resets() {
    let server = ModelS3::start();
    let segment = Layout::Plain.segment(0, TWO_PARTS);
    let bucket = server.bucket().await;
    server.set_faults(Faults {
        throttle: 0.2,
        error: 0.2,
        reset: 0.3,
        limit: Some(6),
        ..Faults::default()
    });
    copy(&bucket, &segment).await.unwrap();
    assert!(server.stats().faults > 0);
    assert_eq!(server.stats().open_uploads, 0);
    read_all(&bucket, &segment).await.unwrap();
}

/// Runs `upload` until the server shows that it has got somewhere, and no further.
async fn run_until(upload: impl Future, reached: impl FnMut() -> bool) {
    tokio::select! {
        biased;
        () = until(reached) => {}
        _ = upload => panic!("the upload ended too soon"),
    }
}

/// A server that acts on a request at once, but is slow to answer it.
fn slow_to_answer() -> ModelS3 {
    let server = ModelS3::start();
    server.set_model(Model {
        first_byte_ms: 200.0,
        ..Model::instant()
    });
    server
}

async fn assert_aborted(server: &ModelS3, bucket: &Bucket) {
    bucket.wait_for_aborts().await;
    assert_eq!(server.stats().open_uploads, 0);
    assert_eq!(stored_keys(server).await, [""; 0]);
}

#[tokio::test]
async fn a_multipart_upload_that_fails_is_aborted() {
    let server = slow_to_answer();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = server.bucket().await;
    let file = log_file(&segment);
    let data = LogSegmentData::new(file.path());
    let mut upload = bucket.copy_log_segment_data(&segment, &data);
    run_until(&mut upload, || server.stats().open_uploads == 1).await;
    file.as_file().set_len(TWO_PARTS - 1).unwrap();
    assert_fails(upload.await, Io, "cannot read");
    assert_aborted(&server, &bucket).await;
}

#[tokio::test]
async fn a_multipart_upload_that_is_dropped_among_its_parts_is_aborted() {
    let server = slow_to_answer();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = server.bucket().await;
    run_until(copy(&bucket, &segment), || server.stats().puts > 0).await;
    assert_aborted(&server, &bucket).await;
}

#[tokio::test]
async fn a_multipart_upload_that_is_dropped_before_it_has_its_id_is_aborted() {
    let server = slow_to_answer();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = server.bucket().await;
    run_until(copy(&bucket, &segment), || server.stats().open_uploads == 1).await;
    assert_aborted(&server, &bucket).await;
}

#[tokio::test]
async fn four_hundred_segments_are_deleted_twice_within_the_limit_of_a_bulk_delete() {
    let server = ModelS3::start();
    let log: Vec<_> = (0..400)
        .map(|number| Layout::Kafka.segment(number, 0))
        .collect();
    let path = |segment: &Segment, suffix: &str| server.folder().join(key(segment, suffix));
    fs::create_dir_all(path(&log[0], LOG).parent().unwrap()).unwrap();
    for segment in &log {
        for suffix in [LOG, INDEXES, MANIFEST] {
            fs::write(path(segment, suffix), "").unwrap();
        }
    }
    let bucket = server.bucket().await;
    for _ in 0..2 {
        let deletes = stream::iter(&log).map(|segment| bucket.delete_log_segment_data(segment));
        deletes
            .buffer_unordered(8)
            .try_collect::<()>()
            .await
            .unwrap();
        assert_eq!(stored_keys(&server).await, [""; 0]);
    }
    assert!((1..=1000).contains(&server.stats().largest_delete));
}
