"""Proof of death in the fake cluster, for candidates with `fast_failover`."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

import attrs

from aioleader._core.record import ProcessId

PROOF_DELAY = 0.01
"""Killed work needs some turns of the loop to unwind, and no successor must start before that."""


class Deaths:
    """The processes that were killed. Any thread may use it."""

    def __init__(self) -> None:
        self.dead: set[ProcessId] = set()
        self.subscribers: list[Callable[[], None]] = []

    def add(self, process: ProcessId) -> None:
        self.dead.add(process)
        self.tell_all()

    def tell_all(self) -> None:
        for subscriber in list(self.subscribers):
            subscriber()


class FakeProofs:
    """The `Proofs` of one run of one candidate. While that is cut off, it learns of no death."""

    def __init__(self, deaths: Deaths, is_cut_off: Callable[[], bool]) -> None:
        self.own = ProcessId(secrets.token_hex(16))
        self._deaths, self._is_cut_off = deaths, is_cut_off
        self._loop = asyncio.get_running_loop()
        self._following: list[_Following] = []
        deaths.subscribers.append(self._look)

    def close(self) -> None:
        self._deaths.subscribers.remove(self._look)
        self._following.clear()

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> "_Following":
        following = _Following(process, on_death, self._following)
        self._following.append(following)
        self._look()
        return following

    def _look(self) -> None:
        for following in list(self._following):
            if following.process in self._deaths.dead:
                with suppress(RuntimeError):  # This candidate's loop has been closed.
                    self._loop.call_soon_threadsafe(
                        self._loop.call_later, PROOF_DELAY, self._deliver, following
                    )

    def _deliver(self, following: "_Following") -> None:
        if following in self._following and not self._is_cut_off():
            following.on_death()


@attrs.frozen(eq=False)
class _Following:
    process: ProcessId
    on_death: Callable[[], None]
    _among: list["_Following"]

    def refresh(self, silent_for: float) -> None:
        pass

    def why_no_proof(self) -> str:
        return "it was not killed, or this replica is cut off"

    def close(self) -> None:
        with suppress(ValueError):
            self._among.remove(self)
