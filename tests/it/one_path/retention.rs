use segue::format::Position;
use segue::log::Retention::{BelowOffset, OlderThan};

use super::site::{Site, assert_says};
use crate::log::fixtures::{Folder, ONE_EPOCH, batches, timestamp};
use crate::log::harness::{FORKED, history};
use crate::support::segments::{LOG, keys, partition};
use crate::support::store::{Fault, Operation};

pub async fn an_old_history_hides_no_young_record(mut site: Site) {
    site.tier(&Folder::orders(&[0, 100, 250, 250], FORKED))
        .await
        .unwrap();

    site.restart();
    let outcome = site
        .retain(
            &Folder::orders(&[0, 0], ONE_EPOCH),
            OlderThan(timestamp(100)),
        )
        .await;

    let start = outcome.map_or_else(|error| i64::from(!error.contains("deposed")), |_| 100);
    assert_eq!(site.read().await.unwrap(), batches(start..250, FORKED));
}

pub async fn a_deposed_leader_gives_up_no_record(mut site: Site) {
    let disk = Folder::orders(&[0, 100, 250, 250], FORKED);
    site.tier(&disk).await.unwrap();
    let log = site.log().await;
    let before = keys(&site.objects()).await;

    log.set_history(history(ONE_EPOCH));

    assert_says(log.expired_segments(BelowOffset(100)).await, "deposed");
    assert_says(log.apply_retention(BelowOffset(100)).await, "deposed");
    assert_says(log.accept_hole(0..100).await, "deposed");
    assert_eq!(keys(&site.objects()).await, before);
}

pub async fn a_cursor_holds_it_and_is_named(mut site: Site) {
    let disk = Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH);
    let epochs = history(ONE_EPOCH);
    site.tier(&disk).await.unwrap();
    let state = site
        .state()
        .await
        .with_cluster("east")
        .unwrap()
        .with_namespace("billing")
        .unwrap();
    drop(
        state
            .create_cursor(&partition(), "standby", Position::at(20), &epochs)
            .await
            .unwrap(),
    );

    let said = site.retain(&disk, BelowOffset(60)).await.unwrap();
    assert!(
        said.contains("cursor standby") && said.contains("offset 20"),
        "{said}"
    );
    assert_eq!(site.read().await.unwrap(), batches(20..60, ONE_EPOCH));

    state
        .remove_cursor(partition().name(), "standby")
        .await
        .unwrap();
    let said = site.retain(&disk, BelowOffset(60)).await.unwrap();
    assert!(!said.contains("standby"), "{said}");
    assert_eq!(site.extent().await, 60..60);
}

pub async fn a_cursor_on_a_dead_branch_holds_it_at_the_fork(mut site: Site) {
    site.tier(&Folder::orders(&[0, 100, 200, 200], ONE_EPOCH))
        .await
        .unwrap();
    let dead = history(ONE_EPOCH);
    let at = Position::new(200, 0);
    drop(
        site.state()
            .await
            .create_cursor(&partition(), "standby", at, &dead)
            .await
            .unwrap(),
    );
    let disk = Folder::orders(&[0, 100, 150, 180, 250, 250], FORKED);
    site.tier(&disk).await.unwrap();

    let said = site.retain(&disk, BelowOffset(200)).await.unwrap();

    assert!(said.contains("offset 150"), "{said}");
    assert_eq!(site.read().await.unwrap(), batches(150..250, FORKED));
}

pub async fn it_keeps_the_copy_that_an_upload_would_keep(mut site: Site) {
    // The dead branch's segment reaches further, so it serves offsets 100 to 149 of the live one too.
    site.tier(&Folder::orders(&[0, 100, 300, 300], ONE_EPOCH))
        .await
        .unwrap();
    let disk = Folder::orders(&[0, 100, 250, 250], FORKED);
    site.tier(&disk).await.unwrap();
    let served = keys(&site.objects()).await;

    site.retain(&disk, BelowOffset(150)).await.unwrap();

    let left = keys(&site.objects()).await;
    let copies = |keys: &[String]| keys.iter().filter(|key| key.contains("00100-")).count();
    assert_eq!((copies(&served), copies(&left)), (6, 6));
    assert_eq!(site.read().await.unwrap(), batches(100..250, FORKED));
}

pub async fn it_frees_space_on_a_full_store(mut site: Site) {
    let disk = Folder::orders(&[0, 20, 40, 60], ONE_EPOCH);
    site.tier(&disk).await.unwrap();
    let store = site.store.clone();
    site.store.set_rule(move |request| {
        let has_room = store
            .requests()
            .iter()
            .any(|r| r.operation == Operation::Delete && r.key.ends_with(LOG));
        let is_segment = request.key.contains("00040-");
        if request.operation == Operation::Put && (is_segment || !has_room) {
            Fault::Full
        } else {
            Fault::None
        }
    });
    disk.append(60, &[]);
    site.tier(&disk).await.unwrap_err();

    // The upload still fails, which `Tiers` goes on saying.
    let _ = site.retain(&disk, BelowOffset(20)).await;

    assert_eq!(site.read().await.unwrap(), batches(20..40, ONE_EPOCH));
    assert!(
        !keys(&site.objects())
            .await
            .iter()
            .any(|key| key.contains("00000000000000000000-"))
    );
    site.store.heal();
}
