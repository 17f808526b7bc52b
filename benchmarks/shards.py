"""Shards, beside an election for each shard: their load, their balance, and how they move."""

import contextlib
import json
import random
import signal
import time
from collections import defaultdict
from datetime import datetime
from statistics import median

from benchmarks.arena import DURATION, OURS, RETRY, Arena, each, fault_trials, program, random_phase
from tests.shards.crew import Crew
from tests.shards.team import NAME
from tests.support.cluster import lease_rule
from tests.support.processes import Process
from tests.support.waiting import wait_until

SHARDS, ELECTIONS = "shards", "elections"
COUNT, REPLICAS = 256, 3
COUNTS = {SHARDS: COUNT, ELECTIONS: 64}
"""The renewals of as many elections would slow down everything that is measured beside them."""
COUNTS_AT_REST = {SHARDS: (16, COUNT, 4096), ELECTIONS: (COUNTS[ELECTIONS],)}
FEW, MANY = 400, 4000
FEW_KEYS, MANY_KEYS = 1000, 10_000
IDLE = 20


class Group(contextlib.ExitStack):
    """The replicas of one service, in a namespace of their own. Leaving kills them."""

    def __init__(self, arena, kind=SHARDS, count=COUNT, settle=0, **options):
        super().__init__()
        self.arena, self.kind, self.count = Arena(arena.cluster, arena.folder), kind, count
        self.user, self.members = self.arena.user(OURS, kind), []
        options |= {
            "kubeconfig": str(kubeconfig_for_shards(self.arena, kind)),
            ELECTIONS: kind == ELECTIONS,
        }
        self.crew = Crew(
            self._spawn, count, "benchmarks.programs.sharded", settle=settle, **options
        )

    def _spawn(self, command, **options):
        return self.enter_context(Process(command, **options))

    def join(self):
        self.members.append(self.crew.start())
        self.members[-1].wait_for("^ready", 120)

    def fill(self):
        while len(self.members) < REPLICAS:
            self.join()
        self.wait_until_owned()

    def stop_oldest(self):
        leaver = self.members.pop(0)
        leaver.signal(signal.SIGTERM)
        time.sleep(1)  # Polling any sooner would take CPU from the move.
        leaver.wait(60)
        return leaver

    def wait_until_owned(self):
        time.sleep(1)  # A replica prints a move only once that is over.
        wait_until(lambda: sum(self.loads) == self.count, 120)
        self.crew.check_one_owner_at_a_time()

    @property
    def loads(self):
        return [len(self.crew.running(member)) for member in self.members]

    @property
    def imbalance(self):
        return max(self.loads) - min(self.loads)

    def starts(self, since, among=()):
        ownerships = (
            ownership for one in among or self.members for ownership in self.crew.ownerships(one)
        )
        return [ownership for ownership in ownerships if ownership.began > since]


def kubeconfig_for_shards(arena, role):
    path = arena.kubeconfig(OURS, role)
    arena.cluster.grant(arena.user(OURS, role), [lease_rule("list")], arena.namespace)
    return path


def shards_at_rest(arena, trials):
    """All groups idle side by side. Then one of each kind is rolled out."""
    samples = {}
    with contextlib.ExitStack() as stack:
        groups = [
            stack.enter_context(Group(arena, kind, count, settle=None))
            for kind, counts in COUNTS_AT_REST.items()
            for count in counts
        ]
        each(Group.fill, groups, at_once=2)
        time.sleep(DURATION + RETRY)  # Wait until every member's `settle` time has passed.
        since = time.time()
        time.sleep(IDLE + 1)
        for group in groups:
            sent = sum(
                r.time < since + IDLE for r in arena.cluster.requests(group.user, since=since)
            )
            key = f"{group.kind}/{group.count}"
            samples[f"shards/requests/{key}"] = [sent / REPLICAS / (IDLE / RETRY)]
            samples[f"shards/imbalance/{key}"] = [group.imbalance]
            if group.count != COUNTS[group.kind]:
                group.close()
        for group in reversed(groups):
            if group.count == COUNTS[group.kind]:
                samples[f"shards/rollout/{group.kind}"] = [_roll_out(group) / group.count]
                group.close()
    return samples


def _roll_out(group):
    """Each old replica is stopped once a new one is ready. Returns the number of moves."""
    began, everyone = time.monotonic(), list(group.members)
    for _ in range(REPLICAS):
        group.join()
        everyone.append(group.members[-1])
        group.stop_oldest()
    if group.kind == SHARDS:
        time.sleep(DURATION)  # Wait until the last member's `settle` time has passed.
    group.wait_until_owned()
    return len(group.starts(began, everyone))


def shards_moves(arena, trials):
    """Each trial is a join and then a graceful stop, and a single election's handover."""
    samples = defaultdict(list)
    for kind, times in [(SHARDS, fault_trials(trials)), (ELECTIONS, 1)]:
        with Group(arena, kind, COUNTS[kind]) as group:
            group.fill()
            for _ in range(times):
                for measure, value in _join_and_stop(group).items():
                    samples[f"shards/{measure}/{kind}"].append(value)
    with Group(arena, ELECTIONS, count=1) as pair:
        pair.join()
        for _ in range(fault_trials(trials)):
            pair.join()
            random_phase()
            signalled = time.monotonic()
            pair.stop_oldest()
            pair.wait_until_owned()
            samples["shards/handover"].append(pair.starts(signalled)[0].began - signalled)
    return samples


def _join_and_stop(group):
    began = time.monotonic()
    group.join()
    group.wait_until_owned()
    result = {"join": len(group.starts(began)), "imbalance after a join": group.imbalance}
    random_phase()
    had, signalled = group.crew.running(group.members[0]), time.monotonic()
    group.stop_oldest()
    group.wait_until_owned()
    moves = group.starts(signalled)
    started = {ownership.shard: ownership.began for ownership in moves}
    pauses = [started[ownership.shard] - ownership.ended for ownership in had]
    return result | {"needless moves": len(moves) - len(had), "pause": median(pauses)}


def shards_crash(arena, trials):
    """Time a crash, until the last of the killed member's shards has started again."""
    samples = defaultdict(list)

    def kill(group):
        time.sleep(0.5 + random.random())
        killed = time.monotonic()
        group.crew.kill(group.members.pop(0))
        return killed

    def last_start(group, since):
        group.wait_until_owned()
        return max(ownership.began for ownership in group.starts(since))

    def past_expiry(group):
        killed = kill(group)
        time.sleep(1)
        seat = arena.cluster.lease(group.arena.namespace, f"{NAME}.seat-0")
        renewed = datetime.fromisoformat(seat["spec"]["renewTime"]).timestamp()
        expiry = renewed - time.time() + time.monotonic() + DURATION
        time.sleep(expiry - time.monotonic())
        return last_start(group, killed) - expiry

    with contextlib.ExitStack() as stack:
        groups = [stack.enter_context(Group(arena)) for _ in range(fault_trials(trials))]
        each(Group.fill, groups, at_once=2)
        samples["shards/expiry"] = each(past_expiry, groups)
    with Group(arena, file=str(arena.folder / "leases"), fast_failover=True) as group:
        for _ in range(fault_trials(trials)):
            group.fill()
            samples["shards/proof"].append(last_start(group, killed := kill(group)) - killed)
    return samples


def keys_footprint(arena, trials):
    samples = {}
    for count in (FEW_KEYS, MANY_KEYS):
        role, seconds = f"keys-{count}", 5 * RETRY
        with program("many_keys", kubeconfig_for_shards(arena, role), count, seconds) as process:
            result = json.loads(process.wait_for("^{", 120).text)
        since = result.pop("since")
        sent = arena.cluster.requests(arena.user(OURS, role), since=since)
        result["requests"] = sum(each.time < since + seconds for each in sent) / 5
        samples |= {f"keys/{measure}/{count}": [value] for measure, value in result.items()}
    return samples


def shards_footprint(arena, trials):
    samples = {}
    for count in (FEW, MANY):
        with program(
            "many_shards", kubeconfig_for_shards(arena, f"many-{count}"), count, 6
        ) as process:
            result = json.loads(process.wait_for("^{", 120).text)
        samples |= {f"shards/{measure}/{count}": [value] for measure, value in result.items()}
    return samples


def keys_handover(arena, trials):
    kubeconfig = kubeconfig_for_shards(arena, "key-storage")
    with program("key_storage", kubeconfig, fault_trials(trials)) as process:
        result = json.loads(process.wait_for("^{", 600).text)
    return {f"keys/{measure}": seconds for measure, seconds in result.items()}
