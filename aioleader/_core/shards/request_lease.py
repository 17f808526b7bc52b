"""A member's view of the Lease `NAME.shard-requests`, in which operators control schedules.

That Lease queues their triggers and cancels, and says which schedules are paused (rule
'schedule 12' in docs/protocol.md). Nobody holds it, so a clean-up job may well delete it. Each
member therefore remembers the pauses, goes by those, and writes them back.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.lease.view import View
from aioleader._core.record import Record
from aioleader._core.schedules.requests import Pause, Queue
from aioleader._core.store import Purpose
from aioleader._core.timing import Timing, backoff


class RequestLease:
    def __init__(self, name: str, timing: Timing) -> None:
        self.view = View(timing.lease_duration)
        self.queue = Queue()
        self.pauses: dict[str, Pause] = {}
        """The latest pause or resume that we have ever seen of each schedule. A change replaces
        this dictionary, so that the runtime can notice it cheaply."""
        self.seen_pause = 0
        """The highest id in `pauses`. We publish it in our own Lease, so that whoever paused or
        resumed a schedule can tell that we have seen that."""
        self.write_at = inf
        """When to write the pauses back, if the Lease lacks any."""
        self._route, self._timing = m.Route(name), timing
        self._writes = 0

    def see(self, record: Record | None, version: int, now: float) -> None:
        self.view.see(record, version, now)
        self.queue = Queue(record.requests if record else None)
        shown, none = self.queue.pauses, Pause(id=0)
        newer = {
            name: each for name, each in shown.items() if each.id > self.pauses.get(name, none).id
        }
        if newer:
            self.pauses = self.pauses | newer
            self.seen_pause = max(each.id for each in self.pauses.values())
        # Safety rule (schedule 12): pauses-of-shards-are-written-back
        if any(each.id > shown.get(name, none).id for name, each in self.pauses.items()):
            self.write_at = inf if self.queue.is_newer else min(self.write_at, now + self._delay)
        else:
            self.write_at, self._writes = inf, 0

    @property
    def _delay(self) -> float:
        period = self._timing.retry_period
        return backoff(self._writes, period / 16, 8 * period) if self._writes else 0.0

    def write_back(self, now: float) -> list[m.Action]:
        """Return the write that restores the pauses which the Lease has lost, if one is due.

        The write is conditional, so it can be repeated until `see` shows that it is stored.
        """
        if now < self.write_at:
            return []
        self._writes += 1
        self.write_at = now + self._delay
        queue = self.queue.changed(self.queue.requests, self.pauses)
        write = m.Write(
            id=self._writes,
            record=attrs.evolve(self.view.record or Record(), requests=queue.text),
            route=self._route,
            purpose=Purpose.RESTORE,
            fresh=False,
            useful_for=inf,
        )
        return [write]
