"""How long the Lease goes without a leader, and what waiting for that costs."""

import contextlib
import signal
import time
from collections import defaultdict
from datetime import datetime

import psutil

from benchmarks.arena import (
    DURATION,
    ELECTORS,
    FLOOR,
    GO,
    OURS,
    PYTHON_PEERS,
    each,
    fault_trials,
    random_phase,
)
from tests.support.waiting import wait_until

IDLE = 160  # These seconds include two of an idle follower's reads.
CROWD = 50


def handover(arena, trials, electors=(*ELECTORS, FLOOR), idle=IDLE):
    """Every pair first idles, for longer than the server keeps an unused connection."""
    samples = defaultdict(list)
    with arena.pairs(list(electors), trials) as pairs:
        time.sleep(3)
        since = time.time()
        time.sleep(idle)
        for pair in pairs:
            for role in ("leader", "follower"):
                user = arena.user(pair.elector, role)
                names = (pair.lease, f"{pair.lease}.leader")  # The second is the leader's pod.
                sent = arena.cluster.requests(user, since=since)
                count = sum(one.time < since + idle and one.name in names for one in sent)
                samples[f"requests/{role}/{pair.elector}"].append(count * 60 / idle)
            rss = psutil.Process(pair.leader.process.pid).memory_info().rss
            samples[f"rss/{pair.elector}"].append(rss)

        def trial(pair):
            random_phase()
            signalled = time.monotonic()
            pair.leader.process.signal(signal.SIGTERM)
            gap = pair.follower.wait_until_leading() - signalled
            samples[f"sigterm/{pair.elector}"].append(gap)
            pair.leader.process.wait()
            pair.close()

        # Those that take seconds go side by side. The others then have the machine to themselves.
        if slow := [pair for pair in pairs if pair.elector in (GO, *PYTHON_PEERS)]:
            each(trial, slow)
        each(trial, [pair for pair in pairs if pair not in slow], at_once=1)
    return samples


def takeover(arena, trials):
    """Time the takeover from the expiry: the `renewTime` of the cut-off leader, plus one
    duration."""
    samples = defaultdict(list)

    def trial(pair, number):
        random_phase()
        signalled = time.time()
        pair.leader.process.signal(number)
        time.sleep(1)
        renewed = arena.cluster.lease(arena.namespace, pair.lease)["spec"]["renewTime"]
        first_step = pair.follower.wait_until_leading() + time.time() - time.monotonic()
        late = first_step - datetime.fromisoformat(renewed).timestamp() - DURATION
        samples[f"{number.name.lower()}/{pair.elector}"].append(late)
        samples[f"{number.name.lower()}/gap/{pair.elector}"].append(first_step - signalled)

    for number, electors in [(signal.SIGKILL, ELECTORS), (signal.SIGSTOP, [OURS])]:
        with arena.pairs(electors, fault_trials(trials)) as pairs:
            time.sleep(3)
            each(lambda pair, number=number: trial(pair, number), pairs)
    return samples


def cancellation(arena, trials):
    """Time the cancellation: from the deadline that `term.remaining` last gave, to the work's
    `finally`."""

    def trial(pair):
        random_phase()
        pair.proxy.black_hole()
        return float(pair.leader.process.wait_for("^late").text.split()[1])

    with arena.pairs([OURS], fault_trials(trials), proxied=True) as pairs:
        return {"cancel": each(trial, pairs)}


def crowd(arena, trials):
    """Each trial takes one candidate away, so the last one has 50."""
    samples, lease = defaultdict(list), arena.new_lease()
    with contextlib.ExitStack() as stack:
        alive = each(
            lambda n: arena.start(stack, OURS, lease, "crowd", f"candidate-{n}"),
            range(CROWD + trials - 1),
        )

        def find_leader():
            time.sleep(1)  # Polling any sooner would take CPU from the handover.
            return wait_until(lambda: [one for one in alive if one.process.find("^leads")])[0]

        leader = find_leader()
        for _ in range(trials):
            random_phase()
            alive.remove(leader)
            since, signalled = time.time(), time.monotonic()
            leader.process.signal(signal.SIGTERM)
            leader = find_leader()
            samples["crowd/sigterm"].append(leader.wait_until_leading() - signalled)
            time.sleep(2)
            conflicts = arena.cluster.requests(arena.user(OURS, "crowd"), since=since, status=409)
            samples["crowd/conflicts"].append(len(conflicts))
            samples["crowd/late conflicts"].append(sum(c.time > since + 1 for c in conflicts))
    return samples
