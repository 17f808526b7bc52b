"""Warns of a slow event loop or a slow backend, before that costs a term."""

import asyncio
from weakref import WeakKeyDictionary

from aioleader._log import LogLimiter, log
from aioleader._runtime.options import Options

ITERATIONS_IN_A_RENEWAL = 6
"""About how many iterations of the event loop pass from sending a renewal to its confirmation."""

# A slow loop affects all of its elections together, so they share one warning a minute.
_limiters: WeakKeyDictionary[asyncio.AbstractEventLoop, LogLimiter] = WeakKeyDictionary()


class SlownessLog:
    """In its methods, `round_trip` is how long the last write took, and `loop_delay` is how long
    the last request waited for the event loop."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._found: dict[str, str] = {}
        self._figures = (0.0, 0.0)

    def find(self, round_trip: float, loop_delay: float) -> dict[str, str]:
        """Describe the event loop's delay, or else the round trip, if it is above half its limit.

        A term lasts from the send of one renewal to the confirmation of the next. So the limit for
        one round trip is half of `renew_deadline`.
        """
        limit = self._options.timing.renew_deadline / 2
        if loop_delay > limit / ITERATIONS_IN_A_RENEWAL / 2:
            return {
                "loop": f"the event loop is slow: one iteration took {loop_delay:.2f} s, and "
                f"iterations of {limit / ITERATIONS_IN_A_RENEWAL:.2g} s in a row can cost a term. "
                "Move blocking code to a thread, give the process more CPU, or lengthen the timings"
            }
        if round_trip > limit / 2:
            return {
                "write": f"the backend is slow: a write took {round_trip:.1f} s, and a term "
                f"survives only round trips under {limit:.3g} s. Look for an overloaded server or "
                "a dead admission webhook, or lengthen the timings"
            }
        return {}

    def warn(self, round_trip: float, loop_delay: float) -> None:
        if (round_trip, loop_delay) == self._figures:
            return  # This is called very often, and the figures change only with a backend request.
        self._figures = round_trip, loop_delay
        known, self._found = self._found, self.find(round_trip, loop_delay)
        for kind, text in self._found.items() - known.items():
            limiter = _limiters.setdefault(asyncio.get_running_loop(), LogLimiter(period=60))
            if limiter.allows(kind):
                log.warning("%s: %s", self._options.name, text)
