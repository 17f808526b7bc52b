"""Warns of a slow event loop or backend, before it costs a term."""

import asyncio
from math import inf
from weakref import WeakKeyDictionary

from aioleader._aio import log
from aioleader._runtime.options import Options

TURNS_IN_A_RENEWAL = 6
WARNING_PERIOD = 60.0

# When each kind of slowness was last logged. It strikes all of a loop's elections together.
_warned_at: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, float]] = WeakKeyDictionary()


class SlownessLog:
    """`round_trip` is that of the last write, and `turn` the driver's `loop_turn`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._known: dict[str, str] = {}
        self._figures = (0.0, 0.0)

    def find(self, round_trip: float, turn: float) -> dict[str, str]:
        """What is past half of its limit. Two round trips in a row must fit in the deadline."""
        limit, found = self._options.timing.renew_deadline / 2, {}
        if turn > limit / TURNS_IN_A_RENEWAL / 2:
            found["loop"] = (
                f"the event loop is slow: one turn took {turn:.2f} s, and turns of "
                f"{limit / TURNS_IN_A_RENEWAL:.2g} s in a row can cost a term. Move blocking "
                "code to a thread, give the process more CPU, or lengthen the timings"
            )
        elif round_trip > limit / 2:
            found["write"] = (
                f"the backend is slow: a write took {round_trip:.1f} s, and a term survives only "
                f"round trips under {limit:.3g} s. Look for an overloaded server or a dead "
                "admission webhook, or lengthen the timings"
            )
        return found

    def warn(self, round_trip: float, turn: float) -> None:
        if (round_trip, turn) == self._figures:
            return  # This runs after every step.
        self._figures = round_trip, turn
        known, self._known = self._known, self.find(round_trip, turn)
        for kind, text in self._known.items() - known.items():
            loop = asyncio.get_running_loop()
            warned_at = _warned_at.setdefault(loop, {})
            if loop.time() >= warned_at.get(kind, -inf) + WARNING_PERIOD:
                warned_at[kind] = loop.time()
                log.warning("%s: %s", self._options.name, text)
