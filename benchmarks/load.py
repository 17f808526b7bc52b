"""Many elections on one backend, with a slow server or too little CPU."""

import itertools
import json
import signal
import time

from benchmarks.arena import OURS, RETRY, Arena, program
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

WINDOW = 30
"""The seconds for which terms have to last: three renew deadlines."""

SETTLE = 20
STOP_COUNT = 2000
SLOW_CASES = [(100, 1.0), (40, 3.0), (1000, 0.1)]


class Elections:
    """One process with `count` elections, in a namespace of its own."""

    def __init__(self, arena, count, port=None):
        self.count = count
        self._arena = Arena(arena.cluster, arena.folder)
        self.process = program("loaded", self._arena.kubeconfig(OURS, "loaded", port), count)

    def look(self):
        """The next report: the tokens of the valid `terms`, and how many were `lost` so far."""
        return json.loads(self.process.wait_for("^{", 60, after=time.monotonic()).text)

    def renewals_a_second(self, since, until):
        user = self._arena.user(OURS, "loaded")
        written = self._arena.cluster.requests(user, since=since, verb="update", status=200)
        return sum(request.time < until for request in written) / (until - since)

    def stop(self):
        """Send SIGTERM, and return how many Leases are still held after the exit."""
        self.process.signal(signal.SIGTERM)
        self.process.wait(120)
        path = f"/apis/coordination.k8s.io/v1/namespaces/{self._arena.namespace}/leases"
        leases = self._arena.cluster.get(path)["items"]
        return sum(bool(lease["spec"].get("holderIdentity")) for lease in leases)


def slow(arena, trials):
    """One case at a time, since each begins with a burst of handshakes."""
    samples = {}
    for count, delay in SLOW_CASES:
        samples |= _slow(arena, count, delay)
    return samples


def _slow(arena, count, delay):
    with Proxy(arena.cluster.port) as proxy:
        elections = Elections(arena, count, proxy.port)
        with elections.process:
            wait_until(lambda: len(elections.look()["terms"]) == count, 120)
            proxy.delay_replies(delay)
            time.sleep(WINDOW)
            return {
                f"slow/lost/{count}/{delay:g}": [elections.look()["lost"]],
                f"slow/connections/{count}/{delay:g}": [proxy.open_connections],
                f"slow/held/{count}/{delay:g}": [elections.stop()],
            }


def overload(arena, trials):
    """Raise the count until it is twice the best: the most terms that were kept at any count, or
    that any rate of renewals would have served at the usual period."""
    samples, best = {}, 0
    for count in itertools.chain([STOP_COUNT], (3000 * 2**n for n in itertools.count())):
        run = _under_load(arena, count)
        samples |= {f"overload/{measure}/{count}": [value] for measure, value in run.items()}
        best = max(best, run["kept"], round(run["rate"] * RETRY))
        if count >= 2 * best:
            break
    last = {"count": count, "kept": run["kept"], "best": best}
    return samples | {f"overload/{measure}": [value] for measure, value in last.items()}


def _under_load(arena, count):
    elections = Elections(arena, count)
    with elections.process:
        wait_until(lambda: elections.look()["terms"], 120)
        time.sleep(SETTLE)
        first, since = elections.look(), time.time()
        time.sleep(WINDOW)
        last, until = elections.look(), time.time()
        return {
            "kept": len(set(first["terms"]) & set(last["terms"])),
            "lost": last["lost"],
            "files": last["files"],
            "held": elections.stop(),
            "rate": elections.renewals_a_second(since, until),
        }
