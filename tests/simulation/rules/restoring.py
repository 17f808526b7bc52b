"""The rules of writing back saved data."""

from aioleader._core import restorer
from aioleader._core.campaign import Campaign
from aioleader._core.restorer import Restorer
from aioleader._core.saved import Saved
from aioleader._core.saves import Saves
from tests.core import test_restoring as stories
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "save 7: lost data is written back",
        Campaign._restore_at,
        "self._restorer.due_at(self._now.time, work_runs=work_runs)",
        "inf",
        stories.test_a_follower_restores_the_data_if_the_holder_is_gone,
        safety=True,
    ),
    Mutant(
        "save 7: a candidate keeps its copy",
        Saves.see,
        "section in restoring or ",
        "",
        stories.test_an_acquisition_carries_the_data_if_no_restore_has_got_through,
        safety=True,
    ),
    Mutant(
        "save 7: the holder does not wait for its work to end",
        Campaign._restore_at,
        "if self.holding",
        "if self.role is not Role.FOLLOWER",
        stories.test_the_holder_restores_a_replaced_lease_at_once_even_while_its_work_cleans_up,
    ),
    Mutant(
        "save 7: the holder goes first",
        Restorer.due_at,
        "0.0 if self._was_holder or work_runs else FOLLOWERS_DELAY",
        "FOLLOWERS_DELAY",
        stories.test_the_holder_restores_a_replaced_lease_at_once_even_while_its_work_cleans_up,
    ),
    Mutant(
        "save 7: a deleted Lease is left absent for a moment",
        Restorer.due_at,
        " + RECREATE_AFTER",
        "",
        stories.test_a_deleted_lease_stays_absent_for_a_second_so_that_kubectl_can_replace_it,
    ),
    Mutant(
        "save 7: a candidate restores before it leaves",
        Campaign._has_departed,
        " and not self.has_saves_to_restore",
        "",
        stories.test_a_replica_that_is_leaving_restores_the_data_first,
        safety=True,
    ),
    Mutant(
        "save 7: an acquisition carries the copy",
        Campaign._next_write,
        "self._with_own_saves(writer.acquire(record, standing, self._now))",
        "writer.acquire(record, standing, self._now)",
        stories.test_an_acquisition_carries_the_data_if_no_restore_has_got_through,
        safety=True,
    ),
    Mutant(
        "save 7: a restore holds up no takeover",
        Campaign._review_own_restore,
        "if is_restoring and",
        "if is_restoring and False and",
        stories.test_an_acquisition_carries_the_data_if_no_restore_has_got_through,
    ),
    Mutant(
        "save 7: restores back off",
        Restorer.due_at,
        "self._retry_at",
        "-inf",
        stories.test_a_tool_that_keeps_removing_the_data_makes_nobody_spin,
    ),
    Mutant(
        "save 7: a blank Lease is marked as held",
        Restorer.write,
        "claim=Claim(duration=self._view.duration)",
        "claim=None",
        stories.test_a_restored_lease_keeps_a_newcomer_waiting,
    ),
    Mutant(
        "save 7: also with no data, by a holder whose work still runs",
        Campaign._restore_at,
        "self.role is Role.OUSTED",
        "False",
        stories.test_a_holder_whose_work_still_runs_keeps_a_newcomer_from_a_replaced_lease,
    ),
    Mutant(
        "save 7: and by nobody else",
        Campaign._restore_at,
        "self.role is Role.OUSTED",
        "True",
        stories.test_a_lease_that_held_no_saved_data_is_not_made_anew_before_its_time,
    ),
    Mutant(
        "save 7: but not one that a holder has written",
        Restorer._looks_free_too_soon,
        "not (record.is_held or record.spec.renewed) and now < self._view.free_at",
        "not record.is_held",
        stories.test_a_restore_does_not_make_a_released_lease_look_held,
    ),
    Mutant(
        "save 7: a restore is no release",
        Restorer.write,
        'Spec(holder="")',
        'Spec("", 1, "", "now")',
        stories.test_a_restored_lease_is_neither_claimed_nor_released,
        safety=True,
    ),
    Mutant(
        "save 7: an absent annotation is restored under any holder",
        restorer._may_replace,
        "shown.text is None",
        "shown.text is None and not version",
        stories.test_the_data_is_restored_under_a_go_replica_which_keeps_its_term,
        safety=True,
    ),
    Mutant(
        "save 7: a newcomer's saves stand",
        restorer._may_replace,
        "shown.order < own.order",
        "shown.sequence < own.sequence",
        stories.test_what_a_newcomer_has_saved_is_not_overwritten_even_if_its_clock_is_behind,
        safety=True,
    ),
    Mutant(
        "save 7: so do those of commit 1837843",
        restorer._may_replace,
        "shown.is_dated and ",
        "",
        stories.test_a_copy_that_commit_1837843_has_changed_is_never_restored_over,
    ),
    Mutant(
        "save 7: another store's versions prove nothing",
        restorer._may_replace,
        " and own.written_on <= version",
        "",
        stories.test_a_copy_with_another_clusters_versions_is_never_restored_over_a_newcomers_saves,
    ),
    Mutant(
        "save 7: a newcomer adopts no older copy",
        Saved.supersedes,
        "self.order > own.order",
        "self.sequence > own.sequence",
        stories.test_a_newcomer_does_not_adopt_restored_data_in_place_of_its_own_saves,
    ),
    Mutant(
        "save 7: nor one from commit 1837843",
        Restorer.see,
        ".as_restored()",
        "",
        stories.test_a_newcomer_does_not_adopt_restored_data_in_place_of_its_own_saves,
    ),
    Mutant(
        "save 7: an older copy is replaced",
        restorer._may_replace,
        "shown.order < own.order",
        "False",
        stories.test_an_export_of_a_term_that_no_replica_saw_does_not_bring_back_its_old_copy,
    ),
]
