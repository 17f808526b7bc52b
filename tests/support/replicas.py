"""Workers that compete for one Lease, and what their logs show."""

import itertools
import json
import sys
import time

import attrs

from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import wait_until

LEASE = "job"


def timings(duration, deadline, retry):
    return {"lease_duration": duration, "renew_deadline": deadline, "retry_period": retry}


# For tests that sit through an expiry. They assert order, never speed.
BRIEF = timings(5, 3, 1)
# Nothing runs out before a test gives up waiting, so any handover comes from a release.
AMPLE = timings(90, 60, 0.3)


@attrs.frozen
class Event:
    """A line of a worker's log. Times are `time.monotonic()`, which all processes share."""

    kind: str
    time: float
    pid: int
    token: int | None = None
    deadline: float | None = None
    detail: object = None


class Replica:
    """A worker's process, behind a proxy of its own."""

    def __init__(self, process, proxy, orders, renew_deadline):
        self.process, self.proxy = process, proxy
        self._orders, self._renew_deadline = orders, renew_deadline
        self._events = []

    def events(self, *kinds):
        unread = self.process.stdout.splitlines()[len(self._events) :]
        self._events += [Event(**json.loads(line)) for line in unread]
        return [event for event in self._events if event.kind in kinds]

    def wait_for(self, kind, after=0.0):
        self.process.wait_for(f'"kind": "{kind}"', 60, after=after)
        return wait_until(lambda: [each for each in self.events(kind) if each.time > after])[0]

    def wait_for_renewals(self, count=1):
        """Wait until the work has seen `count` renewals in a row, all sent after this call."""
        for _ in range(count):
            self._wait_for_deadline(time.monotonic() + self._renew_deadline)

    def _wait_for_deadline(self, beyond):
        def moved():
            assert not self.events("cancel", "cleanup"), "the term ended"
            return any(tick.deadline > beyond for tick in self.events("tick"))

        wait_until(moved)

    def order(self, *mishaps):
        """Make the work do these mishaps of `worker.MISHAPS`; with none, let it go on."""
        if mishaps:
            draft = self._orders.with_suffix(".draft")
            draft.write_text(" ".join(mishaps))
            draft.replace(self._orders)
        else:
            self._orders.unlink()


class Fleet:
    """Starts replicas. `route(proxy)` gives a kubeconfig that leads through `proxy`."""

    def __init__(self, spawn, new_proxy, route, folder, program="tests.support.worker"):
        self.replicas, self._program = [], program
        self._spawn, self._new_proxy, self._route, self._folder = spawn, new_proxy, route, folder

    def start(self, timing, **settings):
        proxy, orders = self._new_proxy(), self._folder / f"orders-{len(self.replicas)}"
        settings = {"name": LEASE, "orders": str(orders), **timing, **settings}
        process = self._spawn(
            [sys.executable, "-m", self._program, json.dumps(settings)],
            env={"AIOLEADER_BACKEND": "kubernetes", "KUBECONFIG": self._route(proxy)},
            cwd=IMPORT_ROOT,
        )
        self.replicas.append(Replica(process, proxy, orders, timing["renew_deadline"]))
        return self.replicas[-1]

    def elect(self, timing, count=2, **settings):
        """Start `count` replicas together. Return them, leader first, once the others follow."""
        replicas = [self.start(timing, **settings) for _ in range(count)]
        for replica in replicas:
            replica.process.wait_for("leading as|waiting: ", 60)
        leader = wait_until(lambda: [each for each in replicas if each.events("tick")])[0]
        return [leader, *(each for each in replicas if each is not leader)]

    def events(self, *kinds):
        events = [event for replica in self.replicas for event in replica.events(*kinds)]
        return sorted(events, key=lambda event: event.time)

    def term(self, number):
        """Wait for the start of the first, second or a later term, whoever holds it."""
        wait_until(lambda: len(self.events("start")) >= number)
        return self.events("start")[number - 1]

    def check_one_at_a_time(self):
        """In order of time, each term's acts come in one run, and each run has a higher token."""
        events = self.events("start", "tick", "cleanup")
        deadlines = {act.token: act.deadline for act in events if act.deadline}
        # A process that was frozen or blocked past its deadline cannot help cleaning up late.
        acts = [act for act in events if act.deadline or act.time < deadlines[act.token]]
        runs = [term for term, _ in itertools.groupby(acts, lambda act: (act.token, act.pid))]
        tokens = [token for token, _ in runs]
        assert tokens == sorted(set(tokens)), f"terms overlapped: (token, pid) went {runs[:8]}"
