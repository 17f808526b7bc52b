"""Makes the files in fixtures/ by running the released commit: `python -m tests.released.record`.

term.json       a Lease whose holder was killed
resign.json     the same Lease after `aioleader resign`, which nobody was left to obey
upstream.json   the Lease of a member that has elected the upstream "east"
leases.sqlite3  a local file: "job" went through the same as resign.json, and "done" was released
"""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path

from tests.faults.replicas import LEASE, timings
from tests.released.fleet import RELEASED, MixedFleet
from tests.support.cluster import Cluster
from tests.support.processes import Process

FIXTURES = Path(__file__).with_name("fixtures")
TIMING = timings(3, 2, 0.5)
ANNOUNCE = """
import asyncio
from aioleader.upstream import ClusterUpstream
asyncio.run(ClusterUpstream("west").announce("edge-7", "east"))
"""


def lead_and_end(fleet, name, signal_number):
    replica = fleet.start(RELEASED, TIMING, name=name, identity="web-0", address="http://web-0:80")
    replica.wait_for_renewals()
    replica.process.signal(signal_number)
    replica.process.wait()


def ask_to_resign(fleet):
    command = fleet.python(RELEASED, "-m", "aioleader", "resign", LEASE, "--timeout", "1s")
    command.wait_for("^Asked")
    command.wait()


def record_leases(spawn, folder):
    def save(stem, name):
        lease = cluster.lease("default", name)
        (FIXTURES / f"{stem}.json").write_text(json.dumps(lease, indent=2) + "\n")

    with Cluster() as cluster:
        kubeconfig = cluster.kubeconfig(folder / "kubeconfig", namespace="default")
        env = {"AIOLEADER_BACKEND": "kubernetes", "KUBECONFIG": kubeconfig}
        fleet = MixedFleet(spawn, env, folder)
        lead_and_end(fleet, LEASE, signal.SIGKILL)
        save("term", LEASE)
        ask_to_resign(fleet)
        save("resign", LEASE)
        assert fleet.python(RELEASED, "-c", ANNOUNCE).wait() == 0
        save("upstream", "edge-7")


def record_local_file(spawn, folder):
    path = folder / "leases.sqlite3"
    fleet = MixedFleet(spawn, {"AIOLEADER_BACKEND": "local", "AIOLEADER_LOCAL_PATH": path}, folder)
    lead_and_end(fleet, "done", signal.SIGTERM)
    lead_and_end(fleet, LEASE, signal.SIGKILL)
    ask_to_resign(fleet)
    shutil.copy(path, FIXTURES)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:

        def spawn(command, **options):
            return processes.enter_context(Process(command, **options))

        record_leases(spawn, Path(folder))
        record_local_file(spawn, Path(folder))


if __name__ == "__main__":
    main()
