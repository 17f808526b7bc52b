"""Whether a holder's renewals are arriving, and so whether its address can be used.

The address of a dead pod passes to another pod, which would then get the requests that were meant
for the holder, with their credentials. The Lease goes on naming that address until it expires,
which is too long. So an address counts only for a short time after each of the holder's writes.
This is rule 'follower 6' in docs/protocol.md.
"""

from math import inf

import attrs

from aioleader._core.record import Record, TermAnnotation, parse_time
from aioleader._core.timing import Instant, default_retry_period

LEAST_SLACK = 1.0
"""A renewal may always be this many seconds late. With a short retry period, ordinary delays would
otherwise keep interrupting the forwarding of requests."""

CLOCK_RATE_MARGIN = 0.1
"""How much slower than ours the holder's clock may run, as a share of the time between two writes.
Without this margin, a slow holder's writes would seem to arrive later and later. It applies to at
most one lease duration of that time. Otherwise, after a long gap, it would make a dead holder's
write seem new."""


@attrs.frozen
class _Write:
    """The last write that we saw from a holder that publishes an address."""

    annotation: TermAnnotation
    renew_time: float
    """In seconds since the epoch, by the holder's wall clock."""
    seen_at: float
    made_at: float | None
    """About when the holder made this write, by our clock. `None` if the write was in the Lease
    when we first looked, since the holder may then have died any time ago."""

    def lifetime(self, own_period: float, polling: bool) -> float:
        """For how long after this write we assume that the holder is still at its address.

        A follower that is `polling` sees each write up to one of its own retry periods late.
        """
        duration = self.annotation.duration or 0
        if self.annotation.retry_ms:
            period = self.annotation.retry_ms / 1000
        else:
            # Older versions do not publish their retry period. Assume the default, or our own if
            # that is longer, since during a rollout they are probably configured as we are.
            period = max(default_retry_period(duration), own_period)
        return min(period + max(period, LEAST_SLACK) + (own_period if polling else 0), duration)


class Renewals:
    """Tracks the holder's renewals, to tell for how long its address can be trusted.

    Any thread may read this while the event loop calls `see`.
    """

    def __init__(self) -> None:
        self._last: _Write | None = None
        self._looked_at: float | None = None  # When we last saw the Lease, whatever it showed.
        self._count_from = -inf  # The holder's last `renewTime`, converted to our own clock.

    def see(self, record: Record | None, now: float) -> None:
        looked_at, self._looked_at = self._looked_at, now
        annotation, last = record and record.holders_annotation, self._last
        if not (record and annotation and annotation.address):
            return
        # Count a write only if its number in the term annotation is new. A Go replica under the
        # same identity, or an outside edit, can change `renewTime` and leave a dead address.
        if last and (annotation.term, annotation.write) == (
            last.annotation.term,
            last.annotation.write,
        ):
            return
        if (renew_time := parse_time(record.spec.renewed)) is None:
            return
        made_at = looked_at
        if last:
            # A write can reach us late, as after we were frozen or cut off. The difference between
            # the two `renewTime`s says how long after the last one it was really made. Within a
            # term, both are from one clock, which never steps back.
            elapsed = renew_time - last.renew_time
            margin = min(elapsed, annotation.duration or 0) * CLOCK_RATE_MARGIN
            made_at = min(now, self._count_from + elapsed + margin)
        # At the start of a term, `made_at` came from the clocks of two different holders. Count the
        # next write from now instead, or any skew between them would affect the whole term.
        is_renewal = last and last.annotation.term == annotation.term
        self._count_from = made_at if is_renewal and made_at is not None else now
        self._last = _Write(annotation, renew_time, now, made_at)

    def on_death(self) -> None:
        """The holder's process is proven dead, so stop trusting its address at once."""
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
        if last is None or last.annotation.term != record.term:
            return -inf
        made_at = last.made_at
        if made_at is None:
            made_at = (
                -inf if strict else min(last.seen_at, now.time - abs(now.wall - last.renew_time))
            )
        return made_at + last.lifetime(own_period, polling)

    def next_due_by(self, own_period: float, polling: bool) -> float:
        """By when we will have seen another write, if the holder is alive."""
        last = self._last
        return last.seen_at + last.lifetime(own_period, polling) if last else -inf
