"""What `aioleader doctor` finds, and the judgements that all backends share."""

import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial

import attrs

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.output import format_age, format_seconds
from aioleader._cli.retries import TIMEOUT, probing
from aioleader._cli.shard_status import ShardsStatus
from aioleader._core.errors import BackendError
from aioleader._core.lock_names import lock_lease_name
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.rights import HEARTBEAT, KEYS, SHARDS
from aioleader._core.shards.names import LeaseNames, split_lease_name
from aioleader._core.store import Listing, Store
from aioleader._core.timing import Timing

SAMPLES = 5


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


@attrs.frozen
class Finding:
    check: str
    detail: str
    verdict: Verdict = Verdict.OK
    remedy: str | None = None


def _lease_finding(record: Record | None) -> Finding:
    status = LeaseStatus.by_clock(record)
    if record is None:
        return Finding(
            "lease", "not there yet; the first candidate creates it (for shards: --shards)"
        )
    if status.state is LeaseState.RELEASED:
        return Finding("lease", "released")
    holder = printable(record.spec.holder or "<none>")
    renewed = "never" if status.renewed_ago is None else f"{format_age(status.renewed_ago)} ago"
    looks = "held by" if status.state is LeaseState.HELD else "stale, last held by"
    return Finding("lease", f"{looks} {holder}, renewed {renewed}")


def _shards_finding(name: str, listing: Listing) -> Finding:
    if listing.unreadable:
        return Finding("shards", min(listing.unreadable.values()), Verdict.FAIL)
    status = ShardsStatus.by_clock(name, listing)
    if status is None:
        return Finding("shards", "not there yet; the first replica creates their Leases")
    if problem := status.table_problem:
        return Finding("shards", f"{status.summary}; {problem}", Verdict.WARN)
    return Finding("shards", status.summary)


async def with_detected_shards(store: Store, name: str, features: set[str]) -> set[str]:
    """Add `--shards` to `features` if a set of shards has the name `name`, and no election does."""
    table = LeaseNames(name).table
    if features & {HEARTBEAT, KEYS, SHARDS} or not split_lease_name(table):
        return features
    read = partial(store.read, timeout=TIMEOUT)
    with suppress(BackendError):  # An election's Role may read only its own Lease.
        found = None if await probing(partial(read, name)) else await probing(partial(read, table))
        if found and found.table is not None:
            return features | {SHARDS}
    return features


def sample_lease(name: str, features: set[str]) -> str:
    """The name of a Lease that the program would write."""
    if SHARDS in features:
        return LeaseNames(name).seat(0)
    return lock_lease_name(name, "doctor") if KEYS in features else name


async def lease_findings(
    store: Store, name: str, timing: Timing, features: set[str]
) -> AsyncIterator[Finding]:
    """Yield who holds the Lease `name`, or the status of the shards of that name, and then how long
    a read from the backend takes. Keyed locks have no lasting Lease to describe."""
    read = partial(store.read, name, timeout=TIMEOUT)
    if SHARDS in features:
        listing = await probing(partial(store.list, LeaseNames(name).watched, timeout=TIMEOUT))
        yield _shards_finding(name, listing)
    elif KEYS not in features:
        yield _lease_finding(await probing(read))
    yield await _round_trip(read, timing)


async def _round_trip(read: Callable[[], Awaitable[object]], timing: Timing) -> Finding:
    """Time a few reads, which show what the network and the backend cost any request."""

    async def time_one() -> float:
        began = time.monotonic()
        await read()
        return time.monotonic() - began

    samples = [await probing(time_one) for _ in range(SAMPLES)]
    usual, worst = statistics.median(samples), max(samples)
    detail = f"{format_seconds(usual)}, at worst {format_seconds(worst)}"
    remedy = "Raise --lease-duration and --renew-deadline, or run nearer to the backend."
    return speed_finding("round trip", detail, samples, timing, remedy)


def speed_finding(
    check: str, detail: str, samples: Sequence[float], timing: Timing, remedy: str
) -> Finding:
    """Judge whether a leader would keep the Lease if its renewals took `samples` seconds each."""
    # A renewal's reply must arrive within `renew_deadline` of when the previous renewal was sent.
    # If replies are fast, renewals are sent `retry_period` apart, which leaves the difference for
    # one round trip. If they are slow, each renewal waits for the previous reply, so two round
    # trips must fit in `renew_deadline`.
    limit = min(timing.renew_deadline - timing.retry_period, timing.renew_deadline / 2)
    detail += f"; renewals need under {format_seconds(limit)}"
    if statistics.median(samples) >= limit:
        return Finding(check, detail, Verdict.FAIL, remedy)
    if max(samples) >= timing.hedge_delay:
        return Finding(check, f"{detail}, which leaves little room", Verdict.WARN, remedy)
    return Finding(check, detail)
