"""Following Leases as they change: by a watch where one works, and by reads where not."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

import anyio

from aioleader._aio import Notifier, Tasks, log
from aioleader._cli.leases import Leases
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.view import View

SILENCE = 5.0  # A dead watch looks like peace, so after this long a read finds out which it is.

Listener = Callable[[str, Record | None], None]


class Follower:
    """Tells `listener` of each change, and after each read of every Lease that the read covers."""

    def __init__(self, leases: Leases, listener: Listener) -> None:
        self._leases, self._listener = leases, listener
        self._views: defaultdict[str, View] = defaultdict(lambda: View(own_duration=1))
        self._pulse = Notifier()
        self._news: list[tuple[str, Record | None]] = []
        self._now = asyncio.get_running_loop().time
        self._heard_at = self._read_at = self._now()
        self._failing = False

    async def run(
        self,
        first: dict[str, Record],
        *,
        until: Callable[[], object] = lambda: False,
        in_doubt: Callable[[], object] = lambda: False,
    ) -> None:
        """Follow on from the result of a read. While `in_doubt`, read as if there were no watch."""
        tasks = Tasks()
        try:
            self._compare(first, asked_after={})
            works = self._leases.watch(tasks, self._on_event)
            while True:
                while self._news and not until():
                    self._listener(*self._news.pop(0))
                if until():
                    return
                due = self._read_at + self._leases.poll_period <= self._now()
                if due and (not works() or self._now() - self._heard_at > SILENCE or in_doubt()):
                    await self._read()
                with anyio.move_on_after(self._leases.poll_period):
                    await self._pulse.until(lambda: self._news)
        finally:
            await tasks.close()

    def _on_event(self, name: str, record: Record | None, version: int) -> None:
        self._heard_at = self._now()
        self._see(name, record, version, asked_after=None)

    async def _read(self) -> None:
        asked_after = {name: view.sightings for name, view in self._views.items()}
        was_failing, self._failing = self._failing, False
        try:
            self._compare(await self._leases.read(), asked_after)
            self._heard_at = self._now()
        except BackendError as error:
            self._failing = True
            if not was_failing:
                log.warning("cannot see the Leases for now: %s", error)
        if was_failing and not self._failing:
            log.warning("the backend answers again")
        self._read_at = self._now()

    def _compare(self, found: dict[str, Record], asked_after: dict[str, int]) -> None:
        for name in sorted(found.keys() | self._views.keys()):
            record = found.get(name)
            self._see(name, record, record.version if record else 0, asked_after.get(name, 0))

    def _see(self, name: str, record: Record | None, version: int, asked_after: int | None) -> None:
        if self._views[name].is_news(version, asked_after):
            self._views[name].see(record, version, self._now())
            self._news.append((name, record))
            self._pulse.notify()
