"""What checkpoints and schedules cost."""

import contextlib
import json
import random
import signal
import time
from collections import defaultdict

from benchmarks.arena import OURS, program
from benchmarks.choosing import requests_at_rest, start_pair, swap

RUNS_AT_ONCE = {"schedules": (80, 800), "shards": (400, 4000)}
_OPERATED = [{"operated": True}] * 2


def jobs(arena, trials):
    """One process times saves beside bare writes, and then the starts of a schedule's slots.

    Saves and bare writes to another Lease alternate, 30 ms apart and 20 times for each trial. Each
    trial times two slots.
    """
    leases = arena.new_lease(), arena.new_lease()
    with program("saves", arena.kubeconfig(OURS, "saves"), *leases, trials) as process:
        samples = json.loads(process.wait_for("^{", 60 + 10 * trials).text)
    return {f"jobs/{key}": values for key, values in samples.items()}


def triggers(arena, trials):
    with contextlib.ExitStack() as stack:
        return _trigger(start_pair(arena, stack, arena.new_lease(), _OPERATED), trials)


def requests_after_triggers(arena, trials):
    with contextlib.ExitStack() as stack:
        _trigger(start_pair(arena, stack, lease := arena.new_lease(), _OPERATED), trials)
        return requests_at_rest(arena, lease, "triggers")


def _trigger(pair, trials):
    """The pair takes turns at a trigger and a plain handover."""
    samples = defaultdict(list)
    for _ in range(2 * trials):  # An even number, so that the first leader leads again.
        time.sleep(random.uniform(0.4, 0.8))
        asked, (leader, follower) = time.monotonic(), pair
        follower.signal(signal.SIGUSR2)
        lines = leader.wait_for("^runs", after=asked), follower.wait_for("^triggers", after=asked)
        ran, triggered = (float(line.text.split()[1]) for line in lines)
        samples["triggers/trigger"].append(ran - triggered)
        time.sleep(random.uniform(0.4, 0.8))
        samples["triggers/handover"].append(swap(*pair))
        pair.reverse()
    return samples


def runs_at_once(arena, trials):
    """The clock of a `FakeCluster` is moved on by a day, so that all schedules fall due at once."""
    samples = {}
    for kind, counts in RUNS_AT_ONCE.items():
        for count in counts:
            with program("many_runs", kind, count, max(trials // 3, 1)) as process:
                samples[f"runs/{kind}/{count}"] = json.loads(process.wait_for(r"^\[", 600).text)
    return samples
