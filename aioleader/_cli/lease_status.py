"""What the command line says of a Lease: its state, and the ages of its term and last renewal."""

from datetime import UTC, datetime
from enum import StrEnum

import attrs

from aioleader._core.record import Record


class LeaseState(StrEnum):
    HELD = "held"
    RELEASED = "released"
    STALE = "stale"
    DELETED = "deleted"


@attrs.frozen
class LeaseStatus:
    """The state of a Lease. The ages are in seconds, and `None` if they are unknown."""

    state: LeaseState
    held_for: float | None = None
    renewed_ago: float | None = None

    @classmethod
    def by_clock(cls, record: Record | None) -> "LeaseStatus":
        """The status from a single read, assuming that the holder's clock agrees with ours."""
        if record is None:
            return cls(LeaseState.DELETED)
        renewed_ago = _age(record.spec.renewed)
        if not record.is_held:
            return cls(LeaseState.RELEASED, None, renewed_ago)
        return cls(_held_or_stale(record, renewed_ago), _age(record.spec.acquired), renewed_ago)

    @classmethod
    def by_renewals(
        cls, record: Record | None, silence: float, *, saw_renewal: bool
    ) -> "LeaseStatus":
        """The status of a Lease that we have watched for `silence` seconds without a renewal.

        It is stale if `silence` exceeds its duration, whatever its timestamps say. If we saw the
        last renewal arrive, `held_for` and `renewed_ago` are corrected for the difference between
        the holder's clock and ours.
        """
        status = cls.by_clock(record)
        if saw_renewal and status.renewed_ago is not None:
            clock_offset = status.renewed_ago - silence
            held_for = None if status.held_for is None else status.held_for - clock_offset
            status = cls(status.state, held_for, silence)
        if record and record.is_held:
            return attrs.evolve(status, state=_held_or_stale(record, silence))
        return status

    @property
    def clocks_may_differ(self) -> bool:
        """Whether the Lease looks stale or renewed in the future, which clock skew can cause."""
        if self.renewed_ago is None:  # No clock was compared, as just after a deletion.
            return False
        from_the_future = self.state is LeaseState.HELD and self.renewed_ago <= -1
        return from_the_future or self.state is LeaseState.STALE


def _held_or_stale(record: Record, unrenewed_for: float | None) -> LeaseState:
    stale = unrenewed_for is None or unrenewed_for > record.longest_duration(unknown=0)
    return LeaseState.STALE if stale else LeaseState.HELD


def _age(timestamp: str | None) -> float | None:
    try:
        return (datetime.now(UTC) - datetime.fromisoformat(timestamp or "")).total_seconds()
    except (TypeError, ValueError):
        return None
