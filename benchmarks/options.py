"""What state, schedules, fast failover and ranks cost in requests, and in a planned handover."""

import sys

from benchmarks.arena import OURS, WITH_SCHEDULES, WITH_STATE, Arena, each
from benchmarks.choosing import requests_with_ranks
from benchmarks.failover import POD_RULE
from benchmarks.handover import handover
from benchmarks.jobs import requests_after_triggers
from tests.pods.recordings import Replay
from tests.pods.stand_in import StandInPod
from tests.support.paths import CHECKOUT
from tests.support.processes import Process

FAST = "fast"


def options(arena, trials):
    """Three measures that mostly wait run side by side, each in a namespace of its own.

    Only the first is timed, and the other two have ended before its trials begin.
    """
    measures = [_handovers, requests_after_triggers, requests_with_ranks]
    results = each(lambda measure: measure(_ArenaWithPods(arena), trials), measures)
    return {key: values for result in results for key, values in result.items()}


def _handovers(arena, trials):
    """The `handover` part, for pairs with each option beside plain ones.

    With fast failover, each process has a pod with no kubelet behind it. The target allows a fifth
    more than a plain handover, for the noise between two medians.
    """
    samples = handover(arena, trials, (OURS, WITH_STATE, WITH_SCHEDULES, FAST))
    if not arena.cluster.requests(verb="watch", resource="pods"):
        raise RuntimeError("no follower watched a pod, so fast failover was not at work")
    return {f"options/{key}": values for key, values in samples.items()}


class _ArenaWithPods(Arena):
    """Gives each candidate with fast failover a pod. A leader outside a pod names none, and its
    followers would have nothing to watch."""

    def __init__(self, arena):
        super().__init__(arena.cluster, arena.folder)
        for role in ("leader", "follower"):
            self.cluster.grant(self.user(FAST, role), [POD_RULE], self.namespace)

    def launch(self, elector, kubeconfig, lease, identity):
        if elector != FAST:
            return super().launch(elector, kubeconfig, lease, identity)
        replay = Replay(self.cluster, self.namespace, "killed", f"{lease}.{identity}")
        launcher = StandInPod(replay, self.folder).launcher
        arguments = ["benchmarks/programs/fast.py", "kubernetes", kubeconfig, lease, identity]
        command = [sys.executable, "-P", *launcher, *arguments]
        return Process(command, cwd=CHECKOUT, env={"PYTHONPATH": CHECKOUT})
