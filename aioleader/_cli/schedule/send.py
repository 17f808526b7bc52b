"""Finds the schedule that the arguments name, and sends it a trigger, pause, resume or cancel."""

import time
from datetime import datetime

import click

from aioleader._cli.leases import list_leases, list_shards, no_such_lease, open_store, read_lease
from aioleader._cli.options import Where
from aioleader._cli.shard_status import ShardsStatus, shards_and_kind
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.saved import Section, unreadable_message
from aioleader._core.schedules.requests import CANCEL, PAUSE, RESUME, TRIGGER, Queue, Request
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import LeaseNames, Shard, ShardOrKey
from aioleader._core.store import Store
from aioleader._features.schedules.control import UnknownScheduleError
from aioleader._features.schedules.sender import Sender

DEFAULT_TIMEOUT = 15.0
"""The seconds to wait without `--timeout`, if no held Lease shows the real lease duration."""


async def send(
    where: Where,
    action: str,
    name: str,
    schedule: str,
    unit: Key | int | None,
    due: datetime | None,
    timeout: float | None,
) -> str:
    """Send a schedule a trigger, pause, resume or cancel, and wait until that is recorded. Returns
    the sentence to print."""
    async with open_store(where) as store:
        lease = await read_lease(store, name)
        if part := shards_and_kind(name, lease):
            raise click.ClickException(f"{name} is a Lease of the shards {part[0]}: give that name")
        if lease and unit is None:
            names, unit_lease, held, known = None, "", [lease], _schedules_in(lease)
        elif (listing := await list_shards(store, name)) and (
            shards := ShardsStatus.by_clock(name, listing)
        ):
            names, held = LeaseNames(name), [each.record for each in shards.members]
            if action in (PAUSE, RESUME):
                unit_lease, known = "", await _schedules_of_all(store, names)
            else:
                whose = _checked_unit(shards, unit, action)
                unit_lease = names.checkpoint_of(whose)
                known = await _schedules_of(store, names, whose)
        elif lease:
            raise click.UsageError(f"{name} is an election: leave out --key and --shard.")
        else:
            raise no_such_lease(store, name)
        if schedule not in known:
            raise UnknownScheduleError.among(known, schedule, name)
        if timeout is None:
            durations = [each.longest_duration(unknown=0) for each in held if each.is_held]
            timeout = max(durations, default=0) or DEFAULT_TIMEOUT
        sender = Sender(store, name, names, timeout, time.time)
        try:
            return _describe(await sender.send(action, schedule, unit_lease, due), name)
        except TimeoutError as error:
            raise click.ClickException(str(error)) from None


def _checked_unit(shards: ShardsStatus, unit: Key | int | None, action: str) -> ShardOrKey:
    if unit is None:
        raise click.UsageError(f"Say what to {action}, with --key KEY or --shard NUMBER.")
    if isinstance(unit, Key):
        LeaseNames(shards.name).check_room_for_keys()
        return unit
    if unit >= (count := shards.count or 0):
        raise click.ClickException(
            f"{shards.name} has no shard {unit}: the number of shards in use is {count}"
        )
    return Shard(unit, count)


def _schedules_in(lease: Record) -> set[str]:
    if (records := lease.saved[Section.SCHEDULES].values) is None:
        raise click.ClickException(unreadable_message(Section.SCHEDULES))
    return set(records)


async def _schedules_of(store: Store, names: LeaseNames, unit: ShardOrKey) -> set[str]:
    """The names of the schedules of one shard or key. Its owner records each schedule on starting
    it, so if there are none, the user has probably mistyped the shard or key."""
    lease = await read_lease(store, names.checkpoint_of(unit))
    if not (lease and (known := _schedules_in(lease))):
        raise click.ClickException(
            f"{unit} has no schedules in {names.name}: 'aioleader state {names.name}' lists the "
            "keys and shards that have"
        )
    return known


async def _schedules_of_all(store: Store, names: LeaseNames) -> set[str]:
    """The names of the schedules that any shard or key has saved, or that were ever paused."""
    queue = Queue((await read_lease(store, names.requests) or Record()).requests)
    leases = (await list_leases(store, names.checkpoints)).records.values()
    return set(queue.pauses).union(*(each.saved[Section.SCHEDULES].values or () for each in leases))


def _describe(request: Request, name: str) -> str:
    what = f"the schedule {quoted(request.schedule)} of {name}"
    if request.cancels_nothing:
        return f"No run of {what} was in progress or waiting, so nothing was cancelled."
    done = {
        TRIGGER: "Triggered a run of",
        PAUSE: "Paused",
        RESUME: "Resumed",
        CANCEL: "Cancelled the current run of",
    }
    return f"{done[request.kind]} {what}."
