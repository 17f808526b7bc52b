"""The three writes of a candidate: acquire, renew and release."""

from math import inf

import attrs

from aioleader._core.record import Claim, Record, Spec, stamp
from aioleader._core.timing import INT32_MAX, Instant, Timing


@attrs.frozen
class Attempt:
    """A write, and what it earns once confirmed. It is repeated unchanged until it is settled."""

    record: Record
    sent: float
    deadline: float = -inf
    expiry: float = -inf
    wall: float = 0.0
    renews: bool = False

    def is_shown_by(self, seen: Record) -> bool:
        """Holder 1: only that very record confirms a write, never our name alone.

        A renewal is known by its spec, since stripping the annotation is a metadata change.
        """
        mine = self.record
        return (
            bool(mine.claim)
            and seen.spec == mine.spec
            and (self.renews or seen.claim == mine.claim)
        )

    def can_land_on(self, seen: Record | None) -> bool:
        base = seen or Record()
        return (base.uid, base.version) == (self.record.uid, self.record.version)


class Writer:
    """Builds one candidate's writes. `nonce` is random, and makes its term ids unique."""

    def __init__(self, identity: str, address: str | None, timing: Timing, nonce: str) -> None:
        self._claim = Claim(None, None, timing.lease_duration, identity, address)
        self._timing = timing
        self._nonce = nonce
        self._terms = 0

    def wrote(self, claim: Claim | None) -> bool:
        return bool(claim and claim.term and claim.term.startswith(f"{self._nonce}-"))

    def acquire(self, base: Record | None, own: Attempt | None, now: Instant) -> Attempt:
        """Start a term on `base`; `own` is the write of ours that `base` still shows, if any."""
        self._terms += 1
        wall = _wall(own, now)
        transitions = min(base.spec.transitions + (own is None), INT32_MAX) if base else 0
        spec = Spec(self._claim.holder, self._claim.duration, stamp(wall), stamp(wall), transitions)
        claim = attrs.evolve(self._claim, term=f"{self._nonce}-{self._terms}", write=1)
        record = attrs.evolve(base or Record(), spec=spec, claim=claim, resign=None)
        return self._attempt(record, own, wall, now.time, renews=False)

    def renew(self, base: Record, own: Attempt, now: Instant) -> Attempt:
        wall = _wall(own, now)
        claim = own.record.claim or self._claim
        record = attrs.evolve(
            base,
            spec=attrs.evolve(base.spec, renewed=stamp(wall)),
            claim=attrs.evolve(claim, write=(claim.write or 0) % INT32_MAX + 1),
        )
        return self._attempt(record, own, wall, now.time, renews=True)

    def release(self, base: Record, now: Instant) -> Attempt:
        spec = Spec("", 1, stamp(now.wall), stamp(now.wall), base.spec.transitions)
        return Attempt(attrs.evolve(base, spec=spec, claim=None, resign=None), now.time)

    def _attempt(
        self, record: Record, own: Attempt | None, wall: float, sent: float, *, renews: bool
    ) -> Attempt:
        """Holder 2: the deadline and the expiry count from the send."""
        expiry = sent + self._timing.lease_duration
        if own and _same_second(own.record.spec, record.spec):
            expiry = own.expiry
        deadline = min(sent + self._timing.renew_deadline, expiry)
        return Attempt(record, sent, deadline, expiry, wall, renews)


def _wall(own: Attempt | None, now: Instant) -> float:
    """The time to stamp. It keeps pace even if the wall clock stalls or steps back, because
    a stamp that a Go follower has seen before would not restart its wait."""
    return max(now.wall, own.wall + now.time - own.sent) if own else now.wall


def _same_second(last: Spec, new: Spec) -> bool:
    """client-go compares times in whole seconds, so it cannot see such a write."""
    return (last.renewed or "")[:19] == (new.renewed or "")[:19]
