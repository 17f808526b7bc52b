"""Operators who send requests through the real `Delivery`, and the promises about those requests.

The checker reads the queue and the records as JSON, so that it shares no fault with the core.
"""

import json
from functools import partial

from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.schedules.delivery import Delivery, without_requests
from aioleader._core.schedules.requests import Request
from tests.simulation.limits import Violation
from tests.simulation.link import Link
from tests.simulation.process import EPOCH
from tests.simulation.slots import NAMES
from tests.simulation.store import OUTSIDE_EDITOR

NAME = NAMES[0]


class Operator:
    """Sends one request as `_features/schedules/sender.py` does. It may die at any point."""

    def __init__(self, world, kind):
        random = world.random
        self._world, self._checker = world, world.save_checker.requests
        self._link = Link(world, timeout=1)
        self._link.noise, self._link.out = random.choice([0, 0, 0.4]), random.choice([0, 0, 0.5])
        self._gone_at = world.now + random.choice([0.5, 10, 10]) * random.random()
        at = round((EPOCH + world.now + random.choice([0, -5, 5])) * 1000)
        due = at - 60_001 if kind == "trigger" and random.random() < 0.5 else 0
        nonce = f"{random.getrandbits(32):x}"
        request = Request(nonce=nonce, kind=kind, schedule=NAME, at=at, due=due)
        self._delivery = Delivery(request, "work", patience=10)
        self._calls = 0
        self._read()

    def _call(self, operation, then):
        """The link may answer twice, and a client takes only the first answer."""
        self._calls += 1

        def answer(number, result):
            if number == self._calls:
                self._calls += 1
                then(result)

        if self._world.now < self._gone_at:
            self._link.call(operation, partial(answer, self._calls))

    def _read(self):
        self._call(self._world.store.read, self._on_read)

    def _write(self, record, then):
        self._call(partial(self._world.store.write, record, OUTSIDE_EDITOR), then)

    def _on_read(self, lease):
        delivery, write = self._delivery, None
        if isinstance(lease, Record):
            records = lease.saved[Section.SCHEDULES].values
            self._checker.operator_saw(delivery.request.nonce, records.get(NAME, {}))
            write = delivery.next_write(lease, records)
        if write:
            self._write(write, self._on_written)
        elif delivery.is_recorded:
            self._checker.confirmed(delivery.request.nonce)
            if removal := without_requests(lease, [delivery.request]):
                self._write(removal, lambda _: None)
        else:
            self._world.after(0.2, self._read)

    def _on_written(self, result):
        self._delivery.may_be_stored |= isinstance(result, BackendError)
        self._world.after(0.05, self._read)


class RequestChecker:
    def __init__(self, slots):
        self._slots = slots
        self._queued = {}  # Every request that was ever in the queue, by its id.
        self._recorded = set()  # The nonces of those that a record has covered.
        self._first_seen = {}  # By nonce, the runs that were open at the sender's first look.
        self._record = {}  # The latest that was stored.
        self._is_paused = False  # According to the recorded requests.
        self._over = set()  # The runs that are cancelled, or triggered and no longer recorded.
        self._may_end = set()  # The triggered runs that have finished or were logged as abandoned.
        self._running = None

    def operator_saw(self, nonce, record):
        self._first_seen.setdefault(nonce, _open_runs(record))

    def confirmed(self, nonce):
        if nonce not in self._recorded:
            raise Violation("confirmed request", f"{nonce} is confirmed, and was never recorded")

    def committed(self, lease, by):
        for request in json.loads(lease.requests or "{}").get("requests", ()):
            if self._queued.get(request["id"]) != request:
                self._on_queued(request)
        record = (lease.saved[Section.SCHEDULES].values or {}).get(NAME)
        if self._queued and record and record != self._record:
            self._on_saved(self._record, record, by)
        self._record = record or {}

    def _on_queued(self, request):
        if request["id"] <= max([self._record.get("request", 0), *self._queued]):
            raise Violation("one effect", f"{request} does not come after all earlier requests")
        if any(each["nonce"] == request["nonce"] for each in self._queued.values()):
            raise Violation("one effect", f"{request} is queued twice")
        self._queued[request["id"]] = request

    def _on_saved(self, before, record, by):
        first, last = before.get("request", 0), record.get("request", 0)
        if last < first:
            raise Violation("one effect", f"the request {first} is recorded no longer")
        new = [self._queued[id] for id in sorted(self._queued) if first < id <= last]
        self._recorded.update(request["nonce"] for request in new)
        for request in new:
            self._check_effect(request, before, record)
        if self._is_paused != ("paused" in record):
            raise Violation("one effect", f"paused is not {self._is_paused}")
        was_open, is_open = _open_runs(before), _open_runs(record)
        for run in is_open - was_open:
            if run in self._over or (run[0] and run[0] <= first):
                raise Violation("one effect", f"the run {run} appears a second time")
        for run in was_open - is_open:
            if run[0] and run not in self._may_end | self._over:
                raise Violation("no silent drop", f"the triggered run {run} vanishes")
        self._over |= {run for run in was_open - is_open if run[0]}
        is_old = by.schedule.is_released_version
        tried = [(each.get("due", 0), each.get("attempt", 0)) for each in (before, record)]
        if self._is_paused and tried[1][1] and tried[1] > tried[0] and not is_old:
            raise Violation("pause holds", f"the slot {record['due']} starts during a pause")

    def _check_effect(self, request, before, record):
        if request["kind"] in ("pause", "resume"):
            self._is_paused = request["kind"] == "pause"
        elif request["kind"] == "cancel":
            run = request.get("run", 0), request.get("due", 0)
            if run != (0, 0) and run not in self._first_seen[request["nonce"]]:
                raise Violation("later run", f"{request} cancels a run that began after it")
            if run in _open_runs(record):
                raise Violation("one effect", f"{request} leaves its run open")
            self._over.add(run)
            self._slots.logged(NAME, run[1], run[1])
        else:
            started = {run["request"] for run in before.get("triggered", ()) if "attempt" in run}
            runs = [run for run in record.get("triggered", ()) if run["request"] not in started]
            if "due" in request:
                has_run = any(run["request"] == request["id"] for run in runs)
            else:  # It may have merged with a waiting run, which may have been cancelled since.
                has_run = any(run["due"] >= request["at"] for run in runs) or any(
                    "attempt" not in run and (run["request"], 0) not in _open_runs(record)
                    for run in before.get("triggered", ())
                )
            if not has_run:
                raise Violation("one effect", f"{request} adds no run")

    def started(self, process, jobs, run):
        if not self._queued:
            return  # In families with outside edits, a stated limit may excuse an overlap.
        other, its_jobs = self._running or (None, None)
        if other and other.alive and other.monitor.valid and not its_jobs.over:
            raise Violation("one run", f"{run} starts beside a try of {other}")
        self._running = process, jobs
        if run in self._over:
            raise Violation("one effect", f"the run {run} starts after it was over")

    def ended(self, jobs):
        if self._running and self._running[1] is jobs:
            self._running = None

    def is_cancelled(self, run):
        if run not in self._over:
            raise Violation("later run", f"the run {run} is cancelled, and nobody asked for that")

    def may_end(self, run):
        self._may_end.add(run)

    def abandoned(self, due):
        runs = self._record.get("triggered", ())
        self._may_end |= {(run["request"], 0) for run in runs if run["due"] == due}


def _open_runs(record):
    """Each is the id of the request that triggered it and 0, or else 0 and its slot."""
    runs = {(run["request"], 0) for run in record.get("triggered", ())}
    return runs | {(0, record["due"])} if record.get("attempt") else runs
