"""The marked rules of shards, each with an edit that takes it out and a test."""

from tests.core.shards import test_carry_over as carry_over
from tests.core.shards import test_checkpoints as saves
from tests.core.shards import test_claims as claims
from tests.core.shards import test_keys as keys
from tests.core.shards import test_other_counts as counts
from tests.core.shards import test_upkeep as upkeep
from tests.core.shards import test_watch_as_list as watch
from tests.core.shards import test_write_backs as write_backs
from tests.simulation.rules.edits import always, becomes, never, removed
from tests.simulation.rules.mutant import Mutant

RARE = "it takes more coincidences than a short search meets"

MUTANTS = [
    Mutant(
        "shard-term-lies-within-seat-term",
        becomes("self.campaign and isinstance(event, m.Tick)"),
        claims.test_a_list_that_is_answered_past_the_deadline_starts_nothing,
    ),
    Mutant(
        "seat-without-claims-blocks-all-shards",
        becomes("it or ShardSet(own.count)"),
        claims.test_a_seat_that_does_not_say_what_it_claims_blocks_all_shards,
    ),
    Mutant(
        "claims-count-only-in-own-write",
        always,
        claims.test_claims_that_were_left_from_an_earlier_write_of_the_seat_are_not_believed,
    ),
    Mutant(
        "no-start-on-shard-claimed-by-another",
        removed,
        claims.test_a_shard_starts_only_after_its_last_owner_has_ended_its_work,
    ),
    Mutant(
        "no-start-before-list",
        removed,
        claims.test_a_member_lists_after_its_claim_and_so_sees_a_rival_that_its_watch_missed,
    ),
    Mutant(
        "only-list-sent-after-claim-counts",
        becomes("self.term.claims.on_listed(self.term.claims.version)"),
        claims.test_a_list_that_was_sent_before_the_claim_starts_no_shard,
        beyond_the_search=RARE,
    ),
    Mutant(
        "watch-replaces-list-only-if-all-versions-match",
        never,
        watch.test_a_member_lists_if_a_seat_that_it_knows_was_deleted_between_two_connections,
    ),
    Mutant(
        "watch-reveals-absent-seat-as-a-list-does",
        removed,
        watch.test_a_member_waits_for_one_whose_whole_seat_came_and_went_between_two_connections,
    ),
    Mutant(
        "no-start-on-claim-being-dropped",
        removed,
        claims.test_a_shard_does_not_start_while_a_write_that_drops_its_claim_is_on_its_way,
    ),
    Mutant(
        "shard-token-is-version-of-claim",
        becomes("self._actions.append(attrs.evolve(action, token=term.entry.token))"),
        claims.test_a_shard_that_comes_back_gets_a_higher_token,
    ),
    Mutant(
        "claim-stays-until-work-ends",
        removed,
        claims.test_a_shard_starts_only_after_its_last_owner_has_ended_its_work,
    ),
    Mutant(
        "one-change-of-claims-in-flight",
        becomes("mask == self._asked"),
        claims.test_a_shard_does_not_start_while_a_write_that_drops_its_claim_is_on_its_way,
    ),
    Mutant(
        "newer-table-stays-for-a-duration",
        becomes("self._newer_since"),
        upkeep.test_a_newcomer_waits_a_duration_for_the_deleted_seats_that_a_newer_table_may_name,
        beyond_the_search=RARE,
    ),
    Mutant(
        "table-is-restored-while-lost-work-runs",
        becomes("self.role is Role.FOLLOWER and not self._stopped"),
        upkeep.test_a_member_puts_the_table_back_while_its_lost_work_still_cleans_up,
        beyond_the_search="the judge excuses any newcomer that never saw the claim",
    ),
    Mutant(
        "failed-table-writes-back-off",
        becomes("0"),
        upkeep.test_writes_of_the_table_that_are_refused_back_off,
    ),
    Mutant(
        "silent-member-is-fenced",
        never,
        upkeep.test_a_silent_member_is_fenced_after_its_duration_and_then_removed_from_the_table,
    ),
    Mutant(
        "no-fencing-before-expiry",
        becomes("view.silent_at"),
        upkeep.test_a_silent_member_is_fenced_after_its_duration_and_then_removed_from_the_table,
    ),
    Mutant(
        "claims-count-until-seat-is-released",
        becomes("{each for each in it if now < self.free_at[each]}"),
        upkeep.test_claims_count_until_the_fence_has_landed_however_old_they_look,
    ),
    Mutant(
        "no-fencing-while-own-work-runs",
        becomes("self._upkeep.act(None, self._now, True)"),
        upkeep.test_a_process_does_not_fence_its_own_seat_while_its_lost_work_runs,
        beyond_the_search="the default exit ends such a process before it could fence itself",
    ),
    Mutant(
        "no-start-soon-after-reset",
        becomes("shown is None or shown.term != own.term"),
        upkeep.test_after_all_leases_are_deleted_those_who_saw_them_wait_a_duration,
    ),
    Mutant(
        "table-reveals-unseen-deletion",
        removed,
        upkeep.test_the_table_tells_a_newcomer_of_an_emptied_seat,
    ),
    Mutant(
        "unseen-deletion-waits-duration-in-table",
        becomes("view.on_missed_reset(now)"),
        upkeep.test_the_table_tells_a_newcomer_how_long_to_wait_for_a_deleted_seat,
    ),
    Mutant(
        "entry-stays-during-wait-after-reset",
        becomes("-inf if seat in self.gone else it"),
        upkeep.test_a_member_whose_seat_was_reset_stays_in_the_table_to_warn_later_newcomers,
    ),
    Mutant(
        "new-uid-of-seat-starts-wait",
        removed,
        upkeep.test_a_seat_that_was_made_anew_and_released_does_not_end_its_old_member,
    ),
    Mutant(
        "emptied-seat-starts-wait",
        removed,
        upkeep.test_the_table_tells_a_newcomer_of_an_emptied_seat,
    ),
    Mutant(
        "earlier-term-in-seat-starts-wait",
        always,
        upkeep.test_the_table_tells_a_newcomer_of_an_earlier_term_that_was_put_back,
    ),
    Mutant(
        "older-write-of-seat-starts-wait",
        never,
        upkeep.test_an_older_write_that_is_put_back_on_a_seat_counts_as_a_reset,
    ),
    Mutant(
        "edited-claims-start-wait",
        becomes("it and note.renewed != last.spec.renewed"),
        upkeep.test_claims_that_an_outside_edit_erased_count_as_a_reset,
    ),
    Mutant(
        "change-to-empty-seat-starts-wait",
        removed,
        upkeep.test_a_seat_that_changed_unseen_and_is_empty_may_hide_a_claim,
        beyond_the_search=RARE,
    ),
    Mutant(
        "no-start-beside-other-count",
        removed,
        upkeep.test_another_count_stands_by_until_most_have_it_and_the_old_work_has_ended,
    ),
    Mutant(
        "no-list-at-rest",
        never,
        upkeep.test_at_rest_each_member_sends_one_request_in_each_retry_period,
    ),
    Mutant(
        "load-waits-for-own-stamp",
        becomes("not self._is_stamped"),
        saves.test_no_save_of_the_last_owner_lands_after_a_load,
    ),
    Mutant(
        "stamping-keeps-saved-values",
        becomes("it if self._is_stamped else dict(Record().saved)"),
        saves.test_the_next_owner_loads_what_the_last_one_saved,
    ),
    Mutant(
        "higher-stamp-ends-term",
        never,
        saves.test_an_owner_that_finds_a_higher_stamp_has_lost_the_shard_and_claims_it_anew,
        beyond_the_search="two owners at once take a reset, which excuses their saves too",
    ),
    Mutant(
        "other-stamp-ends-term-after-etcd-restore",
        never,
        saves.test_an_owner_that_finds_a_lower_stamp_after_a_restore_writes_nothing_over_it,
        beyond_the_search=RARE,
    ),
    Mutant(
        "token-counts-as-seen-version",
        becomes("0"),
        saves.test_an_owner_takes_a_version_below_its_own_token_for_a_restore,
        beyond_the_search=RARE,
    ),
    Mutant(
        "copy-replaces-missing-values",
        never,
        saves.test_the_owner_writes_its_own_copy_over_a_deletion_and_warns,
    ),
    Mutant(
        "copy-replaces-values-of-earlier-owner",
        never,
        write_backs.test_the_later_of_two_owners_wins_whichever_writes_back_first,
    ),
    Mutant(
        "copy-spares-own-later-values",
        always,
        write_backs.test_no_owner_writes_back_checkpoints_that_an_operator_removed,
    ),
    Mutant(
        "copy-replaces-own-older-values",
        never,
        write_backs.test_an_idle_owner_writes_over_an_older_copy_that_replaced_its_lease,
    ),
    Mutant(
        "copy-spares-values-of-later-owner",
        removed,
        write_backs.test_a_write_back_overwrites_nothing_that_a_later_owner_saved,
    ),
    Mutant(
        "stamps-order-checkpoints-first",
        becomes("0"),
        write_backs.test_a_write_back_overwrites_nothing_that_a_later_owner_saved,
        beyond_the_search=RARE,
    ),
    Mutant(
        "copy-spares-other-owner-after-etcd-restore",
        never,
        write_backs.test_a_write_back_leaves_values_alone_whose_stamp_is_from_before_a_restore,
        beyond_the_search=RARE,
    ),
    Mutant(
        "checkpoints-are-listed-periodically",
        never,
        write_backs.test_an_idle_owner_puts_a_deleted_lease_back_within_a_minute,
    ),
    Mutant(
        "checkpoints-are-checked-after-work",
        removed,
        write_backs.test_an_owner_puts_a_deleted_lease_back_before_its_shard_moves,
    ),
    Mutant(
        "claim-stays-until-checkpoints-are-checked",
        becomes("it if after_reset else 0"),
        write_backs.test_an_owner_puts_a_deleted_lease_back_before_its_shard_moves,
    ),
    Mutant(
        "unchecked-shard-is-reclaimed-after-reset",
        never,
        write_backs.test_no_other_member_starts_a_shard_during_its_write_back_after_a_reset,
        beyond_the_search=RARE,
    ),
    Mutant(
        "release-waits-for-checkpoint-check",
        always,
        write_backs.test_an_owner_puts_a_deleted_lease_back_before_it_releases_its_seat,
    ),
    Mutant(
        "exit-waits-for-write-backs",
        removed,
        write_backs.test_a_stop_right_after_all_leases_were_deleted_waits_for_the_write_back,
    ),
    Mutant(
        "no-load-if-other-count-saved-later",
        never,
        counts.test_a_new_count_can_neither_load_nor_save_while_the_old_one_has_checkpoints,
    ),
    Mutant(
        "own-checkpoints-may-be-outdated",
        removed,
        counts.test_going_back_to_a_count_loads_none_of_its_stale_checkpoints,
    ),
    Mutant(
        "new-list-after-having-no-shard",
        removed,
        counts.test_a_member_that_stood_by_looks_again_at_what_the_other_count_saved,
        beyond_the_search=RARE,
    ),
    Mutant(
        "schedule-records-are-written-back-too",
        becomes("it and section is Section.STATE"),
        carry_over.test_an_owner_puts_back_deleted_schedule_records_beside_later_checkpoints,
    ),
    Mutant(
        "list-spares-later-copy",
        becomes("{*unreadable, *busy}"),
        keys.test_a_list_that_was_sent_before_a_save_does_not_undo_it,
    ),
    Mutant(
        "schedules-are-carried-over",
        never,
        carry_over.test_the_new_shards_go_on_after_the_slot_that_all_the_old_ones_finished,
    ),
    Mutant(
        "slot-that-some-shard-missed-stays-open",
        never,
        carry_over.test_a_slot_that_only_some_old_shards_had_finished_stays_open_as_if_tried_once,
    ),
    Mutant(
        "no-finished-slot-starts-afresh",
        becomes("min(records, key=lambda record: record.due)"),
        carry_over.test_a_slot_that_only_some_old_shards_had_finished_stays_open_as_if_tried_once,
    ),
    Mutant(
        "creating-write-carries-no-save",
        always,
        keys.test_a_save_that_arrives_after_the_next_owner_has_found_its_lease_deleted_is_not_stored,
    ),
    Mutant(
        "only-later-list-shows-absence",
        becomes("self._first_calls.hold(unit, calls, lists.done + 1)"),
        keys.test_keys_do_not_go_by_a_list_that_was_sent_before_they_loaded,
        beyond_the_search=RARE,
    ),
    Mutant(
        "no-save-outlives-work-of-key",
        removed,
        keys.test_a_removed_key_keeps_its_checkpoints_and_writes_no_save_that_was_waiting,
        beyond_the_search="the judge lets a removed key's last save land, as it may have been sent",
    ),
    Mutant(
        "keys-are-checked-with-their-shard",
        becomes("[unit for unit in it if not isinstance(unit, Key)]"),
        keys.test_a_removed_keys_deleted_lease_is_put_back_before_its_shard_moves,
    ),
    Mutant(
        "lost-label-is-put-back",
        removed,
        keys.test_a_keys_lease_gets_its_label_back_so_that_the_next_owners_list_shows_it,
        beyond_the_search="no fault removes a label",
    ),
]
