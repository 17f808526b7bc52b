"""Whether costs stay flat as the namespace, the members and the shards grow."""

import json
import time
from collections import defaultdict

from aioleader._core.shards.names import CHECKPOINT_LABEL, MOST_SEATS, MOST_SHARDS
from benchmarks.arena import DURATION, OURS, Arena, each, program
from benchmarks.shards import kubeconfig_for_shards
from tests.simulation.shards.history import is_split_evenly
from tests.simulation.shards.scripted import ScriptedWorld

UNRELATED = 3000
TOGETHER = 32
FEW_SHARDS, MANY_SHARDS = 64, 4096
LOOKUPS = ("owned", "owner", "owner_of", "term_for")


def _measure(arena, measure, number):
    with program("scale", measure, kubeconfig_for_shards(arena, measure), number) as process:
        return json.loads(process.wait_for("^{", 300).text)


def _neighbours(arena, *arguments):
    process = program("neighbours", arena.kubeconfig(OURS, "neighbour"), *arguments)
    process.wait_for("^ready", 300)
    return process


def _writes(arena, role, since, until, **fields):
    """How many writes were sent in that time, whether or not they succeeded."""
    writes = arena.cluster.requests(arena.user(OURS, role), since=since, verb="update", **fields)
    return sum(write.time < until for write in writes)


def _new_namespace(arena):
    return Arena(arena.cluster, arena.folder)


def unrelated_leases(arena, trials):
    crowded, samples = _new_namespace(arena), defaultdict(list)
    with _neighbours(crowded, UNRELATED, 0):
        for name, where in [("alone", arena), ("crowded", crowded)] * 2:
            samples[f"scale/pause/{name}"] += _measure(where, "moves", trials // 2 + 1)["pause"]
    return samples


def unrelated_writes(arena, trials):
    """Each case runs in a busy namespace and in a quiet one at the same time.

    The server cannot leave the unrelated Leases out of a member's watch, since older seats have no
    label. A script that only receives them and parses nothing takes about half of the member's CPU.
    """
    samples = {}
    cases = [("idle_member", 16, ()), ("idle_elections", 5, (CHECKPOINT_LABEL,))]
    for measure, number, label in cases:
        quiet, busy = _new_namespace(arena), _new_namespace(arena)
        with _neighbours(busy, 200, 100, *label):
            runs = [(where, measure, number) for where in (quiet, busy)]
            alone, beside = each(lambda run: _measure(*run), runs)
        rate = _writes(busy, "neighbour", *beside["window"]) / 8
        results = {"alone": alone["cpu"], "beside": beside["cpu"], "writes a second": [rate]}
        samples |= {f"scale/{measure}/{name}": values for name, values in results.items()}
    return samples


def start_together(arena, trials):
    result = _measure(arena, "together", TOGETHER)
    writes = _writes(arena, "together", *result.pop("window"), name="scale.shards")
    result["table writes"] = [writes / TOGETHER]
    return {f"scale/together/{name}": values for name, values in result.items()}


def most_members(arena, trials):
    """This runs in the simulation. Each member hears of every other's renewals, which is more than
    one small machine can deliver to all of them."""
    world, cpu = ScriptedWorld(), time.process_time()
    options = {"count": MOST_SHARDS, "settle": DURATION, "has_versions": True}
    members = [world.start(f"m{number}", **options) for number in range(MOST_SEATS)]
    while not is_split_evenly(members) and world.now < 4 * DURATION:
        world.wait(0.1)
    return {
        "scale/most/even": [world.now],
        "scale/most/starts": [world.judge.terms / MOST_SHARDS],
        "scale/most/cpu": [(time.process_time() - cpu) / MOST_SEATS],
    }


def lookups(arena, trials):
    samples = defaultdict(list)
    for count in (FEW_SHARDS, MANY_SHARDS) * 3:
        for name, times in _measure(_new_namespace(arena), "lookups", count).items():
            samples[f"scale/{name}/{count}"] += times
    return samples
