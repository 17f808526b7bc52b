"""The rules of fast failover, one story at a time."""

import pytest

from aioleader._core import messages as m
from aioleader._core.lease.campaign import MOST_FOLLOWED
from aioleader._core.timing import Timing
from tests.simulation import pod_faults
from tests.simulation.client_go import GoReplica
from tests.simulation.judge import Limit
from tests.simulation.link import LOST
from tests.simulation.pods import RELIST, Pod
from tests.simulation.scripted import ScriptedReplica, ScriptedWorld, takes_over

REPORTED = RELIST + 0.3


class Unmarked(ScriptedReplica):
    """A replica without fast failover."""


def start(world, pod, *timings, leak=None, kind=ScriptedReplica):
    """Start a process in the pod of this name, which is also its identity."""
    process = kind(world, pod, Timing.checked(*timings))
    (world.pods.get(pod) or Pod(world, pod, leak)).start(process, kind not in (GoReplica, Unmarked))
    world.wait()
    return process


def pair(**options):
    world = ScriptedWorld()
    return world, start(world, "a", **options), start(world, "b")


def kill(world, process):
    process.exit()
    world.wait(REPORTED)


def cut_off(holder):
    """It works on until its deadline, whatever becomes of the Lease."""
    assert holder.world.store.head.true_term.owner is holder
    holder.link.cut()


def visit(world):
    """A newcomer believes the proof, takes the Lease and releases it."""
    newcomer = start(world, "newcomer")
    assert newcomer.leads
    newcomer.stop()
    world.wait(0.5)


# 1 and 2. What is proof.


def test_a_death_is_followed_as_soon_as_it_is_reported():
    world, a, b = pair()
    world.wait(5)
    kill(world, a)
    assert [each.by_proof for _, each in b.actions if isinstance(each, m.Begin)] == [True]


def test_a_lone_replica_finds_the_proof_in_the_last_state_of_its_own_pod():
    world = ScriptedWorld()
    start(world, "a").exit()
    again = start(world, "a")
    world.wait(REPORTED)
    assert again.leads


def test_kills_in_quick_succession_are_each_followed():
    world = ScriptedWorld()
    fleet = [start(world, name) for name in "abcdef"]
    for _ in range(5):
        kill(world, next(each for each in fleet if each.leads))
        assert sum(each.leads for each in fleet) == 1


def test_a_follower_that_has_no_proof_yet_of_an_earlier_holder_keeps_looking_for_it():
    world, a, b = pair()
    c = start(world, "c", kind=lambda *given: ScriptedReplica(*given, may_watch=False))
    c.link.events = LOST
    kill(world, a)
    world.wait(2)
    c.link.heal()
    kill(world, b)
    assert not c.leads
    a.pod.tell(a.pod.reports[-1])
    world.wait()
    assert c.leads


def test_a_write_that_lands_after_its_writers_death_is_proven_again_at_once():
    world, a, b = pair()
    world.until(1.9)
    a.link.out = 1.5
    b.stand_back(3)
    world.wait(0.2)
    kill(world, a)
    a.pod.reports.clear()
    world.wait(2)
    assert b.leads


def test_the_death_of_the_last_container_proves_nothing_of_the_present_one():
    world = ScriptedWorld()
    kill(world, start(world, "a"))
    a, b = start(world, "a"), start(world, "b")
    world.wait(20)
    assert (a.leads, b.tokens) == (True, [])


def test_only_a_follower_watches_pods_and_never_for_its_own_process():
    world, a, b = pair()
    assert b.campaign.processes_to_follow(world.now) == [a.process_id]
    kill(world, a)
    assert b.campaign.processes_to_follow(world.now) == []
    world.store.edit(holder="someone")
    world.wait()
    assert b.campaign.processes_to_follow(world.now) == []


def test_holders_that_keep_changing_open_only_a_few_watches():
    world, _, b = pair()
    b.stand_back(60)
    for number in range(6):
        world.store.edit(holder="", duration=None, term_annotation=None)
        world.store.delete()
        world.wait()
        start(world, f"p{number}").link.cut()
    assert len(b.campaign.processes_to_follow(world.now)) == MOST_FOLLOWED


# 3. What is not.


def holder_survives(fault, leak=None):
    world, a, b = pair(leak=leak)
    fault(a, 60)
    world.wait(20)
    return a.leads and not b.tokens


def test_a_container_that_the_runtime_has_lost_is_not_dead():
    assert holder_survives(pod_faults.lost_container)


def test_an_exit_code_that_the_runtime_made_up_is_no_proof():
    assert holder_survives(pod_faults.lost_shim)


def test_a_sidecar_that_dies_quoting_the_lease_proves_nothing():
    assert holder_survives(pod_faults.sidecar_dies)


@pytest.mark.parametrize("fault", [pod_faults.forced_deletion, pod_faults.node_given_up])
def test_a_pod_that_is_deleted_or_failed_proves_nothing(fault):
    assert holder_survives(fault)


def test_a_containers_end_proves_nothing_in_a_pod_that_shares_processes():
    assert holder_survives(pod_faults.first_process_dies, "shareProcessNamespace")


def test_a_containers_end_proves_nothing_in_a_pod_with_host_pid():
    assert holder_survives(pod_faults.first_process_dies, "hostPID")


def test_the_end_of_an_ephemeral_container_proves_nothing():
    assert holder_survives(pod_faults.first_process_dies, "ephemeral")


# 4. What a proof ends.


def namesake_after_a_death(kind):
    """`a` died, and one of this `kind` leads in its pod. `b` saw both, and has the proof."""
    world, a, b = pair()
    b.link.cut()
    old = world.store.record
    a.exit()
    namesake = start(world, "a", kind=kind)
    while world.store.head.true_term.owner is not namesake:
        world.wait()
    b.link.heal()
    world.wait(REPORTED)
    a.pod.tell(a.pod.reports[-1])
    world.wait(12)
    return world, namesake, b, old


def test_a_go_replica_with_a_dead_holders_identity_and_annotations_is_waited_for():
    world, gopher, b, _ = namesake_after_a_death(GoReplica)
    newcomer = start(world, "c")
    assert (world.store.head.true_term.owner, b.tokens, newcomer.tokens) == (gopher, [], [])


def test_a_replica_with_a_dead_holders_identity_and_no_fast_failover_is_waited_for():
    world, namesake, b, _ = namesake_after_a_death(Unmarked)
    assert (world.store.head.true_term.owner, b.tokens) == (namesake, [])


def test_a_longer_duration_of_a_go_replica_with_the_same_identity_is_believed():
    world = ScriptedWorld()
    start(world, "a", 4).exit()
    gopher = start(world, "a", kind=GoReplica)
    b = start(world, "b", 4)
    cut_off(gopher)
    world.store.delete()
    assert takes_over(world, b, after=15)


def test_a_go_replicas_longer_duration_looks_edited_if_the_last_holder_named_no_process():
    world = ScriptedWorld()
    start(world, "a", 4, kind=Unmarked).exit()
    gopher = start(world, "a", kind=GoReplica)
    b = start(world, "b", 4)
    cut_off(gopher)
    world.store.delete()
    assert takes_over(world, b, after=4)
    assert world.judge.excused == {Limit.GO_NAMESAKE: 1}


def test_a_proof_ends_no_wait_that_a_reset_began():
    world, a, b = pair()
    world.store.delete()
    a.exit()
    assert takes_over(world, b, after=15)


def old_term_over_a_later_one(*, witness_saw_it=True):
    """`a` is dead, and its write is back over that of `b`, which still works. `c` saw `b`'s."""
    world, a, b = pair()
    if witness_saw_it:
        c = start(world, "c")
        c.stand_back(2)
    old = world.store.record
    kill(world, a)
    if not witness_saw_it:
        c = start(world, "c")
    cut_off(b)
    return world, c, old


def test_a_proof_ends_no_wait_for_another_holder():
    world, c, old = old_term_over_a_later_one(witness_saw_it=False)
    world.store.edit(transitions=0)  # So that `c` cannot tell the old term from a new one.
    world.wait()
    world.store.put_back(old)
    assert takes_over(world, c, after=15)


def test_a_term_that_comes_back_is_a_reset():
    world, c, old = old_term_over_a_later_one()
    world.store.edit(transitions=0)
    world.wait()
    world.store.put_back(old)
    visit(world)
    assert not c.tokens


def test_a_term_with_fewer_transitions_is_a_reset():
    world, c, old = old_term_over_a_later_one(witness_saw_it=False)
    world.store.put_back(old)
    visit(world)
    assert not c.tokens


def test_a_write_that_comes_back_over_a_go_replica_with_the_same_identity_is_a_reset():
    world, gopher, b, old = namesake_after_a_death(GoReplica)
    cut_off(gopher)
    world.store.put_back(old)
    visit(world)
    assert not b.tokens


def test_renewals_are_no_resets_so_a_polite_handover_stays_fast():
    world, a, b = pair()
    world.wait(5)
    a.stop()
    world.wait()
    assert b.leads
