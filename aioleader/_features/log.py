"""What the log of an election and the log of some shards have in common."""

import logging

from aioleader._aio import log
from aioleader._core.errors import BackendError, LossReason
from aioleader._core.lease.interference import who_deletes, who_overwrites
from aioleader._core.record import Record
from aioleader._features.slowness import SlownessLog
from aioleader._runtime.base_driver import BaseDriver
from aioleader._runtime.observers import Observer


class DriverLog(Observer):
    def __init__(self, driver: BaseDriver) -> None:
        self._name, self._slowness = driver.options.name, SlownessLog(driver.options)
        self._base_driver = driver
        self._interference: BackendError | None = None  # What the log last said of that.
        self._last_record: Record | None = None

    def _say(self, level: int, message: str, *args: object) -> None:
        log.log(level, f"%s: {message}", self._name, *args)

    def renewed(self, latency: float) -> None:
        self._say(logging.DEBUG, "renewed in %.0f ms", latency * 1000)

    def _look_for_interference(self, record: Record | None) -> None:
        """Call this after each step, with what the election's Lease or the seat shows."""
        self._last_record = record or self._last_record
        error = self._base_driver.interference_error
        if error and error is not self._interference and not error.refused:  # `refused` logs that.
            self._say(logging.WARNING, "%s", error)
        self._interference = error

    def _advice(self, reason: LossReason, record: Record | None) -> str:
        """Where to look for a tool or a setting that ends terms, as sentences to append."""
        if reason is LossReason.DELETED:
            return f". {who_deletes(self._last_record)}"
        return f". {who_overwrites(record)}" if reason is LossReason.OVERWRITTEN else ""

    def _causes_of_delay(
        self, error: BackendError | None, round_trip: float, loop_turn: float
    ) -> str:
        """What may explain a missed deadline, each in brackets."""
        error = error or self._base_driver.interference_error
        causes = [error, *self._slowness.find(round_trip, loop_turn).values()]
        return "".join(f" ({cause})" for cause in causes if cause)
