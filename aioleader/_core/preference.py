"""How much a candidate wants to lead, as its user gave that."""

import re

import attrs

from aioleader._core.errors import ConfigurationError, Option, OptionMessage
from aioleader._core.names import quoted
from aioleader._core.timing import INT32_MAX, Duration, seconds


@attrs.frozen
class Preference:
    rank: int | None = None
    preempt_after: float | None = None
    has_check: bool = False
    """Whether it has an `eligible` check, and so acquires nothing before that has said yes."""
    pod: str | None = None
    """An invitation may name this, in place of the identity."""

    @classmethod
    def checked(
        cls, rank: int | None, preempt_after: Duration | None, *, has_check: bool
    ) -> "Preference":
        if rank is not None and not (type(rank) is int and 0 <= rank <= INT32_MAX):
            remedy = "give a whole number from 0 up, where 0 is the first choice"
            raise ConfigurationError(
                OptionMessage(Option("rank"), f"={quoted(rank)} is no rank: {remedy}")
            )
        if preempt_after is None:
            return cls(rank, None, has_check)
        if rank is None:
            raise ConfigurationError(
                OptionMessage(
                    Option("preempt_after"),
                    " takes the Lease from a holder of a worse rank, so it needs one: add ",
                    Option("rank"),
                    "=0 here, and a higher number on the other replicas",
                )
            )
        return cls(rank, seconds("preempt_after", preempt_after, least=0), has_check)


NO_PREFERENCE = Preference()


def is_named(name: str, identity: str, pod: str | None = None) -> bool:
    """Whether the successor `name` is the replica with this identity, in this pod if that is known.

    A default identity is its pod's name, `_` and eight hex digits, so it tells the pod too. No
    other does: `worker_2` may be a replica beside `worker`.
    """
    return name in (identity, pod, re.sub("_[0-9a-f]{8}$", "", identity))
