"""Proof of death in the fake cluster, for candidates with `fast_failover`."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

from aioleader._core.record import ProcessId
from aioleader._death_watch import DeathWatch, DeathWatches, Follower

PROOF_DELAY = 0.01
"""Killed work needs some iterations of the loop to unwind, and no successor may start earlier."""


class Deaths:
    """The fingerprints of the processes that were killed. Any thread may use it."""

    def __init__(self) -> None:
        self.dead: set[str] = set()
        self.subscribers: list[Callable[[], None]] = []

    def add(self, process: ProcessId) -> None:
        self.dead.add(process.fingerprint)
        self.notify_all()

    def notify_all(self) -> None:
        for subscriber in list(self.subscribers):
            subscriber()


class FakeProofs:
    """Tells one running candidate which others were killed, unless it is cut off."""

    def __init__(self, deaths: Deaths, is_cut_off: Callable[[], bool]) -> None:
        self.own = ProcessId(secrets.token_hex(16))
        self._watches = DeathWatches(lambda key: _KillWatch(key, deaths, is_cut_off))

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> Follower:
        return self._watches.follow(process.fingerprint, process.fingerprint, on_death)


class _KillWatch(DeathWatch):
    def __init__(self, fingerprint: str, deaths: Deaths, is_cut_off: Callable[[], bool]) -> None:
        super().__init__("it was not killed, or this replica is cut off")
        self._fingerprint, self._deaths, self._is_cut_off = fingerprint, deaths, is_cut_off
        self._loop = asyncio.get_running_loop()
        deaths.subscribers.append(self._check)
        self._check()

    def close(self) -> None:
        self._deaths.subscribers.remove(self._check)

    def _check(self) -> None:
        if self._fingerprint in self._deaths.dead:
            with suppress(RuntimeError):  # This candidate's loop has been closed.
                self._loop.call_soon_threadsafe(self._loop.call_later, PROOF_DELAY, self._report)

    def _report(self) -> None:
        if not self._is_cut_off():
            self.report_dead({self._fingerprint})
