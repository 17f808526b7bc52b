"""What ranks and named successors cost, and how soon a terminating leader makes way."""

import contextlib
import json
import random
import signal
import time
from collections import defaultdict

from benchmarks.arena import OURS, Candidate, program, random_phase
from tests.support.pods import LABEL_RULE, Pods
from tests.support.waiting import wait_until

IDLE = 80  # These seconds include one of an idle follower's reads.
ROLES = ("leader", "follower")
PAIRS = {
    "plain": [{}, {}],
    "rank 0": [{"rank": 0, "preempt_after": 10}] * 2,
    "named": [{"rank": 3, "successor": "follower"}, {"rank": 4, "successor": "leader"}],
}


def start_candidate(arena, stack, lease, role, identity, options):
    process = program(
        "choosing", arena.kubeconfig(OURS, role), lease, identity, json.dumps(options)
    )
    Candidate(stack.enter_context(process), is_go=False).wait_until_ready()
    return process


def start_pair(arena, stack, lease, both_options):
    return [
        start_candidate(arena, stack, lease, role, role, options)
        for role, options in zip(ROLES, both_options, strict=True)
    ]


def requests_at_rest(arena, lease, prefix):
    """Let the pair on `lease` idle, and count each one's requests a minute."""
    time.sleep(3)
    since, samples = time.time(), {}
    time.sleep(IDLE + 1)
    for role in ROLES:
        sent = arena.cluster.requests(arena.user(OURS, role), since=since, name=lease)
        count = sum(one.time < since + IDLE for one in sent)
        samples[f"{prefix}/requests/{role}"] = [count * 60 / IDLE]
    return samples


def requests_with_ranks(arena, trials):
    with contextlib.ExitStack() as stack:
        start_pair(arena, stack, lease := arena.new_lease(), PAIRS["rank 0"])
        return requests_at_rest(arena, lease, "successor")


def successor(arena, trials):
    """The same processes swap again and again, and the pairs take turns.

    Three pairs swap: with no ranks and with rank 0 by `resign()`, and with ranks 3 and 4 by
    `resign(to=)`.
    """
    samples = defaultdict(list)
    with contextlib.ExitStack() as stack:
        pairs = {
            kind: start_pair(arena, stack, arena.new_lease(), both) for kind, both in PAIRS.items()
        }
        time.sleep(3)
        for _ in range(trials):
            for kind, pair in pairs.items():
                time.sleep(random.uniform(0.2, 0.6))
                samples[f"successor/{kind}"].append(swap(*pair))
                pair.reverse()
    return samples


def swap(leader, follower):
    """The seconds from the end of the leader's work to the follower's first step."""
    asked = time.monotonic()
    leader.signal(signal.SIGUSR1)
    lines = follower.wait_for("^leads", after=asked), leader.wait_for("^ends", after=asked)
    began, ended = (float(line.text.split()[1]) for line in lines)
    return began - ended


def terminating(arena, trials):
    """Each trial deletes the leader's pod, and its successor leads in the next."""
    pods, lease, gaps = Pods(arena.cluster, arena.namespace), arena.new_lease(), []
    arena.kubeconfig(OURS, "labelled")
    arena.cluster.grant(arena.user(OURS, "labelled"), [LABEL_RULE], arena.namespace)
    with contextlib.ExitStack() as stack:

        def start(number):
            pods.create(f"web-{number}")
            return start_candidate(
                arena, stack, lease, "labelled", f"web-{number}", {"labelled": True}
            )

        watch = stack.enter_context(arena.cluster.watch(pods.path))
        leader = start(0)
        wait_until(pods.labelled)
        for number in range(trials):
            follower = start(number + 1)
            random_phase()
            deleted = time.monotonic()
            pods.delete(f"web-{number}")
            moved = watch.wait_for(f'"name":"web-{number + 1}".*"leader":"true"', after=deleted)
            gaps.append(moved.time - deleted)
            leader.close()
            leader = follower
    return {"terminating/label": gaps}
