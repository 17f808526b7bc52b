"""Calls and commands on a small and on a large input."""

import json
import os
import subprocess
import sys
from collections import defaultdict

from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import LeaseNames
from benchmarks.arena import OURS, fault_trials, program
from tests.support.paths import CHECKOUT

SAVES_AT_ONCE = (1500, 15_000)
KEYS_IN_A_REPORT = (1000, 10_000)
KEYS_IN_A_BACKUP = 2000


def large_calls(arena, trials):
    sizes = json.dumps({"saves": SAVES_AT_ONCE, "keys": KEYS_IN_A_REPORT})
    kubeconfig = arena.kubeconfig(OURS, "sizes")
    with program("sizes", kubeconfig, arena.new_lease(), sizes, fault_trials(trials)) as process:
        samples = json.loads(process.wait_for("^{", 600).text)
    return {f"sizes/{key}": values for key, values in samples.items()}


def large_commands(arena, trials):
    """The CPU time of `aioleader state` on the local backend, with the start of its process."""
    keys, names = [f"key-{n}" for n in range(KEYS_IN_A_BACKUP)], LeaseNames("many")
    leases = [
        {"name": names.checkpoint_of(Key.of(key)), "key": key, "checkpoints": {"cursor": 1}}
        for key in keys
    ]
    backup, samples = arena.folder / "backup.json", defaultdict(list)
    backup.write_text(json.dumps({"v": 1, "leases": leases}))
    for trial in range(fault_trials(trials)):
        env = os.environ | {"AIOLEADER_LOCAL_PATH": str(arena.folder / f"{trial}.sqlite3")}
        for flag, value in (("restore", backup), ("clear", "by-key")):
            command = ["aioleader", "state", "many", "--backend=local", f"--{flag}={value}"]
            before = _cpu_of_children()
            subprocess.check_output([sys.executable, "-m", *command], cwd=CHECKOUT, env=env)
            samples[f"sizes/{flag}"].append(_cpu_of_children() - before)
    return samples


def _cpu_of_children():
    times = os.times()
    return times.children_user + times.children_system
