"""The durations of an election, checked once, and the arithmetic on them."""

import math
from datetime import timedelta

import attrs

from aioleader._core.errors import ConfigurationError, Option, OptionMessage
from aioleader._core.names import quoted

Duration = float | timedelta

INT32_MAX = 2**31 - 1
RELEASE_BOUND = 2.0  # For how many seconds a stopped candidate tries to release the Lease.


@attrs.frozen
class Instant:
    """One moment on two clocks. Decisions use the monotonic `time`; `wall` goes into the Lease."""

    time: float
    wall: float


@attrs.frozen
class Timing:
    """An election's durations, in seconds."""

    lease_duration: int
    renew_deadline: float
    retry_period: float
    shutdown_grace: float
    stand_back: float
    """How long a holder that resigned leaves the Lease to others."""

    @classmethod
    def checked(
        cls,
        lease_duration: Duration | None = None,
        renew_deadline: Duration | None = None,
        retry_period: Duration | None = None,
        shutdown_grace: Duration = 20,
    ) -> "Timing":
        """Check the timings that the user gave, and derive the others from the lease duration."""
        duration = 15 if lease_duration is None else whole_seconds("lease_duration", lease_duration)
        if duration < 2:
            raise _option_error(
                Option("lease_duration"),
                " leaves no room for ",
                Option("renew_deadline"),
                ", which must be at least 1 s shorter: use 2 s or more",
            )
        deadline = min(duration * 2 / 3, duration - 1)
        if renew_deadline is not None:
            deadline = seconds("renew_deadline", renew_deadline)
        retry = min(default_retry_period(duration), deadline / 2)
        if retry_period is not None:
            retry = seconds("retry_period", retry_period)
        if duration < deadline + 1:
            raise _option_error(
                Option("lease_duration"),
                f" ({duration} s) must be at least 1 s longer than ",
                Option("renew_deadline"),
                f" ({deadline:g} s), so that work stops before another replica starts: raise ",
                Option("lease_duration"),
                f" to {math.ceil(deadline + 1)} or lower ",
                Option("renew_deadline"),
            )
        if deadline <= 1.2 * retry:
            raise _option_error(
                Option("renew_deadline"),
                f" ({deadline:g} s) must exceed 1.2 x ",
                Option("retry_period"),
                f" ({retry:g} s), or no renewal can arrive in time: try ",
                Option("retry_period"),
                f"={deadline / 5:g}",
            )
        grace = seconds("shutdown_grace", shutdown_grace, least=0)
        return cls(duration, deadline, retry, grace, stand_back=duration)

    @property
    def hedge_delay(self) -> float:
        """How long to wait for an answer before sending the request again.

        It is short enough for two more attempts before the renew deadline.
        """
        return min(self.retry_period, (self.renew_deadline - self.retry_period) / 3)

    @property
    def rank_step(self) -> float:
        """How much longer each rank waits for a free Lease than the rank before it."""
        return self.retry_period / 8

    @property
    def invitation_wait(self) -> float:
        return invitation_wait(self.stand_back)

    def endless(self) -> "Timing":
        """These timings with a term that never expires, for a backend with only one process."""
        return attrs.evolve(self, lease_duration=INT32_MAX, renew_deadline=2e9, retry_period=1e9)


def default_retry_period(lease_duration: int) -> float:
    return lease_duration * 2 / 15


def invitation_wait(lease_duration: float) -> float:
    """How long the successor named in `resign(to=)` has to accept the invitation."""
    return max(lease_duration / 4, 1.0)


def seconds(option: str, value: Duration, *, least: float = 0.001) -> float:
    """Turn the value of `option` into seconds, or say what is wrong with it."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise _option_error(
            Option(option),
            f"={quoted(value)} is not a duration: give a number of seconds or a timedelta",
        )
    if not least <= number <= INT32_MAX:
        raise _option_error(
            Option(option),
            f"={quoted(value)} is out of range: give from {least:g} to {INT32_MAX} seconds",
        )
    return float(number)


def whole_seconds(option: str, value: Duration) -> int:
    """Like `seconds`, for a duration that is stored in a Lease."""
    number = seconds(option, value)
    if not number.is_integer():
        raise _option_error(
            Option(option),
            f"={value!r} cannot be stored, as a Lease holds whole seconds: use {math.ceil(number)}",
        )
    return int(number)


def _option_error(*parts: str) -> ConfigurationError:
    return ConfigurationError(OptionMessage(*parts))


def backoff(failures: int, first: float, longest: float) -> float:
    """The pause after `failures` failures in a row: `first`, doubling up to `longest`."""
    return min(first * 2.0 ** min(failures - 1, 32), longest)
