"""The user's options that say how much a candidate wants to lead."""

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
    """Whether the user gave an `eligible` check, which must pass before the candidate acquires."""
    pod: str | None = None
    """The name of the candidate's pod. `resign(to=)` accepts it in place of the identity."""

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
    """Whether `name`, as given to `resign(to=)`, means the replica with this identity or pod.

    A default identity is its pod's name, `_` and eight hex digits, so the pod's name matches it.
    Other suffixes do not match, since `worker_2` may be a different replica from `worker`.
    """
    return name in (identity, pod, re.sub("_[0-9a-f]{8}$", "", identity))
