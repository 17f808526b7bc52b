"""The rules of writing back saved data."""

from tests.core.lease import test_restoring as cases
from tests.simulation.rules.edits import always, becomes, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "lost-data-is-restored",
        always,
        cases.test_a_follower_restores_the_data_if_the_holder_is_gone,
    ),
    Mutant(
        "copy-is-kept-until-restored",
        removed,
        cases.test_an_acquisition_carries_the_data_if_no_restore_has_got_through,
    ),
    Mutant(
        "deleted-lease-stays-absent-briefly",
        becomes("it - RECREATE_AFTER"),
        cases.test_a_deleted_lease_stays_absent_for_a_second_so_that_kubectl_can_replace_it,
    ),
    Mutant(
        "restore-before-leaving",
        removed,
        cases.test_a_replica_that_is_leaving_restores_the_data_first,
    ),
    Mutant(
        "acquisition-carries-own-saves",
        becomes("writer.acquire(record, current, self._now)"),
        cases.test_an_acquisition_carries_the_data_if_no_restore_has_got_through,
    ),
    Mutant(
        "restore-is-no-release",
        becomes('self._view.record or Record(Spec("", 1, "", "now"))'),
        cases.test_a_restored_lease_is_neither_acquired_nor_released,
    ),
    Mutant(
        "absent-data-is-always-restored",
        becomes("it and not version"),
        cases.test_the_data_is_restored_under_a_go_replica_which_keeps_its_term,
    ),
    Mutant(
        "restore-spares-saves-of-newcomer",
        becomes("shown.sequence < own.sequence"),
        cases.test_what_a_newcomer_has_saved_is_not_overwritten_even_if_its_clock_is_behind,
    ),
]
