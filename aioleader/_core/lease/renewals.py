"""Whether a holder's renewals are arriving, and so whether its address can be used (follower 6).

The address of a dead pod passes to another pod, which would then get the requests that were meant
for the holder, with their credentials. The Lease goes on naming that address until it expires,
which is too long. So an address counts only for a short time after each of the holder's writes.
"""

from contextlib import suppress
from datetime import datetime
from math import inf

import attrs

from aioleader._core.record import Record, TermAnnotation
from aioleader._core.timing import Instant, default_retry_period

LEAST_SLACK = 1.0
"""A renewal may always be this late. With a short retry period, ordinary delays would otherwise
keep interrupting the forwarding of requests."""

CLOCK_RATE_MARGIN = 0.1
"""The holder's clock may run slower than ours. Without a margin, its writes would then seem to
arrive later and later. It is a share of the time between two writes, up to one lease duration.
After a long gap in what we saw, a share of all of it would make a dead holder's write seem new."""


@attrs.frozen
class _Write:
    """The last write that was seen of a holder with an address."""

    term_annotation: TermAnnotation
    stamp: float
    """Its `renewTime`, which is by the holder's wall clock."""
    seen_at: float
    made_at: float | None
    """About when the holder made it, by our clock. `None` if it was in the Lease when we first
    looked, since the holder may then have died any time ago."""

    def lifetime(self, own_period: float, polling: bool) -> float:
        """For how long after it was made it shows that the holder is still at its address.

        A follower that is `polling` sees each write up to one of its own retry periods late.
        """
        duration = self.term_annotation.duration or 0
        if self.term_annotation.retry_ms:
            period = self.term_annotation.retry_ms / 1000
        else:  # Older versions do not say. During a rollout they are probably configured as we are.
            period = max(default_retry_period(duration), own_period)
        return min(period + max(period, LEAST_SLACK) + (own_period if polling else 0), duration)


class Renewals:
    """Any thread may read this while the event loop calls `see`."""

    def __init__(self) -> None:
        self._last: _Write | None = None
        self._looked_at: float | None = None  # When we last saw the Lease, whatever it showed.
        self._count_from = -inf  # The time by our clock that matches the last write's stamp.

    def see(self, record: Record | None, now: float) -> None:
        looked_at, self._looked_at = self._looked_at, now
        claim, last = record and record.holders_annotation, self._last
        if not (record and claim and claim.address):
            return
        # Only the holder's own writes raise the number. A Go replica under the same identity
        # changes `renewTime` and carries the address along, and so does an outside edit.
        if last and (claim.term, claim.write) == (
            last.term_annotation.term,
            last.term_annotation.write,
        ):
            return
        if (stamp := timestamp(record.spec.renewed)) is None:
            return
        made_at = looked_at
        if last:
            # A write can reach us late, as after we were frozen or cut off. The difference between
            # the two stamps says how long after the last one it was really made. Within a term,
            # both are from one clock, which never steps back (holder 2).
            elapsed = stamp - last.stamp
            margin = min(elapsed, claim.duration or 0) * CLOCK_RATE_MARGIN
            made_at = min(now, self._count_from + elapsed + margin)
        # For a new term that compared two machines' clocks. If they differ, the error must not
        # carry over to all of its renewals.
        is_renewal = last and last.term_annotation.term == claim.term
        self._count_from = made_at if is_renewal and made_at is not None else now
        self._last = _Write(claim, stamp, now, made_at)

    def on_death(self) -> None:
        """There is proof that the holder's process has ended."""
        if self._last:
            self._last = attrs.evolve(self._last, seen_at=-inf, made_at=-inf)

    def trusted_until(
        self,
        record: Record,
        now: Instant,
        own_period: float,
        polling: bool,
        *,
        strict: bool = False,
    ) -> float:
        """Until when the address in `record` may be used, unless another write is seen.

        Only our wall clock can tell the age of a write that was there when we first looked. With
        `strict`, such a write counts for nothing, so the answer does not depend on that clock.
        """
        last = self._last
        if last is None or last.term_annotation.term != record.term:
            return -inf
        made_at = last.made_at
        if made_at is None:
            made_at = -inf if strict else min(last.seen_at, now.time - abs(now.wall - last.stamp))
        return made_at + last.lifetime(own_period, polling)

    def next_due_by(self, own_period: float, polling: bool) -> float:
        """By when we will have seen another write, if the holder is alive."""
        last = self._last
        return last.seen_at + last.lifetime(own_period, polling) if last else -inf


def timestamp(text: str | None) -> float | None:
    """A time of the spec in seconds since the epoch, or `None` if it is missing or garbled."""
    with suppress(ValueError):
        return datetime.fromisoformat(text or "").timestamp()
    return None
