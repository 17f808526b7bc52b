"""What an outage of the API server costs on real pods: by default, and with each cure."""

import itertools
import json
import random
import signal
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from math import inf

from benchmarks.arena import fault_trials
from benchmarks.failover import POD_RULE, can_run_pods
from tests.pods.node import Node, container
from tests.shards.crew import Ownership
from tests.support.cluster import account_user, lease_rule
from tests.support.paths import CHECKOUT
from tests.support.postgres import PASSWORD, Server
from tests.support.waiting import wait_until

OUTAGE = 60
DEFAULT, LONG, POSTGRES = "default", "long lease", "postgres"
COUNTS = {"election": 1, "shards": 64}
"""The two kinds of work that each replica has, and how many terms each kind needs."""

# These are the settings of docs/guide/outages.md, and the two timings that follow from them.
_LONG_OPTIONS, _LONG_SETTLE = {"lease_duration": 120, "fast_failover": True}, 15
_LONG_RETRY, _LONG_DEADLINE = 16, 80

_TIMEOUT = 180  # Longer than the long lease, so that a takeover without proof is measured too.
_RULES = [lease_rule("get", "list", "watch", "create", "update", "delete"), POD_RULE]
_PROGRAM = CHECKOUT / "benchmarks" / "programs" / "outage.py"

# A killed container is restarted, as in a Deployment. But the kubelet delays each further restart,
# so the restarted container only sleeps, and a new pod takes its place.
_ONLY_ONCE = 'mkdir /once/started && exec "$@"; exec sleep infinity'


class Service:
    """Two pods in a namespace of their own, which share an election and a set of shards."""

    def __init__(self, node, options=None, settle=None, socket=None, env=()):
        self._node, self.namespace = node, node.namespace()
        node.cluster.grant(account_user(self.namespace, "default"), _RULES, self.namespace)
        arguments = _PROGRAM.read_text(), json.dumps(options or {}), json.dumps(settle)
        self._volumes = [{"name": "once", "emptyDir": {}}]
        mounts = [{"name": "once", "mountPath": "/once"}]
        if socket:
            self._volumes.append({"name": "database", "hostPath": {"path": str(socket)}})
            mounts.append({"name": "database", "mountPath": "/database/.s.PGSQL.5432"})
        command = ["sh", "-c", _ONLY_ONCE, "sh", "python", "-c", *arguments]
        self._container = container("main", *command, volumeMounts=mounts, env=env)
        self._replicas, self._killed_at = [], {}
        self.fill()

    def fill(self):
        """Start pods until two replicas are alive."""
        while len(self._replicas) - len(self._killed_at) < 2:
            name = f"replica-{len(self._replicas)}"
            pod = self._node.start_pod(self.namespace, name, self._container, volumes=self._volumes)
            self._replicas.append(pod.main)

    def wait_until_ready(self):
        for replica in self._replicas:
            replica.wait_for("^ready", _TIMEOUT)

    def wait_until_even(self):
        def is_even():
            return all(
                2 * len(self._running("shards", one)) == COUNTS["shards"] for one in self._replicas
            )

        wait_until(is_even, _TIMEOUT)

    def kill_leader(self):
        """Kill the container that leads, once both replicas take part. Return the time."""
        self.wait_until_ready()
        # The kubelet looks at its containers once a second, so strike at a random moment of that.
        time.sleep(1 + random.random())
        (leader,) = (one for one in self._replicas if self._running("election", one))
        self._killed_at[leader] = leader.kill()
        return self._killed_at[leader]

    def resumed(self, killed):
        """For each kind, wait for the time at which the last of the killed work starts again."""
        time.sleep(1.5)  # Polling any sooner would take CPU from the takeover.
        return {
            kind: max(new.began for _, new in self._successions(kind, killed, killed))
            for kind in COUNTS
        }

    def harm(self, kind, since, until):
        """How many earlier terms ended in that time, and the longest gap between two steps."""
        successions = self._successions(kind, since, until)
        lines = (line for one in self._replicas for line in one.find(f"^gap {kind}", after=since))
        gaps = [float(line.text.split()[-1]) for line in lines if line.time < until]
        gaps += [new.began - old.ended for old, new in successions]
        return sum(old.began < since for old, _ in successions), max(gaps)

    def _successions(self, kind, since, until):
        """Each term that ended in that time, with the one that followed it."""
        wait_until(lambda: len(self._running(kind, *self._replicas)) == COUNTS[kind], _TIMEOUT)
        terms = sorted(self._terms(kind, *self._replicas), key=lambda one: (one.shard, one.began))
        successions = []
        for first, second in itertools.pairwise(terms):
            if first.shard != second.shard:
                continue
            if second.began < first.ended or second.token <= first.token:
                raise RuntimeError(f"terms overlapped, or their tokens fell: {first}, {second}")
            if since <= first.ended <= until:
                successions.append((first, second))
        return successions

    def _running(self, kind, *replicas):
        return [term for term in self._terms(kind, *replicas) if term.ended == inf]

    def _terms(self, kind, *replicas):
        terms = {}
        for replica in replicas:
            killed = self._killed_at.get(replica, inf)
            for line in replica.find(f"^(starts|ends) {kind}"):
                event, _, number, token, at = line.text.split()
                if event == "starts":
                    terms[replica, number, token] = Ownership(
                        int(number), int(token), float(at), killed
                    )
                else:
                    terms[replica, number, token].ended = float(at)
        return list(terms.values())


def outage(arena, trials):
    """All services go through the same outage. Each cure has one service that is left alone
    meanwhile, and another whose leader is killed.

    The outage lasts until the new server has accepted a replica's write. The first kill after the
    outage comes 82 s after its start, and the successor is a replica that went through it.
    """
    if not can_run_pods():
        return {}
    samples = defaultdict(list)

    def note(measure, times, since):
        for kind, at in times.items():
            samples[f"outage/{measure}/{kind}"].append(at - since)

    def time_kills(measure, service):
        for _ in range(fault_trials(trials)):
            service.fill()
            killed = service.kill_leader()
            note(measure, service.resumed(killed), killed)

    with Server() as server, Node(extras=["postgres"]) as node:
        long, long_killed = (Service(node, _LONG_OPTIONS, _LONG_SETTLE) for _ in range(2))
        postgres, postgres_killed = (_on_postgres(node, server.database()) for _ in range(2))
        left_alone = {DEFAULT: Service(node), LONG: long, POSTGRES: postgres}
        for service in [*left_alone.values(), long_killed, postgres_killed]:
            service.wait_until_even()
        time_kills("kill before", long_killed)
        long_killed.fill()
        long_killed.wait_until_ready()

        _sleep_until_renewal_is_near(node.cluster, long.namespace)
        stopped = time.monotonic()
        node.cluster.stop_apiserver()
        killed = postgres_killed.kill_leader()
        note("kill on postgres", postgres_killed.resumed(killed), killed)
        killed = long_killed.kill_leader()
        _restart_api_server(node.cluster, serve_at=stopped + OUTAGE)
        back = _first_write(node.cluster, after=stopped + 1)
        samples["outage/length"].append(back - stopped)
        note("kill during", long_killed.resumed(killed), back)

        _sleep_until(stopped + _LONG_DEADLINE + 2)  # By then, a term that was not renewed is over.
        for (name, service), kind in itertools.product(left_alone.items(), COUNTS):
            lost, gap = service.harm(kind, stopped, time.monotonic())
            samples[f"outage/lost/{name}/{kind}"].append(lost)
            samples[f"outage/gap/{name}/{kind}"].append(gap)
        time_kills("kill after", long)
    return samples


def _on_postgres(node, database):
    """The node has no network beyond itself, so the pods reach the database by a socket file."""
    socket = node.relay(database.name, database.server.port)
    url = f"postgresql://{database.name}:{PASSWORD}@/{database.name}?host=/database"
    return Service(node, socket=socket, env=[{"name": "AIOLEADER_BACKEND", "value": url}])


def _restart_api_server(cluster, serve_at):
    """The time that a server takes to start depends on the machine. So start it early, and freeze
    it until `serve_at` as soon as it listens, which is before it has read the Roles."""
    _sleep_until(serve_at - 15)
    with ThreadPoolExecutor() as pool:
        old, ready = cluster.apiserver, pool.submit(cluster.start_apiserver)
        wait_until(lambda: cluster.apiserver is not old)
        cluster.apiserver.wait_for("Serving securely", _TIMEOUT)
        cluster.apiserver.signal(signal.SIGSTOP)
        _sleep_until(serve_at)
        cluster.apiserver.signal(signal.SIGCONT)
        ready.result()


def _first_write(cluster, after):
    """Wait for the time at which the server next accepts a write of a replica's."""
    to_wall = time.time() - time.monotonic()

    def times():
        writes = cluster.requests(since=after + to_wall, verb="update", status=200)
        return [one.answered for one in writes if one.user.startswith("system:serviceaccount:")]

    return min(wait_until(times, _TIMEOUT)) - to_wall


def _sleep_until_renewal_is_near(cluster, namespace):
    """Just before a renewal is the worst moment for an outage: the term has the least time left."""
    renewed = datetime.fromisoformat(cluster.lease(namespace, "billing")["spec"]["renewTime"])
    time.sleep((renewed.timestamp() - 0.5 - time.time()) % _LONG_RETRY)


def _sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))
