"""What the figures should be. Each row: the measure, the result, the target, whether it is met."""

import itertools
from contextlib import suppress
from statistics import median

from benchmarks.arena import DURATION, FLOOR, GO, OURS, WITH_SCHEDULES, WITH_STATE
from benchmarks.figures import UNITS, figure
from benchmarks.jobs import RUNS_AT_ONCE
from benchmarks.load import SLOW_CASES, STOP_COUNT
from benchmarks.options import FAST
from benchmarks.outage import COUNTS as KINDS_OF_WORK
from benchmarks.outage import LONG, POSTGRES
from benchmarks.postgres import GRELMICRO
from benchmarks.scale import FEW_SHARDS, LOOKUPS, MANY_SHARDS, TOGETHER, UNRELATED
from benchmarks.shards import (
    COUNT,
    COUNTS_AT_REST,
    FEW,
    FEW_KEYS,
    MANY,
    MANY_KEYS,
    REPLICAS,
    SHARDS,
)
from benchmarks.sizes import KEYS_IN_A_BACKUP, KEYS_IN_A_REPORT, SAVES_AT_ONCE
from benchmarks.web import BODIES, LOOPS, ROLLOUTS

REQUESTS_AT_REST = {"leader": 30, "follower": 0.99}  # In a minute, which has 30 renewals.
CURES = {LONG: "a long lease", POSTGRES: "PostgreSQL"}


class NotMeasuredError(Exception):
    pass


class Samples:
    def __init__(self, samples):
        self._samples = samples

    def __getitem__(self, key):
        if key not in self._samples:
            raise NotMeasuredError(key)
        return self._samples[key]

    def mid(self, key):
        return median(self[key])

    def ratio(self, title, key, base, unit, limit):
        times = self.mid(key) / self.mid(base)
        result = f"{figure(self[key], unit)}: {times:.2f} x {figure(self[base], unit)}"
        return title, result, f"at most {limit} x", times <= limit

    def under(self, title, key, unit, limit):
        met = self.mid(key) * UNITS[unit] <= limit
        return title, figure(self[key], unit), f"at most {limit} {unit}".strip(), met

    def within_a_second(self, title, key):
        """The kubelet looks at its containers once a second, so some trials take a little more."""
        met = self.mid(key) < 1 and max(self[key]) < 1.5
        return title, figure(self[key], "s"), "under 1 s, and 1.5 s at worst", met


def rows(samples):
    """The rows of each group, as far as the parts that it needs have run."""
    for group in (
        handover,
        takeover,
        cancellation,
        crowd,
        lock_cost,
        lock_turns,
        lock_memory,
        many,
        slow,
        overload,
        tasks,
        jobs,
        triggers,
        runs_at_once,
        large_calls,
        large_commands,
        crash_pods,
        outage,
        crash_local,
        options,
        shards_at_rest,
        shards_moves,
        shards_crash,
        shards_footprint,
        keys_footprint,
        keys_handover,
        unrelated_leases,
        unrelated_writes,
        start_together,
        most_members,
        lookups,
        successor,
        terminating,
        forwarding,
        routing,
        postgres_handover,
        postgres_many,
        postgres_fence,
        memory,
        imports,
    ):
        with suppress(NotMeasuredError):
            yield from group(Samples(samples))


def handover(s):
    faster = s.mid(f"sigterm/{GO}") / s.mid(f"sigterm/{OURS}")
    yield "Handover, against client-go", f"{faster:.0f} x faster", "100 x", faster >= 100
    yield s.ratio("Handover, against the floor", f"sigterm/{OURS}", f"sigterm/{FLOOR}", "ms", 1.5)
    for role, most in REQUESTS_AT_REST.items():
        yield s.under(f"{role.title()}'s requests a minute", f"requests/{role}/{OURS}", "", most)


def takeover(s):
    yield s.under("Killed leader: takeover past one duration", f"sigkill/{OURS}", "ms", 100)
    yield s.under("Frozen leader: takeover past one duration", f"sigstop/{OURS}", "ms", 100)


def cancellation(s):
    yield s.under("Cancellation after the deadline", "cancel", "ms", 10)


def crowd(s):
    yield s.under("Among 50: conflicts after the first second", "crowd/late conflicts", "", 0)
    yield s.ratio("Handover among 50, against two", "crowd/sigterm", f"sigterm/{OURS}", "ms", 3)


def lock_cost(s):
    title = "An uncontended `leader()`, against two bare writes"
    yield s.ratio(title, "lock/plain", "lock/floor", "ms", 2.5)
    yield s.ratio("The same with `key=`", "lock/keyed", "lock/floor", "ms", 2.5)


def lock_turns(s):
    shares, title = s["lock/least share"], "18 contenders in 6 processes"
    yield f"{title}: fewest turns, against the mean", figure(shares), "0.2", min(shares) >= 0.2


def lock_memory(s):
    yield s.under("Bytes that each of 6,000 `leader()` calls adds", "lock/bytes a call", "", 50)


def many(s):
    big, small = f"{OURS}/1000", f"{OURS}/100"
    yield s.under("1,000 elections: until all lead", f"many/all_lead/{big}", "s", 15)
    yield s.under("1,000 elections: terms lost in 2 minutes", f"many/lost/{big}", "", 0)
    yield s.under("1,000 elections: connections", f"many/connections/{big}", "", 40)
    cpu = f"many/cpu/{big}"
    yield s.ratio("CPU a renewal, against the floor", cpu, f"many/cpu/{FLOOR}/1000", "ms", 1.5)
    yield s.ratio("CPU a renewal, 1,000 against 100", cpu, f"many/cpu/{small}", "ms", 1.2)
    each_adds = (s.mid(f"many/rss/{big}") - s.mid(f"many/rss/{small}")) / 900 / 1000
    yield "Memory that an election adds", f"{each_adds:.0f} KB", "under 50 KB", each_adds < 50


def slow(s):
    for count, late in SLOW_CASES:
        title = f"{count:,} elections, replies {late:g} s late: terms lost"
        yield s.under(title, f"slow/lost/{count}/{late:g}", "", 0)
    yield s.under("Graceful stop of 100, replies 1 s late: not released", "slow/held/100/1", "", 0)


def overload(s):
    title = f"Graceful stop of {STOP_COUNT:,}: not released"
    yield s.under(title, f"overload/held/{STOP_COUNT}", "", 0)
    count, kept, best = (s.mid(f"overload/{key}") for key in ("count", "kept", "best"))
    result = f"{kept:,}: {kept / best:.0%} of {best:,}"
    title = f"{count:,} elections, which is too many: terms kept"
    yield title, result, "at least 80% of the best", kept >= 0.8 * best


def tasks(s):
    cases = {
        "one_by_one": "One task",
        "all_at_once": "One of 20,000 tasks",
        "thread_calls": "A thread call",
    }
    for loop in ("asyncio", "uvloop"):
        for case, title in cases.items():
            key = f"tasks/{case}/{loop}"
            for where, limit in (("outside", 1.1), ("inside", 2)):
                row = f"{title} {where} work on {loop}, against no election"
                yield s.ratio(row, f"{key}/{where}", f"{key}/no election", "µs", limit)


def jobs(s):
    yield s.ratio("A save, against one bare write", "jobs/save", "jobs/bare write", "ms", 1.5)
    yield s.under("A slot's start after its due time", "jobs/slot", "ms", 50)


def triggers(s):
    title = "From a follower's trigger to the run, against a handover"
    yield s.ratio(title, "triggers/trigger", "triggers/handover", "ms", 3)


def runs_at_once(s):
    for kind, (few, many) in RUNS_AT_ONCE.items():
        title = f"CPU for a scheduled run, {many:,} {kind} at once against {few}"
        yield s.ratio(title, f"runs/{kind}/{many}", f"runs/{kind}/{few}", "ms", 2)


def large_calls(s):
    few, many = SAVES_AT_ONCE
    title = f"CPU for a save, {many:,} at once against {few:,}"
    yield s.ratio(title, f"sizes/saves/{many}", f"sizes/saves/{few}", "µs", 2)
    for harm in ("terms lost", "failed saves"):
        counts = s[f"sizes/{harm}"]
        yield f"{many:,} saves at once: {harm}", figure(counts), "0", not any(counts)
    yield s.under("CPU to refuse a save of 15,000 huge integers", "sizes/huge integers", "ms", 5)
    yield s.under("CPU to refuse an address of 1 MB", "sizes/huge address", "ms", 5)
    few, many = KEYS_IN_A_REPORT
    title = f"CPU for a report at rest, {many:,} keys against {few:,}"
    yield s.ratio(title, f"sizes/report/{many}", f"sizes/report/{few}", "µs", 2)


def large_commands(s):
    for flag in ("restore", "clear"):
        title = f"CPU for `state --{flag}` of {KEYS_IN_A_BACKUP:,} keys on the local backend"
        yield s.under(title, f"sizes/{flag}", "s", 2)


def crash_pods(s):
    title, gaps = "Fast failover on pods", s["crash/pods"]
    yield s.within_a_second(f"{title}: after SIGKILL", "crash/pods")
    yield s.under(f"{title}: after the kubelet's report", "crash/report", "ms", 50)
    theirs = s[f"sigkill/gap/{GO}"]
    faster = median(theirs) / median(gaps)
    result = f"{faster:.0f} x faster than {figure(theirs, 's')}"
    yield f"{title}, against client-go", result, "20 x", faster >= 20


def outage(s):
    for cure, kind in itertools.product((LONG, POSTGRES), KINDS_OF_WORK):
        title = f"Outage of the API server, {kind} with {CURES[cure]}: terms lost"
        yield s.under(title, f"outage/lost/{cure}/{kind}", "", 0)
    for kind, when in itertools.product(KINDS_OF_WORK, ("before", "after")):
        title = f"A container is killed {when} that outage, {kind} with {CURES[LONG]}: pause"
        yield s.within_a_second(title, f"outage/kill {when}/{kind}")


def crash_local(s):
    yield s.under("Fast failover on the local backend: after SIGKILL", "crash/local", "ms", 100)


def options(s):
    plain = f"options/sigterm/{OURS}"
    title = "Handover with 16 KiB of state, against none"
    yield s.ratio(title, f"options/sigterm/{WITH_STATE}", plain, "ms", 2)
    title = "Handover with fast failover, against without"
    yield s.ratio(title, f"options/sigterm/{FAST}", plain, "ms", 1.2)
    for case, key, further_limits in [
        ("With state and 100 idle schedules", f"options/requests/{{}}/{WITH_SCHEDULES}", {}),
        ("With fast failover", f"options/requests/{{}}/{FAST}", {"follower": 1.99}),
        ("After triggers, and with a pause", "triggers/requests/{}", {}),
        ("With ranks, preemption and a check", "successor/requests/{}", {}),
    ]:
        for role, most in (REQUESTS_AT_REST | further_limits).items():
            yield s.under(f"{case}: {role}'s requests a minute", key.format(role), "", most)


def shards_at_rest(s):
    for count in COUNTS_AT_REST[SHARDS]:
        title = f"{count:,} shards: a replica's requests in a retry period"
        yield s.under(title, f"shards/requests/{SHARDS}/{count}", "", 1)
    gaps = [s.mid(f"shards/imbalance/{SHARDS}/{count}") for count in COUNTS_AT_REST[SHARDS]]
    yield "Shards: the most loaded replica's lead", figure(gaps), "at most 1", max(gaps) <= 1
    yield s.under("A rollout: moves for each shard", f"shards/rollout/{SHARDS}", "", 1.1)


def shards_moves(s):
    moves, fewest = s[f"shards/join/{SHARDS}"], COUNT // (REPLICAS + 1)
    yield "A join: shards that move", figure(moves), f"{fewest}", set(moves) == {fewest}
    others = s[f"shards/needless moves/{SHARDS}"]
    yield "A graceful stop: others' shards that move", figure(others), "0", not any(others)
    title = "A graceful stop: a shard's pause, against a handover"
    yield s.ratio(title, f"shards/pause/{SHARDS}", "shards/handover", "ms", 5)


def shards_crash(s):
    yield s.under("Killed member: all shards owned, past its expiry", "shards/expiry", "ms", 200)
    yield s.under("The same after SIGKILL, with local fast failover", "shards/proof", "ms", 200)


def shards_footprint(s):
    each_adds = (s.mid(f"shards/rss/{MANY}") - s.mid(f"shards/rss/{FEW}")) / (MANY - FEW) / 1000
    yield "Memory that an idle shard adds", f"{each_adds:.1f} KB", "under 10 KB", each_adds < 10
    sizes = f"{MANY:,} shards against {FEW}"
    title = f"CPU to start and stop a shard, {sizes}"
    yield s.ratio(title, f"shards/move cpu/{MANY}", f"shards/move cpu/{FEW}", "ms", 1.2)
    title = f"CPU a second at rest, {sizes}"
    yield s.ratio(title, f"shards/idle cpu/{MANY}", f"shards/idle cpu/{FEW}", "ms", MANY // FEW)


def keys_handover(s):
    title = "A graceful stop with 1,000 keys that have cursors, against the bare requests"
    yield s.ratio(title, "keys/polite stop", "keys/bare handover/by key", "s", 3)


def keys_footprint(s):
    few, many = FEW_KEYS, MANY_KEYS
    title = f"{many:,} keys with no checkpoints: requests in a retry period"
    yield s.under(title, f"keys/requests/{many}", "", 1)
    each_adds = (s.mid(f"keys/rss/{many}") - s.mid(f"keys/rss/{few}")) / (many - few) / 1000
    yield "Memory that an idle key adds", f"{each_adds:.1f} KB", "under 10 KB", each_adds < 10
    sizes = f"{many:,} keys against {few:,}"
    title = f"CPU to start and stop a key, {sizes}"
    yield s.ratio(title, f"keys/move cpu/{many}", f"keys/move cpu/{few}", "ms", 1.2)
    title = f"CPU a second at rest, {sizes}"
    yield s.ratio(title, f"keys/idle cpu/{many}", f"keys/idle cpu/{few}", "ms", many // few)
    title = f"For how long a refresh that changes nothing holds the loop, at {many:,} keys"
    yield s.under(title, f"keys/refresh/{many}", "ms", 20)


def unrelated_leases(s):
    title = f"A shard's pause beside {UNRELATED:,} unrelated Leases, against none"
    yield s.ratio(title, "scale/pause/crowded", "scale/pause/alone", "ms", 1.5)


def unrelated_writes(s):
    for case, title, limit in [
        ("idle_member", "An idle member's CPU a second, beside 100 unrelated renewals", 11),
        ("idle_elections", "Five elections' CPU a second, beside 100 checkpoint saves", 4),
    ]:
        beside, alone = f"scale/{case}/beside", f"scale/{case}/alone"
        yield s.ratio(f"{title}, against none", beside, alone, "ms", limit)


def start_together(s):
    title = f"{TOGETHER} members start together"
    yield s.under(f"{title}: table writes of each", "scale/together/table writes", "", 2)
    yield s.under(f"{title}: starts of each shard", "scale/together/starts", "", 1.5)


def most_members(s):
    title = "128 members start on 4,096 shards, simulated: until the split is even"
    yield s.under(title, "scale/most/even", "s", 3 * DURATION)


def lookups(s):
    for name in LOOKUPS:
        title = f"`{name}` with {MANY_SHARDS:,} shards, against {FEW_SHARDS}"
        many, few = f"scale/{name}/{MANY_SHARDS}", f"scale/{name}/{FEW_SHARDS}"
        yield s.ratio(title, many, few, "µs", 1.5)


def successor(s):
    plain = "successor/plain"
    yield s.ratio("Handover to a named successor, against any", "successor/named", plain, "ms", 2)
    yield s.ratio("Handover to rank 0, against no rank", "successor/rank 0", plain, "ms", 1.2)


def terminating(s):
    gaps = s["terminating/label"]
    title = "From the deletion of the leader's pod to the label on the next"
    yield title, figure(gaps, "ms"), "under 1 s at worst", max(gaps) < 1


def forwarding(s):
    for loop in LOOPS:
        for case in BODIES:
            key = f"forwarding/{case}/{loop}"
            title = f"Both replicas' CPU to forward {case} on {loop}, against a leader-only route"
            yield s.ratio(title, f"{key}/forwarded", f"{key}/direct", "µs", 3)


def postgres_handover(s):
    ours, floor, peer = (f"postgres/sigterm/{each}" for each in (OURS, FLOOR, GRELMICRO))
    yield s.ratio("PostgreSQL: handover, against the floor", ours, floor, "ms", 3)
    faster = s.mid(peer) / s.mid(ours)
    result = f"{faster:.0f} x faster than {figure(s[peer], 's')}"
    yield "PostgreSQL: handover, against grelmicro", result, "40 x", faster >= 40


def postgres_many(s):
    yield s.under("PostgreSQL, 1,000 elections: terms lost in 2 minutes", "postgres/lost", "", 0)
    yield s.under("PostgreSQL, 1,000 elections: connections", "postgres/connections", "", 4)


def postgres_fence(s):
    fenced, plain, frozen = (f"postgres/fence/{each}" for each in ("fenced", "plain", "frozen"))
    yield s.ratio("A fenced transaction, against one with `SELECT 1`", fenced, plain, "µs", 1.3)
    yield s.under("A frozen leader holds its successor's transaction up", frozen, "s", 2)


def routing(s):
    for case in ROLLOUTS:
        sent, failed, repeated = (
            sum(s[f"routing/{case}/{key}"]) for key in ("sent", "failed", "repeated")
        )
        result = f"{failed} of {sent:,}; {repeated} ran twice"
        yield f"Routed requests that fail in {case}", result, "none", not (failed or repeated)


def memory(s):
    title = "Memory, against importing kubernetes_asyncio"
    yield s.ratio(title, f"rss/{OURS}", "rss/import", "MB", 1.1)


def imports(s):
    title = "Import, against asyncio, anyio and attrs"
    yield s.ratio(title, "import/aioleader", "import/dependencies", "ms", 1.5)
