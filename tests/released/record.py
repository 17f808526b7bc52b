"""Makes the files in fixtures/. Each set is made once, by the code that first wrote its formats.

`python -m tests.released.record released` runs the released commit:

term.json       a Lease whose holder was killed
resign.json     the same Lease after `aioleader resign`, which nobody was left to obey
upstream.json   the Lease of a member that has elected the upstream "east"
leases.sqlite3  a local file: "job" went through the same as resign.json, and "done" was released

`python -m tests.released.record invitations` runs today's code, with a holder of rank 3:

invitation.json  it was killed after `resign(to="web-1")`
accepted.json    the same Lease after "web-1" accepted
open.json        another holder, whose pod is terminating
"""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.faults.replicas import AMPLE, LEASE, timings
from tests.released.fleet import RELEASED, TODAY, MixedFleet
from tests.support.cluster import Cluster
from tests.support.pods import Pods
from tests.support.processes import Process
from tests.support.waiting import wait_until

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


def fleet_on(cluster, spawn, folder):
    kubeconfig = cluster.kubeconfig(folder / "kubeconfig", namespace="default")
    return MixedFleet(spawn, {"AIOLEADER_BACKEND": "kubernetes", "KUBECONFIG": kubeconfig}, folder)


def save(cluster, stem, name):
    lease = cluster.lease("default", name)
    (FIXTURES / f"{stem}.json").write_text(json.dumps(lease, indent=2) + "\n")


def record_leases(spawn, folder):
    with Cluster() as cluster:
        fleet = fleet_on(cluster, spawn, folder)
        lead_and_end(fleet, LEASE, signal.SIGKILL)
        save(cluster, "term", LEASE)
        ask_to_resign(fleet)
        save(cluster, "resign", LEASE)
        assert fleet.python(RELEASED, "-c", ANNOUNCE).wait() == 0
        save(cluster, "upstream", "edge-7")


def record_local_file(spawn, folder):
    path = folder / "leases.sqlite3"
    fleet = MixedFleet(spawn, {"AIOLEADER_BACKEND": "local", "AIOLEADER_LOCAL_PATH": path}, folder)
    lead_and_end(fleet, "done", signal.SIGTERM)
    lead_and_end(fleet, LEASE, signal.SIGKILL)
    ask_to_resign(fleet)
    shutil.copy(path, FIXTURES)


def record_invitations(spawn, folder):
    def wait_for(annotation):
        wait_until(lambda: annotation in cluster.lease("default", LEASE)["metadata"]["annotations"])

    with Cluster() as cluster:
        fleet, pods = fleet_on(cluster, spawn, folder), Pods(cluster, "default")
        holder = fleet.start(TODAY, AMPLE, identity="web-0", rank=3, successor="web-1")
        holder.process.signal(signal.SIGUSR1)
        wait_for("aioleader/invitation")
        fleet.kill(holder)
        save(cluster, "invitation", LEASE)
        successor = fleet.start(TODAY, AMPLE, identity="web-1")
        wait_for("aioleader/resign")
        fleet.kill(successor)
        save(cluster, "accepted", LEASE)

        cluster.delete_lease("default", LEASE)
        pods.create("web-0")
        fleet.start(TODAY, AMPLE, identity="web-0", rank=3, pod="web-0")
        pods.delete("web-0")
        wait_for("aioleader/invitation")
        save(cluster, "open", LEASE)


SETS = {"released": [record_leases, record_local_file], "invitations": [record_invitations]}


def main(name):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:

        def spawn(command, **options):
            return processes.enter_context(Process(command, **options))

        for record in SETS[name]:
            record(spawn, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
