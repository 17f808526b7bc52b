"""Records what the released commit stores: `python -m tests.released.record`.

It runs that commit, and writes fixtures/COMMIT/. Run it once for each released version:

election.json    the Lease of "web-0", with rank 3 and fast failover. It had saved a cursor, was in
                 the first try of the schedule "invoice", had finished runs of "sweep", and had
                 invited "web-1" when it was killed.
termination-log  what that holder wrote to its container's termination log
accepted.json    the same Lease after "web-1" accepted, which asks the holder to resign
open.json        the Lease of a holder whose pod is terminating
upstream.json    the Lease of a member that has elected the upstream "east"
shards.json      the table, seats and checkpoints of "web-0" and "web-1", which share six shards
local/           the local file, and the lock file of each process in it. In the election "job" and
                 its two shards, "web-0" was killed. "done" was released. "command" is held by
                 `aioleader run`.
locks.json       the boot id, and the device and inode that each of those lock files had

The files directly in fixtures/ are older. Commit 5b81389 wrote these:

term.json        a Lease whose holder was killed
resign.json      the same Lease after `aioleader resign`, which nobody was left to obey
upstream.json    as above
leases.sqlite3   a local file: "job" went through the same as resign.json, and "done" was released

The first code that had invitations wrote invitation.json, accepted.json and open.json.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path

from tests.released.fleet import RELEASED, MixedFleet
from tests.released.install import COMMIT
from tests.support.cluster import Cluster
from tests.support.pods import Pods
from tests.support.processes import Process
from tests.support.replicas import AMPLE, LEASE
from tests.support.waiting import wait_until

FIXTURES = Path(__file__).with_name("fixtures")
TARGET = FIXTURES / COMMIT
WEB_0, WEB_1 = ({"identity": name, "address": f"http://{name}:80"} for name in ("web-0", "web-1"))
SCHEDULES = {
    "invoice": {"cron": "* * * * *", "tz": "Europe/Berlin", "takes": 600},
    "sweep": {"every": 2},
}
ANNOUNCE = """
import asyncio
from aioleader.upstream import ClusterUpstream
asyncio.run(ClusterUpstream("west").announce("edge-7", "east"))
"""


def save(stem, data):
    (TARGET / f"{stem}.json").write_text(json.dumps(data, indent=2) + "\n")


def wait_for_annotation(cluster, namespace, key):
    wait_until(lambda: key in cluster.lease(namespace, LEASE)["metadata"]["annotations"])


def record_election(fleet, cluster, namespace):
    work = {"relay": True, "schedules": SCHEDULES, "fast_failover": True}
    holder = fleet.start(RELEASED, AMPLE, rank=3, successor="web-1", **WEB_0, **work)
    holder.process.wait_for('"began".*"invoice"', 90)
    fleet.wait_for_progress()
    holder.process.signal(signal.SIGUSR1)
    wait_for_annotation(cluster, namespace, "aioleader/invitation")
    fleet.kill(holder)
    save("election", cluster.lease(namespace, LEASE))
    shutil.copy(fleet.pods[holder].log, TARGET / "termination-log")
    successor = fleet.start(RELEASED, AMPLE, **WEB_1)
    wait_for_annotation(cluster, namespace, "aioleader/resign")
    fleet.kill(successor)
    save("accepted", cluster.lease(namespace, LEASE))


def record_open_invitation(fleet, cluster, namespace):
    pods = Pods(cluster, namespace)
    pods.create("web-0")
    holder = fleet.start(RELEASED, AMPLE, pod="web-0", **WEB_0)
    pods.delete("web-0")
    wait_for_annotation(cluster, namespace, "aioleader/invitation")
    fleet.kill(holder)
    save("open", cluster.lease(namespace, LEASE))


def record_upstream(fleet, cluster, namespace):
    assert fleet.python(RELEASED, "-c", ANNOUNCE).wait() == 0
    save("upstream", cluster.lease(namespace, "edge-7"))


def record_shards(fleet, cluster, namespace):
    members = [fleet.start(RELEASED, AMPLE, shards=6, **who) for who in (WEB_0, WEB_1)]
    fleet.wait_for_progress()
    for member in members:
        fleet.kill(member)
    leases = cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")["items"]
    save("shards", [lease for lease in leases if lease["metadata"]["name"] != LEASE])


def record_local_file(fleet, folder):
    done = fleet.start(RELEASED, AMPLE, name="done", relay=True, **WEB_0)
    fleet.wait_for_progress()
    fleet.stop(done)
    work = {"relay": True, "schedules": {"sweep": {"every": 2}}, "shards": 2}
    holder = fleet.start(RELEASED, AMPLE, fast_failover=True, **WEB_0, **work)
    fleet.wait_for_progress()
    fleet.kill(holder)
    # It renews too seldom to be writing while the file is copied.
    run = ["run", "command", "--fast-failover", "--identity=web-0", "--lease-duration=900"]
    command = ["sh", "-c", "echo started; sleep 600"]
    fleet.python(RELEASED, "-m", "aioleader", *run, "--", *command).wait_for("^started")

    (TARGET / "local").mkdir()
    for path in folder.glob("leases.sqlite3*"):
        shutil.copy(path, TARGET / "local")
    locks = {path.name: path.stat() for path in folder.glob("leases.sqlite3-process-*")}
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    save("locks", {name: [boot, status.st_dev, status.st_ino] for name, status in locks.items()})


def main():
    TARGET.mkdir()  # This fails if the version is recorded already, since fixtures never change.
    with contextlib.ExitStack() as stack:

        def spawn(command, **options):
            return stack.enter_context(Process(command, **options))

        def new_folder():
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        folder = new_folder()
        record_local_file(MixedFleet(spawn, folder), folder)
        cluster = stack.enter_context(Cluster())
        for record in (record_shards, record_open_invitation, record_upstream, record_election):
            namespace = cluster.namespace()
            record(MixedFleet(spawn, new_folder(), cluster, namespace), cluster, namespace)


if __name__ == "__main__":
    main()
