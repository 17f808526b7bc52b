"""How a Lease looks to an onlooker, who has only its own clock to judge by."""

from datetime import UTC, datetime
from enum import StrEnum

import attrs

from aioleader._core.record import Record


class State(StrEnum):
    HELD = "held"
    RELEASED = "released"
    STALE = "stale"
    DELETED = "deleted"


@attrs.frozen
class Standing:
    """Ages are in seconds. Unknown is `None`."""

    state: State
    held_for: float | None = None
    renewed_ago: float | None = None

    @classmethod
    def of(cls, record: Record | None) -> "Standing":
        if record is None:
            return cls(State.DELETED)
        renewed_ago = _age(record.spec.renewed)
        if not record.is_held:
            return cls(State.RELEASED, None, renewed_ago)
        stale = renewed_ago is None or renewed_ago > record.longest_duration(unknown=0)
        return cls(State.STALE if stale else State.HELD, _age(record.spec.acquired), renewed_ago)


def _age(stamp: str | None) -> float | None:
    try:
        return (datetime.now(UTC) - datetime.fromisoformat(stamp or "")).total_seconds()
    except (TypeError, ValueError):
        return None
