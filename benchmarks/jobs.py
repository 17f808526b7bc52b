"""What checkpoints and schedules cost."""

import contextlib
import json
import random
import signal
import time
from collections import defaultdict

from benchmarks.arena import OURS, WITH_SCHEDULES, WITH_STATE, program
from benchmarks.choosing import ROLES, start_candidate, swap
from benchmarks.handover import IDLE, handover

RUNS_AT_ONCE = {"schedules": (80, 800), "shards": (400, 4000)}


def jobs(arena, trials, idle=IDLE):
    """Each figure is set against a plain one of the same run, on the same server."""
    leases = arena.new_lease(), arena.new_lease()
    with program("saves", arena.kubeconfig(OURS, "saves"), *leases, trials) as process:
        samples = json.loads(process.wait_for("^{", 60 + 10 * trials).text)
    samples |= handover(arena, trials, [OURS, WITH_STATE, WITH_SCHEDULES], idle)
    return {f"jobs/{key}": values for key, values in samples.items()}


def triggers(arena, trials, idle=IDLE / 2):
    """One pair of processes takes turns at a trigger and a plain handover, and then rests."""
    samples, lease = defaultdict(list), arena.new_lease()
    with contextlib.ExitStack() as stack:
        pair = [
            start_candidate(arena, stack, lease, role, role, {"operated": True}) for role in ROLES
        ]
        for _ in range(trials):
            for _ in ROLES:  # Two handovers, so that the first leader leads again.
                time.sleep(random.uniform(0.4, 0.8))
                asked, (leader, follower) = time.monotonic(), pair
                follower.signal(signal.SIGUSR2)
                lines = (
                    leader.wait_for("^runs", after=asked),
                    follower.wait_for("^triggers", after=asked),
                )
                ran, triggered = (float(line.text.split()[1]) for line in lines)
                samples["triggers/trigger"].append(ran - triggered)
                time.sleep(random.uniform(0.4, 0.8))
                samples["triggers/handover"].append(swap(*pair))
                pair.reverse()
        time.sleep(3)
        since = time.time()
        time.sleep(idle + 1)
        for role in ROLES:
            sent = arena.cluster.requests(arena.user(OURS, role), since=since, name=lease)
            count = sum(one.time < since + idle for one in sent)
            samples[f"triggers/requests/{role}"].append(count * 60 / idle)
    return samples


def runs_at_once(arena, trials):
    samples = {}
    for kind, counts in RUNS_AT_ONCE.items():
        for count in counts:
            with program("many_runs", kind, count, max(trials // 3, 1)) as process:
                samples[f"runs/{kind}/{count}"] = json.loads(process.wait_for(r"^\[", 600).text)
    return samples
