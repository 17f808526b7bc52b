"""The rules of fast failover."""

from tests.core.lease import test_proofs as cases
from tests.simulation.rules.edits import becomes, followed_by, never, preceded_by, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "each-container-has-own-hash",
        becomes('"0" * 32'),
        cases.test_the_death_of_the_last_container_proves_nothing_of_the_present_one,
    ),
    Mutant(
        "lease-holds-only-the-hash",
        becomes("nonce"),
        cases.test_a_sidecar_that_dies_quoting_the_lease_proves_nothing,
    ),
    Mutant(
        "last-state-is-proof-too",
        becomes('["state"]'),
        cases.test_a_lone_replica_finds_the_proof_in_the_last_state_of_its_own_pod,
    ),
    Mutant(
        "unknown-reason-is-no-proof",
        removed,
        cases.test_a_container_that_the_runtime_has_lost_is_not_dead,
    ),
    Mutant(
        "made-up-exit-code-is-no-proof",
        removed,
        cases.test_an_exit_code_that_the_runtime_made_up_is_no_proof,
    ),
    Mutant(
        "no-proof-with-shared-processes",
        removed,
        cases.test_a_containers_end_proves_nothing_in_a_pod_that_shares_processes,
    ),
    Mutant(
        "no-proof-with-host-pid",
        removed,
        cases.test_a_containers_end_proves_nothing_in_a_pod_with_host_pid,
    ),
    Mutant(
        "ephemeral-container-is-no-proof",
        becomes('[*it, "ephemeralContainerStatuses"]'),
        cases.test_the_end_of_an_ephemeral_container_proves_nothing,
    ),
    Mutant(
        "several-deaths-are-remembered",
        preceded_by("self._waits.dead.clear()"),
        cases.test_kills_in_quick_succession_are_each_followed,
    ),
    Mutant(
        "proof-ends-wait-for-that-process-only",
        becomes("() if self.dead else it"),
        cases.test_a_proof_ends_no_wait_for_another_holder,
    ),
    Mutant(
        "proof-keeps-wait-for-earlier-holder",
        becomes("{process: max(it.values())}"),
        cases.test_a_proof_ends_no_wait_for_another_holder,
    ),
    Mutant(
        "proof-keeps-wait-after-reset",
        followed_by("self._waits.for_reset = -inf"),
        cases.test_a_proof_ends_no_wait_that_a_reset_began,
    ),
    Mutant(
        "no-proof-for-go-holder-of-same-name",
        becomes("note and note.term == self.term"),
        cases.test_a_go_replica_with_a_dead_holders_identity_and_annotations_is_waited_for,
    ),
    Mutant(
        "go-holder-of-same-name-may-lengthen-duration",
        never,
        cases.test_a_longer_duration_of_a_go_replica_with_the_same_identity_is_believed,
    ),
    Mutant(
        "no-proof-for-later-term-of-same-name",
        becomes("note and (note.term != self.term or it) and self.term"),
        cases.test_a_replica_with_a_dead_holders_identity_and_no_fast_failover_is_waited_for,
    ),
    Mutant("returning-term-starts-wait", removed, cases.test_a_term_that_comes_back_is_a_reset),
    Mutant(
        "fewer-transitions-start-wait", removed, cases.test_a_term_with_fewer_transitions_is_a_reset
    ),
    Mutant(
        "returning-write-starts-wait",
        never,
        cases.test_a_write_that_comes_back_over_a_go_replica_with_the_same_identity_is_a_reset,
    ),
]
