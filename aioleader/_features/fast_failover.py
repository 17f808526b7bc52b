"""Follows the processes that a machine waits for, and tells it of each proven death."""

from functools import partial

from aioleader._aio import log
from aioleader._core import messages as m
from aioleader._core.lease.view import View
from aioleader._core.names import printable
from aioleader._core.proofs import Following, Proofs
from aioleader._core.record import ProcessId
from aioleader._runtime.base_driver import BaseDriver
from aioleader._runtime.observers import Observer


class FastFailover(Observer):
    def __init__(self, driver: BaseDriver, proofs: Proofs) -> None:
        self._driver, self._proofs = driver, proofs
        self._following: dict[ProcessId, Following] = {}
        self._own: ProcessId | None = None
        self._explained: list[View] = []
        """The Leases whose present silence has been logged."""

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
        if silent := machine.silent_views(now):
            for following in self._following.values():
                following.refresh(max(view.duration for view in silent) / 2)
        for view in silent:
            if view not in self._explained and view.free_at > now and not driver.done.done():
                self._explain_wait(view, now)
        self._explained = silent

    def _explain_wait(self, view: View, now: float) -> None:
        """Say why a holder that has stopped renewing is still waited for."""
        record = view.record
        if not record or not record.spec.holder:
            return
        process = record.holders_process
        if (record.spec.holder, process) == (self._driver.identity, self._own):
            return  # Our own renewals are failing, which the election reports.
        if process is None:
            cause = "it runs without fast failover, or its own log says why that cannot work there"
        elif process == self._own:
            cause = "it ran in this container, and only the end of a whole container is proof"
        elif process in self._following:
            cause = self._following[process].why_no_proof()
        elif process in view.awaited_processes(now):
            return  # A member of some shards follows only a few seats. Another member explains.
        else:
            cause = "it has died, but the Lease was edited or an earlier holder may still work"
        log.warning(
            "%s: %s has been silent for %.1f s, and fast failover cannot shorten the wait: %s",
            self._driver.options.name,
            printable(record.spec.holder),
            now - view.changed_at,
            cause,
        )
