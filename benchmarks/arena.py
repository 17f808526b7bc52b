"""Starting candidates of each elector, and reading from their output when they worked."""

import contextlib
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import attrs

from tests.support.cluster import SCHEDULER_CAMPAIGNS, SCHEDULER_LEADS, SCHEDULER_LOST, lease_rule
from tests.support.paths import CHECKOUT
from tests.support.processes import Process
from tests.support.proxy import Proxy

OURS, FLOOR, GO = "aioleader", "floor", "client-go"
WITH_STATE, WITH_SCHEDULES = "with-state", "with-schedules"
PYTHON_PEERS = ["kubernetes_asyncio", "kubernetes"]
ELECTORS = [OURS, GO, *PYTHON_PEERS]
DURATION, RETRY = 15, 2

_PROGRAMS = {
    OURS: ["ours"],
    WITH_STATE: ["stateful", 0],
    WITH_SCHEDULES: ["stateful", 100],
    FLOOR: ["floor"],
    "kubernetes_asyncio": ["peer", "kubernetes_asyncio"],
    "kubernetes": ["peer", "kubernetes.aio"],
}
_RULES = [
    lease_rule("get", "watch", "create", "update", "delete"),
    {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
]


def program(name, *args):
    return Process([sys.executable, "-m", f"benchmarks.programs.{name}", *args], cwd=CHECKOUT)


def each(function, items, at_once=None):
    """Call `function` on the items side by side."""
    items = list(items)
    with ThreadPoolExecutor(at_once or len(items)) as pool:
        return list(pool.map(function, items))


def fault_trials(trials):
    """Each trial of a fault takes a lease duration or two, and their results differ little."""
    return max(1, trials // 3)


def random_phase():
    time.sleep(random.uniform(0, RETRY))


@attrs.define(eq=False)
class Candidate:
    """Python candidates print their own times. A Go line is timed when it is read."""

    process: Process
    is_go: bool

    def wait_until_ready(self):
        self.process.wait_for(SCHEDULER_CAMPAIGNS if self.is_go else "^(ready|leads)", 120)

    def wait_until_leading(self, timeout=60):
        """Return the time of its first step as the leader."""
        return self._time(
            self.process.wait_for(SCHEDULER_LEADS if self.is_go else "^leads", timeout)
        )

    def work_periods(self, until):
        """The (first step, last step) of each period of work."""
        starts = self.process.find(SCHEDULER_LEADS if self.is_go else "^leads")
        stops = self.process.find(SCHEDULER_LOST if self.is_go else "^stops")
        times = [map(self._time, starts), map(self._time, stops)]
        return list(itertools.zip_longest(*times, fillvalue=until))

    def _time(self, line):
        return line.time if self.is_go else float(line.text.split()[1])


@attrs.define
class Pair:
    elector: str
    lease: str
    leader: Candidate
    follower: Candidate
    proxy: Proxy | None
    close: object


class Arena:
    """One namespace. Requests are made as `<elector>-<role>`, for the audit log to count."""

    def __init__(self, cluster, folder):
        self.cluster, self.namespace = cluster, cluster.namespace()
        self.folder = folder
        self._numbers = itertools.count()
        self._starting = threading.Semaphore(2)
        self._tokens, self._lock = {}, threading.Lock()

    def user(self, elector, role):
        name = f"{elector}-{role}".replace("_", "-")
        return name if elector == GO else f"system:serviceaccount:{self.namespace}:{name}"

    def kubeconfig(self, elector, role, port=None):
        account = self.user(elector, role).rpartition(":")[2]
        with self._lock:
            if account not in self._tokens:
                self._tokens[account] = self.cluster.service_account(
                    self.namespace, account, _RULES
                )
        path = self.folder / f"{self.namespace}-{next(self._numbers)}"
        token = self._tokens[account]
        return self.cluster.kubeconfig(path, namespace=self.namespace, token=token, port=port)

    def new_lease(self):
        """Create an empty Lease. One of the other electors cannot create its own, so all start on
        one."""
        name = f"lease-{next(self._numbers)}"
        self.cluster.create_lease(self.namespace, name)
        return name

    def start(self, stack, elector, lease, role, identity=None, port=None):
        with self._starting:
            if elector == GO:
                user = self.user(GO, role)
                process = self.cluster.scheduler(self.namespace, lease, user=user, port=port)
            else:
                kubeconfig = self.kubeconfig(elector, role, port)
                process = self.launch(elector, kubeconfig, lease, identity or role)
            candidate = Candidate(stack.enter_context(process), elector == GO)
            candidate.wait_until_ready()
            return candidate

    def launch(self, elector, kubeconfig, lease, identity):
        return program(*_PROGRAMS[elector], kubeconfig, lease, identity)

    def pair(self, elector, *, proxied=False, identity=None):
        """A leader and a follower at a random phase. Only the leader is behind the proxy."""
        with contextlib.ExitStack() as stack:
            lease = self.new_lease()
            proxy = stack.enter_context(Proxy(self.cluster.port)) if proxied else None
            leader = self.start(stack, elector, lease, "leader", identity, proxy and proxy.port)
            leader.wait_until_leading()
            random_phase()
            follower = self.start(stack, elector, lease, "follower", identity)
            return Pair(elector, lease, leader, follower, proxy, stack.pop_all().close)

    @contextlib.contextmanager
    def pairs(self, electors, trials, **options):
        """`trials` pairs of each elector, interleaved."""
        pairs = each(lambda elector: self.pair(elector, **options), electors * trials)
        try:
            yield pairs
        finally:
            for pair in pairs:
                pair.close()
