"""What the log of an election and the log of some shards have in common."""

import logging

from aioleader._aio import log
from aioleader._core.errors import BackendError
from aioleader._runtime.base_driver import BaseDriver
from aioleader._runtime.observers import Observer
from aioleader._runtime.slowness import SlownessLog


class DriverLog(Observer):
    def __init__(self, driver: BaseDriver) -> None:
        self._name, self._slowness = driver.options.name, SlownessLog(driver.options)

    def _say(self, level: int, message: str, *args: object) -> None:
        log.log(level, f"%s: {message}", self._name, *args)

    def renewed(self, latency: float) -> None:
        self._say(logging.DEBUG, "renewed in %.0f ms", latency * 1000)

    def _causes_of_delay(
        self, error: BackendError | None, round_trip: float, loop_turn: float
    ) -> str:
        """What may explain a missed deadline, each in brackets."""
        causes = [error, *self._slowness.find(round_trip, loop_turn).values()]
        return "".join(f" ({cause})" for cause in causes if cause)
