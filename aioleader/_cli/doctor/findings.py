"""What `aioleader doctor` finds, and the judgements that both backends share."""

import statistics
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum

import attrs

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.output import age, span
from aioleader._core.names import printable
from aioleader._core.record import Record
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


def lease_finding(record: Record | None) -> Finding:
    status = LeaseStatus.by_clock(record)
    if record is None:
        return Finding("lease", "not there yet; the first candidate creates it")
    if status.state is LeaseState.RELEASED:
        return Finding("lease", "released")
    holder = printable(record.spec.holder or "<none>")
    renewed = "never" if status.renewed_ago is None else f"{age(status.renewed_ago)} ago"
    looks = "held by" if status.state is LeaseState.HELD else "stale, last held by"
    return Finding("lease", f"{looks} {holder}, renewed {renewed}")


async def round_trip(read: Callable[[], Awaitable[object]], timing: Timing) -> Finding:
    """Time a few reads, which stand in for the writes that `doctor` must not make."""
    samples = []
    for _ in range(SAMPLES):
        began = time.monotonic()
        await read()
        samples.append(time.monotonic() - began)
    usual, worst = statistics.median(samples), max(samples)
    # A renewal leaves a retry period after the last, but not before the last was answered.
    limit = min(timing.renew_deadline - timing.retry_period, timing.renew_deadline / 2)
    detail = f"{span(usual)}, at worst {span(worst)}; renewals need under {span(limit)}"
    remedy = "Raise --lease-duration and --renew-deadline, or run nearer to the backend."
    if usual >= limit:
        return Finding("round trip", detail, Verdict.FAIL, remedy)
    if worst >= timing.hedge_delay:
        return Finding("round trip", f"{detail}, which leaves little room", Verdict.WARN, remedy)
    return Finding("round trip", detail)
