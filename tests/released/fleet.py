"""Replicas and commands of the released version and of today's, which share their Leases.

An upgrade test takes the `fleet` fixture, and reads like this:

    work = {"relay": True, "schedules": {"billing": {"every": 2, "missed": "all"}}, "shards": 16}
    old = [fleet.start(RELEASED, AMPLE, identity=f"old-{n}", **work) for n in range(2)]
    fleet.wait_for_progress()
    for replica in old:
        fleet.replace(replica, TODAY)
        fleet.wait_for_progress()
    fleet.check_cursors()
    fleet.check_slots(every=2)

replica.py lists the kinds of work, and the events that `fleet.events()` returns.
"""

import itertools
import json
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

from tests.pods.recordings import Replay
from tests.pods.stand_in import StandInPod
from tests.released.install import released_python
from tests.support.replicas import LEASE, Fleet, Replica
from tests.support.waiting import wait_until

RELEASED, TODAY = "released", "today"
REPLICA = Path(__file__).with_name("replica.py")


class MixedFleet(Fleet):
    """A `Fleet` whose replicas are each of one version.

    They meet in `namespace` of `cluster`, or with no cluster in `folder / "leases.sqlite3"`.
    On a cluster they use `token`, or else the admin's.

    Attributes:
        pods: The `StandInPod` of each replica that has `fast_failover` on a cluster.
    """

    def __init__(self, spawn, folder, cluster=None, namespace=None, token=None):
        self.replicas, self.pods, self._options, self._ended = [], {}, {}, {}
        self._spawn, self._folder = spawn, folder
        self._cluster, self._namespace = cluster, namespace
        if cluster:
            kubeconfig = cluster.kubeconfig(folder / "kubeconfig", namespace=namespace, token=token)
            self._env = {"AIOLEADER_BACKEND": "kubernetes", "KUBECONFIG": kubeconfig}
        else:
            path = folder / "leases.sqlite3"
            self._env = {"AIOLEADER_BACKEND": "local", "AIOLEADER_LOCAL_PATH": path}
        self._env["PYTHONPATH"] = None  # It could put today's code before the released.

    def python(self, version, *arguments):
        """Start that version's Python, away from the checkout, and return its `Process`."""
        python = released_python() if version == RELEASED else sys.executable
        return self._spawn([python, "-P", *arguments], env=self._env, cwd=self._folder)

    def command(self, version, *arguments):
        """Run that version's `aioleader` to a successful end, and return its JSON output."""
        process = self.python(version, "-m", "aioleader", *arguments, "-o", "json")
        assert process.wait(90) == 0, process.describe()
        return json.loads(process.stdout)

    def start(self, version, timing, *, program=REPLICA, **options):
        """Start a replica, and return it once it leads or follows.

        Its identity is its version unless `options` has one. For work that replica.py lacks, give
        a `program` that prints the same events.
        """
        options = {"name": LEASE, "identity": version, **timing, **options}
        pod = None
        if options.get("fast_failover") and self._cluster:
            replay = Replay(self._cluster, self._namespace, "killed", f"pod-{len(self.replicas)}")
            pod = StandInPod(replay, self._folder)
        process = self.python(version, *(pod.launcher if pod else ()), program, json.dumps(options))
        replica = Replica(process, None, None, options["renew_deadline"])
        self.replicas.append(replica)
        self._options[replica] = options | {"program": program}
        if pod:
            self.pods[replica] = pod
        process.wait_for("leading as|waiting: ", 60)
        return replica

    def stop(self, replica):
        """Send SIGTERM to a replica, and wait until it has left."""
        replica.process.signal(signal.SIGTERM)
        assert replica.process.wait(60) == 143, replica.process.describe()
        self._ended[replica] = time.monotonic()

    def kill(self, replica):
        """Send SIGKILL to a replica. With `fast_failover`, there is proof when this returns."""
        replica.process.signal(signal.SIGKILL)
        self._ended[replica] = time.monotonic()
        replica.process.wait()
        if replica in self.pods:
            self.pods[replica].report_death()

    def replace(self, replica, version, **changes):
        """Do one step of a rolling update: start a replica like this one, and then stop this."""
        identity = f"{version}-{len(self.replicas)}"
        new = self.start(version, {}, **self._options[replica] | {"identity": identity} | changes)
        self.stop(replica)
        return new

    def shards_of(self, replica):
        """Return the shards on which `replica` works now."""
        last = {event.detail: event.kind for event in replica.events("gained", "dropped")}
        return {shard for shard, kind in last.items() if kind == "gained"}

    def wait_for_progress(self, timeout=60):
        """Wait until the shards are spread evenly, and each relay and schedule has moved on."""
        since = time.monotonic()
        living = [replica for replica in self.replicas if replica not in self._ended]
        options = self._options[living[-1]]
        cursors = {*range(options.get("shards", 0)), *([None] if options.get("relay") else [])}

        def details(kind):
            return [event.detail for event in self.events(kind) if event.time > since]

        def has_progressed():
            loads = [len(self.shards_of(replica)) for replica in living]
            return (
                max(loads) - min(loads) <= 1
                and sum(loads) == options.get("shards", 0)
                and cursors <= {shard for shard, _ in details("saved")}
                and (details("finished") or not options.get("schedules"))
            )

        wait_until(has_progressed, timeout)

    def check_one_at_a_time(self):
        """The election and each shard had one worker at a time, each with a higher token."""
        super().check_one_at_a_time()
        terms = defaultdict(list)
        starts = [
            (event, replica) for replica in self.replicas for event in replica.events("gained")
        ]
        for start, replica in sorted(starts, key=lambda pair: pair[0].time):
            terms[start.detail].append((start, replica))
        for shard, owners in terms.items():
            for (first, replica), (second, _) in itertools.pairwise(owners):
                assert self._end_of(first, replica) < second.time, f"shard {shard} had two owners"
                assert first.token < second.token, f"the token of shard {shard} did not rise"

    def _end_of(self, start, replica):
        def end():
            ends = replica.events("dropped")
            found = (
                each for each in ends if each.detail == start.detail and each.time > start.time
            )
            return next((each.time for each in found), self._ended.get(replica))

        return wait_until(end)

    def check_cursors(self):
        """No relay raised, and none loaded less than was saved or loaded before."""
        assert not self.events("raised")
        reached = {}
        for event in self.events("loaded", "saved"):
            shard, cursor = event.detail
            assert cursor >= reached.get(shard, 0), f"{event} went back from {reached[shard]}"
            reached[shard] = cursor
        assert any(reached.values()), "nothing was saved"

    def check_slots(self, every):
        """Each slot from the first to the last finished exactly once, and in order.

        This is for one schedule with `missed="all"`, whose function may have been renamed.
        """
        dues = [event.detail["due"] for event in self.events("finished")]
        assert dues == [dues[0] + number * every for number in range(len(dues))]
