"""Sends an operator's request (trigger, pause, resume or cancel) to a schedule, from any replica or
from the command line.

`_core/schedules/delivery.py` decides what to write. This file reads, writes and waits.
"""

import asyncio
import random
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.saved import Section, unreadable_message
from aioleader._core.schedules.delivery import Delivery, is_recorded, without_requests
from aioleader._core.schedules.requests import PAUSE, RESUME, TRIGGER, Queue, Request
from aioleader._core.schedules.schedule import LONGEST_CLOCK_ERROR
from aioleader._core.shards.names import LeaseNames
from aioleader._core.store import Store
from aioleader._core.timing import backoff

FIRST_POLL, LONGEST_POLL = 0.02, 0.25
"""The seconds between two checks of whether the leader has recorded an operator's request."""
SLOW_FIRST_LOOK = 0.5
TIME_TO_REMOVE = 2.0
"""For how many seconds we try to remove an operator's request from the queue once it is recorded.
If that fails, a later sender does it."""


class Sender:
    """Triggers, pauses, resumes or cancels the schedules of the election or the shards `name`.

    Args:
        shards: The Lease names of a set of shards, or `None` for an election.
        patience: For how many seconds to wait until the leader has recorded the operation.
        wall: Gives the time of day.
        is_open: Whether `store` may still be used.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        shards: LeaseNames | None,
        patience: float,
        wall: Callable[[], float],
        is_open: Callable[[], bool] = lambda: True,
    ) -> None:
        self._store, self._name, self._shards = store, name, shards
        self._patience, self._wall, self._is_open = patience, wall, is_open
        self._queue_lease = shards.requests if shards else name
        # Concurrent calls of `send` take turns, or most writes would meet a conflict.
        self._turn = asyncio.Lock()

    async def send(self, kind: str, schedule: str, unit: str = "", due: object = None) -> Request:
        """Queue a trigger, pause, resume or cancel, and return once the leader has recorded it.
        `unit` names the Lease of the shard or key that it is for, and is otherwise empty."""
        now = self._wall()
        request = Request(
            nonce=secrets.token_hex(6),
            kind=kind,
            schedule=schedule,
            unit=unit,
            at=round(now * 1_000_000) // 1000,
            due=0 if due is None else _checked_due(due, now),
        )
        delivery = Delivery(request, self._name, self._patience)
        failures: list[BackendError] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                await self._deliver(delivery, failures)
        if not delivery.is_recorded:
            raise delivery.timeout_error(failures[-1] if failures else None)
        if not self._is_for_all_shards(request):
            await self._remove(delivery.request)
        return delivery.request

    def _is_for_all_shards(self, request: Request) -> bool:
        return self._shards is not None and request.kind in (PAUSE, RESUME)

    async def _deliver(self, delivery: Delivery, failures: list[BackendError]) -> None:
        """Add the operator's request to the queue, and poll until the leader has recorded it.
        `failures` collects the backend's errors since the last success."""
        asked_at, polls = asyncio.get_running_loop().time(), 0
        while self._is_open():
            try:
                if delivery.is_stored:
                    await self._look(delivery, asked_at)
                else:
                    async with self._turn:
                        await self._look(delivery, asked_at)
                failures.clear()
            except BackendError as error:
                # A 403 may be temporary, since an API server that is starting refuses everyone.
                if error.refused and error.status != 403:
                    raise
                failures.append(error)
            if delivery.is_recorded:
                return
            if delivery.is_stored or failures:
                polls += 1
                pause = backoff(polls, FIRST_POLL, LONGEST_POLL)
                await asyncio.sleep(max(pause, failures[-1].retry_after if failures else 0))
            else:  # The holder may save constantly, so retry soon to find a gap between writes.
                await asyncio.sleep(FIRST_POLL * (0.5 + random.random()))
        failures.append(BackendError("this replica has stopped"))

    async def _look(self, delivery: Delivery, asked_at: float) -> None:
        """Read the Leases, and add the operator's request to the queue unless it is there."""
        request = delivery.request
        if self._shards and self._is_for_all_shards(request):
            listed = (await self._store.list(self._shards.watched, timeout=self._patience)).records
            seats = [listed[name] for name in listed if self._shards.seat_number(name) is not None]
            write = delivery.next_write_for_all_shards(listed.get(self._queue_lease), seats)
            await self._write(delivery, write)
            return
        with_records = lease = await self._read(request.unit or self._queue_lease)
        if self._shards:
            lease = await self._read(self._queue_lease) or Record()
            if not delivery.is_stored:
                lease = await self._without_left_overs(delivery, lease)
        elif lease is None:
            return  # Creating the missing Lease would hide its deletion from a new replica.
        if request.kind == TRIGGER and not (request.due or delivery.is_stored):
            self._check_clock()
        is_late = asyncio.get_running_loop().time() > asked_at + SLOW_FIRST_LOOK
        write = delivery.next_write(lease, _records_in(with_records), is_late=is_late)
        if delivery.request.cancels_nothing:
            # There is no run to cancel, so do not queue the cancel. A key that was just removed has
            # no owner to record it, and such cancels would in time fill the queue.
            delivery.is_recorded = True
        else:
            await self._write(delivery, write)

    async def _read(self, name: str) -> Record | None:
        return await self._store.read(name, timeout=self._patience)

    async def _write(self, delivery: Delivery, write: Record | None) -> None:
        if write is None:
            return
        # Unless an answer says otherwise, the write may be stored, also if we are cancelled.
        was_unsure, delivery.may_be_stored = delivery.may_be_stored, True
        try:
            written = await self._store.write(self._queue_lease, write, timeout=self._patience)
        except BackendError as error:
            if error.refused or 400 <= (error.status or 0) < 500:
                delivery.may_be_stored = was_unsure
            raise
        delivery.may_be_stored, delivery.is_stored = was_unsure, isinstance(written, Record)

    async def _without_left_overs(self, delivery: Delivery, lease: Record) -> Record:
        """Drop operators' triggers and cancels for other shards or keys that were recorded after
        their senders had given up. Nobody else would remove those, and in time they would fill the
        queue."""
        old = list(filter(delivery.is_left_over, Queue(lease.requests).requests))
        leases = {unit: await self._read(unit) for unit in {each.unit for each in old} if unit}
        recorded = [each for each in old if is_recorded(each, leases.get(each.unit))]
        return without_requests(lease, recorded) or lease

    async def _remove(self, request: Request) -> None:
        with suppress(BackendError, TimeoutError):
            async with asyncio.timeout(TIME_TO_REMOVE), self._turn:
                while self._is_open() and (lease := await self._read(self._queue_lease)):
                    if (write := without_requests(lease, [request])) is None:
                        return
                    name, timeout = self._queue_lease, TIME_TO_REMOVE
                    if isinstance(await self._store.write(name, write, timeout=timeout), Record):
                        return
                    await asyncio.sleep(FIRST_POLL * random.random())

    def _check_clock(self) -> None:
        """Raise if our clock is far from the server's. A triggered run gets our time of day as its
        `due`. If that were in the future, later runs would get it as `run.previous`, and skip their
        work."""
        server_time = self._store.server_time()
        if server_time and abs(ahead := self._wall() - server_time) > LONGEST_CLOCK_ERROR:
            raise BackendError(
                f"this machine's clock is {abs(ahead):.0f} s from the server's, so a run that it "
                "triggers would get a wrong time: fix the time synchronisation",
                refused=True,
            )


def _records_in(lease: Record | None) -> Mapping[str, Any]:
    records = (lease or Record()).saved[Section.SCHEDULES].values
    if records is None:
        raise BackendError(unreadable_message(Section.SCHEDULES), refused=True)
    return records


def _checked_due(due: object, now: float) -> int:
    """The user's `due=` in milliseconds."""
    if not isinstance(due, datetime):
        raise ConfigurationError(
            f"due={quoted(due)} is no datetime: give one with a time zone, such as "
            "datetime(2026, 3, 1, 2, 30, tzinfo=UTC)"
        )
    if due.utcoffset() is None:
        raise ConfigurationError(
            f"the due time {due.isoformat()} has no time zone, and replicas may differ in theirs: "
            "add one, such as UTC or +01:00"
        )
    moment = (due - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)
    if not 0 < moment <= now * 1000 + 1:
        raise ConfigurationError(
            f"the due time {due.isoformat()} is {'in the future' if moment > 0 else 'too early'}: "
            "give a time between 1970 and now, or none to run for the present moment"
        )
    return moment
