"""For how many seconds two replicas work at once under each fault."""

import itertools
import signal
import time
from collections import defaultdict

from benchmarks.arena import ELECTORS, GO, each, fault_trials, random_phase

WINDOW = 35
FAULTS = ["black hole", "dead connections", "freeze", "deleted Lease", "same identity"]


def overlap(arena, trials):
    samples = defaultdict(list)

    def trial(case):
        fault, elector = case
        identity = "twin" if fault == "same identity" else None
        pair = arena.pair(elector, proxied=fault in FAULTS[:2], identity=identity)
        try:
            samples[f"overlap/{fault}/{elector}"].append(_observe(arena, pair, fault))
        finally:
            pair.close()

    # kube-scheduler makes up its own identity.
    cases = [case for case in itertools.product(FAULTS, ELECTORS) if case != ("same identity", GO)]
    each(trial, cases * fault_trials(trials), at_once=60)
    return samples


def _observe(arena, pair, fault):
    time.sleep(1)
    random_phase()
    start = time.monotonic()
    end = start + WINDOW
    if fault == "black hole":
        pair.proxy.black_hole()
    elif fault == "dead connections":
        pair.proxy.kill_open()
    elif fault == "deleted Lease":
        arena.cluster.delete_lease(arena.namespace, pair.lease)
    elif fault == "freeze":
        pair.leader.process.signal(signal.SIGSTOP)
        time.sleep(20)
        start = time.monotonic()  # A frozen process does no work.
        pair.leader.process.signal(signal.SIGCONT)
    time.sleep(end - time.monotonic())
    return sum(
        max(0.0, min(a[1], b[1], end) - max(a[0], b[0], start))
        for a, b in itertools.product(
            pair.leader.work_periods(end), pair.follower.work_periods(end)
        )
    )
