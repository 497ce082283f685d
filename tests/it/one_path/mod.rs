//! The rules of tiering and retention are the same through every entry point. Each row of the table is a
//! behaviour, and runs through those that it names.

mod folders;
mod retention;
mod site;
mod tiering;

macro_rules! table {
    ($($module:ident::$behaviour:ident: $($entry:ident)+;)+) => {$(
        mod $behaviour {$(
            #[tokio::test(start_paused = true)]
            async fn $entry() {
                super::$module::$behaviour(super::site::Site::$entry()).await;
            }
        )+}
    )+};
}

table! {
    tiering::a_lost_object_is_put_back_and_later_segments_follow: folder segment tiers command;
    tiering::a_segment_that_cannot_be_repaired_does_not_stop_the_others: folder segment tiers command;
    tiering::a_key_whose_tombstone_was_cleaned_before_it_was_tiered_is_gone: folder segment tiers command;
    tiering::a_key_that_was_cleaned_for_a_dead_branchs_sake_comes_back: folder segment tiers command;
    tiering::no_cleaned_record_is_put_back_while_its_tombstone_is_in_the_active_segment: folder segment tiers command;
    tiering::deleted_records_are_not_served: folder segment tiers command;
    tiering::a_transaction_is_followed_across_a_change_of_replica: folder segment tiers command;
    tiering::a_transaction_whose_marker_is_lost_is_not_committed: folder segment tiers command;
    tiering::offsets_that_were_never_tiered_fail_it_until_they_are_accepted: folder segment tiers command;
    tiering::a_missing_file_is_a_hole_until_it_is_repaired: folder segment tiers command;
    tiering::a_manifest_that_lands_after_its_twin_has_swept_its_data_is_no_problem: folder segment tiers command;
    tiering::a_hole_is_filled_even_if_an_epoch_began_in_it: folder segment tiers command;
    tiering::lost_indexes_block_no_read_and_can_be_accepted: folder segment tiers command;
    tiering::filling_an_earlier_releases_hole_brings_no_record_back: folder segment tiers command;
    tiering::a_public_key_is_enough_after_compaction_a_fork_and_growth: folder segment tiers command;
    tiering::a_fork_at_offset_0_is_like_any_other: folder segment tiers command;
    tiering::a_partition_that_a_broker_tiered_is_refused: folder segment tiers command;
    retention::an_old_history_hides_no_young_record: segment tiers command;
    retention::a_deposed_leader_gives_up_no_record: segment;
    retention::a_cursor_holds_it_and_is_named: segment tiers command;
    retention::a_cursor_on_a_dead_branch_holds_it_at_the_fork: segment tiers command;
    retention::it_keeps_the_copy_that_an_upload_would_keep: segment tiers command;
    // Only the library's store can be given faults.
    tiering::a_slow_sweep_cannot_hit_a_new_upload: folder segment tiers;
    tiering::a_listing_that_a_cleaned_upload_overtakes_brings_no_key_back: folder segment tiers;
    tiering::putting_cleaned_records_back_revives_none_at_any_step: folder segment tiers;
    retention::it_frees_space_on_a_full_store: folder segment tiers;
    // Only a folder has a cluster id, a topic id that can appear, and checkpoints.
    folders::a_second_cluster_is_refused: folder command;
    folders::a_topic_that_gains_an_id_stays_one_log: folder command;
    folders::a_linked_folder_has_the_checkpoints_beside_the_link: folder command;
    folders::a_gap_is_compaction_only_where_the_cleaner_has_been: folder command;
}
