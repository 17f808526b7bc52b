"""What it costs to forward a request, and whether routed requests fail while keys move."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.arena import OURS, fault_trials, program
from tests.support.cluster import lease_rule
from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until

SMALL, MIB = 100, 2**20
BODIES = {
    "small bodies": (SMALL, SMALL, 300),
    "a request of 1 MiB": (MIB, SMALL, 60),
    "a response of 1 MiB": (SMALL, MIB, 60),
}
"""For each case: the size of the request, the size of the response, and the requests in a trial."""
LOOPS = ("asyncio", "uvloop")
ROLLOUTS = {"a rollout": [8], "changes of count": [16, 5]}
"""The count of shards that each rollout brings. The service begins with 8."""
REPLICAS, CLIENTS, TENANTS = 3, 4, 24


def forwarding(arena, trials):
    """The CPU of both replicas for each request, when it is sent to one and to the other."""
    samples = defaultdict(list)
    for loop in LOOPS:
        with contextlib.ExitStack() as stack:
            lease = arena.new_lease()
            leader, follower = replicas = [_start(arena, stack, lease, loop) for _ in range(2)]
            for _ in range(trials):
                for case, (sent, received, count) in BODIES.items():
                    for way, client in {"direct": leader, "forwarded": follower}.items():
                        before = _cpu(replicas)
                        for _ in range(count):
                            response = client.post(f"/orders?size={received}", content=bytes(sent))
                            response.raise_for_status()
                        used = (_cpu(replicas) - before) / count
                        samples[f"forwarding/{case}/{loop}/{way}"].append(used)
    return samples


def _start(arena, stack, lease, loop):
    port = free_port()
    process = stack.enter_context(program("web", arena.kubeconfig(OURS, "web"), lease, port, loop))
    process.wait_for("^ready", 120)
    process.wait_for("Uvicorn running")
    return stack.enter_context(_client(port))


def _client(port):
    return httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=30)


def _cpu(replicas):
    return sum(replica.get("/cpu").json() for replica in replicas)


def routing(arena, trials):
    """Clients post without a pause and never retry, while the replicas are replaced one by one.

    A replica gets requests as soon as it listens, and until half a second before its SIGTERM.
    """
    samples = defaultdict(list)
    kubeconfig = arena.kubeconfig(OURS, "routed")
    arena.cluster.grant(arena.user(OURS, "routed"), [lease_rule("list")], arena.namespace)
    for trial in range(fault_trials(trials)):
        with _Service(kubeconfig, f"routed-{trial}") as service:
            for _ in range(REPLICAS):
                service.start(8)
            service.wait_until_all_owned(8)
            for case, counts in ROLLOUTS.items():
                with service.under_load() as answers:
                    for count in counts:
                        for _ in range(REPLICAS):
                            service.start(count)
                            service.stop_oldest()
                        service.wait_until_all_owned(count)
                figures = {
                    "sent": len(answers),
                    "failed": sum(status != 200 for status, _ in answers),
                    "slowest": max(seconds for _, seconds in answers),
                    "repeated": service.count_repeats(),
                }
                for name, value in figures.items():
                    samples[f"routing/{case}/{name}"].append(value)
    return samples


class _Service(contextlib.ExitStack):
    """Replicas behind a load balancer, which drops a replica just before that is stopped."""

    def __init__(self, kubeconfig, name):
        super().__init__()
        self._kubeconfig, self._name = kubeconfig, name
        self._processes, self._ready, self._numbers = [], [], itertools.count()

    def start(self, count):
        port = free_port()
        process = self.enter_context(program("routed", self._kubeconfig, self._name, port, count))
        process.wait_for("Uvicorn running", 120)
        self._processes.append(process)
        self._ready.append((process, self.enter_context(_client(port))))
        time.sleep(1)

    def stop_oldest(self):
        process, _ = self._ready.pop(0)
        time.sleep(0.5)  # As a preStop hook does, while the load balancer catches up.
        process.signal(signal.SIGTERM)
        process.wait(60)

    def wait_until_all_owned(self, count):
        def is_even():
            report = self._ready[0][1].get("/leader").json()
            loads = report["members"].values()
            return report["active_count"] == sum(loads) == count and max(loads) - min(loads) <= 1

        wait_until(is_even, 120)

    def count_repeats(self):
        runs = Counter(line.text for each in self._processes for line in each.find("^ran"))
        return runs.total() - len(runs)

    @contextlib.contextmanager
    def under_load(self):
        """Give a list that gains the status and the seconds of each request."""
        answers, done = [], threading.Event()

        def keep_posting():
            while not done.is_set():
                (_, client), began = random.choice(self._ready[:]), time.monotonic()
                path = f"/tenants/t{random.randrange(TENANTS)}/sync/{next(self._numbers)}"
                answers.append((client.post(path, json={}).status_code, time.monotonic() - began))

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(keep_posting) for _ in range(CLIENTS)]
            try:
                yield answers
            finally:
                done.set()
        for client in clients:
            client.result()
