"""Prometheus's multiprocess mode, with real workers and no call of `mark_process_dead`."""

import os
import signal
import sys
from functools import partial

from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from aioleader.prometheus._dead_workers import forget_dead_workers
from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import wait_until

WORKER = """
import asyncio, os, time
from prometheus_client import Counter
from aioleader import Election
from aioleader.prometheus import instrument
from aioleader.shards import Shards

options = {"backend": "local", "retry_period": 0.2}
election = Election("mail", lease_duration=120, **options)
shards = Shards("mail", 8, settle=0, lease_duration=120, fast_failover=True, **options)
instrument(election)
instrument(shards)
if os.fork() == 0:
    Counter("chores", "Chores.").inc()  # This gives the child each gauge of its own, at 0.
    print("the child is ready")
    time.sleep(600)

async def main():
    async with election.running(), shards.running():
        while True:
            print("owns", len(shards.owned))
            await asyncio.sleep(0.1)

asyncio.run(main())
"""
GAUGES = ["leader_election_master_status", "aioleader_shards_owned", "aioleader_shards_unowned"]


def test_only_the_gauges_of_living_workers_count(spawn, tmp_path):
    def gauges():
        return [registry.get_sample_value(name, {"name": "mail"}) for name in GAUGES]

    registry, env = CollectorRegistry(), {"PROMETHEUS_MULTIPROC_DIR": tmp_path}
    MultiProcessCollector(registry, str(tmp_path))
    start = partial(spawn, [sys.executable, "-c", WORKER], cwd=IMPORT_ROOT)
    leader = start(env=env)
    wait_until(lambda: gauges() == [1, 8, 0])
    survivor = start(env=env)
    survivor.wait_for("owns 4")

    # Its shards pass on at once, and the election stays without a leader.
    leader.signal(signal.SIGKILL)
    survivor.wait_for("owns 8")
    wait_until(lambda: leader.returncode and gauges() == [0, 8, 0])

    # The next worker cannot open its backend, so it knows no owner. The children still live.
    survivor.wait_for("the child is ready")
    survivor.signal(signal.SIGKILL)
    (tmp_path / "gauges").mkdir()
    start(env=env | {"AIOLEADER_LOCAL_PATH": tmp_path / "gauges"})
    wait_until(lambda: gauges()[2] == 8)


def test_a_worker_is_kept_while_its_id_is_in_use_or_its_lock_is_held(spawn, tmp_path):
    no_such_process = 999_999_999
    hold = "import fcntl, sys, time; f = open(sys.argv[1], 'w'); fcntl.lockf(f, 2); print('held')"
    path = tmp_path / f"aioleader_{no_such_process}.lock"
    in_another_container = spawn([sys.executable, "-c", f"{hold}; time.sleep(600)", path])
    in_another_container.wait_for("held")
    (tmp_path / f"aioleader_{os.getpid()}.lock").touch()
    forgotten = []
    forget_dead_workers(tmp_path, forgotten.append)
    assert forgotten == []

    in_another_container.close()
    forget_dead_workers(tmp_path, forgotten.append)
    assert (forgotten, path.exists()) == ([no_such_process], False)
