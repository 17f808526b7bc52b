"""Follows the processes that a machine waits for, and tells it of each proven death."""

from functools import partial

from aioleader._core import messages as m
from aioleader._core.proofs import Following, Proofs
from aioleader._core.record import ProcessId
from aioleader._runtime.base_driver import BaseDriver
from aioleader._runtime.observers import Observer


class FastFailover(Observer):
    def __init__(self, driver: BaseDriver, proofs: Proofs) -> None:
        self._driver, self._proofs = driver, proofs
        self._following: dict[ProcessId, Following] = {}
        self._own: ProcessId | None = None

    def stepped(self) -> None:
        driver, machine, now = self._driver, self._driver.machine, self._driver.clock.now()
        if self._proofs.own != self._own:  # The first step only reads, so this is in time.
            self._own = self._proofs.own
            driver.feed(m.OwnProcess(self._own))
        wanted = [] if driver.done.done() else machine.processes_to_follow(now)
        for process in self._following.keys() - wanted:
            self._following.pop(process).close()
        for process in wanted - self._following.keys():
            on_death = partial(driver.feed, m.Died(process))
            self._following[process] = self._proofs.follow(process, on_death)
        # A silent holder with no proof: the connection that was to bring it may have died.
        if silence := machine.silence(now):
            for following in self._following.values():
                following.refresh(silence)
