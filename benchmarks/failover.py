"""Fast failover: how soon a crash is followed, and what the option costs while nothing crashes."""

import contextlib
import random
import signal
import sys
import time
from collections import defaultdict

import click

from benchmarks.arena import DURATION, OURS, RETRY, Arena, Candidate, program
from benchmarks.handover import handover
from tests.pods.fleet import PodFleet
from tests.pods.node import Node
from tests.pods.recordings import Replay
from tests.pods.stand_in import StandInPod
from tests.support.binaries import UnavailableError
from tests.support.paths import CHECKOUT
from tests.support.processes import Process
from tests.support.replicas import timings

FAST = "fast"
TIMINGS = timings(DURATION, 10, RETRY)
_POD_RULE = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "watch"]}


def crash_pods(arena, trials):
    """On a node with a cluster of its own. Each killed pod is replaced by a new one, since the
    kubelet delays the restart of a container that keeps ending."""
    with contextlib.ExitStack() as stack:
        try:
            node = stack.enter_context(Node())
        except UnavailableError as error:
            click.echo(f"not measured. {error} ", nl=False, err=True)
            return {}
        samples = defaultdict(list)
        fleet = PodFleet(node, node.namespace(), fast_failover=True)
        (leader,) = fleet.elect(TIMINGS, 1)
        for _ in range(trials):
            follower = fleet.start(TIMINGS)
            follower.wait_until_campaigning()
            follower.pod.wait_until_ready()
            # The kubelet looks at its containers once a second, and has just done so.
            time.sleep(0.5 + random.random())
            killed, to_wall = leader.container.kill(), time.time() - time.monotonic()
            time.sleep(1.5)  # Polling any sooner would take CPU from the takeover.
            first_step = follower.wait_for("start").time
            report, *_ = node.cluster.requests(
                "kubelet", since=killed + to_wall, verb="patch", name=leader.pod.name
            )
            samples["crash/pods"].append(first_step - killed)
            samples["crash/report"].append(first_step + to_wall - report.time)
            leader.pod.delete(force=True)
            leader = follower
        fleet.check_one_at_a_time()
        return samples


def crash_local(arena, trials):
    """Each trial kills the leader of two processes, and its successor gets a new follower."""
    gaps = []
    with contextlib.ExitStack() as stack:

        def start():
            process = program("fast", "local", arena.folder / "leases", "job", f"{random.random()}")
            candidate = Candidate(stack.enter_context(process), is_go=False)
            candidate.wait_until_ready()
            return candidate

        leader = start()
        leader.wait_until_leading()
        for _ in range(trials):
            follower = start()
            time.sleep(0.5 + random.random())
            killed = time.monotonic()
            leader.process.signal(signal.SIGKILL)
            gaps.append(follower.wait_until_leading() - killed)
            leader = follower
    return {"crash/local": gaps}


def fast_at_rest(arena, trials):
    """The `handover` part, for pairs with fast failover beside plain ones."""
    samples = handover(_ArenaWithPods(arena.cluster, arena.folder), trials, (OURS, FAST))
    if not arena.cluster.requests(verb="watch", resource="pods"):
        raise RuntimeError("no follower watched a pod, so fast failover was not at work")
    return {f"fast/{key}": values for key, values in samples.items()}


class _ArenaWithPods(Arena):
    """Gives each candidate a pod. A leader outside a pod names none, and its followers would have
    nothing to watch."""

    def __init__(self, cluster, folder):
        super().__init__(cluster, folder)
        for role in ("leader", "follower"):
            cluster.grant(self.user(FAST, role), [_POD_RULE], self.namespace)

    def launch(self, elector, kubeconfig, lease, identity):
        if elector != FAST:
            return super().launch(elector, kubeconfig, lease, identity)
        replay = Replay(self.cluster, self.namespace, "killed", f"{lease}.{identity}")
        launcher = StandInPod(replay, self.folder).launcher
        arguments = ["benchmarks/programs/fast.py", "kubernetes", kubeconfig, lease, identity]
        command = [sys.executable, "-P", *launcher, *arguments]
        return Process(command, cwd=CHECKOUT, env={"PYTHONPATH": CHECKOUT})
