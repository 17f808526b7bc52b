"""Fast failover: how soon a crash is followed."""

import contextlib
import random
import signal
import time
from collections import defaultdict

import click

from benchmarks.arena import DURATION, RETRY, Candidate, program
from tests.pods import namespaces, programs
from tests.pods.fleet import PodFleet
from tests.pods.node import Node
from tests.support.binaries import UnavailableError
from tests.support.replicas import timings

TIMINGS = timings(DURATION, 10, RETRY)
POD_RULE = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "watch"]}


def can_run_pods():
    """A machine that cannot run a kubelet says why, and leaves out the parts that need one."""
    try:
        namespaces.require()
        programs.fetch()
    except UnavailableError as error:
        click.echo(f"not measured. {error} ", nl=False, err=True)
        return False
    return True


def crash_pods(arena, trials):
    """On a node with a cluster of its own. Each killed pod is replaced by a new one, since the
    kubelet delays the restart of a container that keeps ending.

    The time of the kubelet's report is the arrival of its status write, from the audit log.
    """
    if not can_run_pods():
        return {}
    with Node() as node:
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
