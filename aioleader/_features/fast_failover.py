"""Watches the processes whose Leases this replica is waiting for, and reports each proven death to
the state machine, which can then take over before the Lease expires."""

from functools import partial

from aioleader._core import messages as m
from aioleader._core.lease.view import View
from aioleader._core.names import printable
from aioleader._core.proofs import Following, Proofs
from aioleader._core.record import ProcessId
from aioleader._log import log
from aioleader._runtime.driver import DrivenMachine, Driver
from aioleader._runtime.observers import Observer


class FastFailover(Observer):
    def __init__(self, driver: Driver[DrivenMachine], proofs: Proofs) -> None:
        self._driver, self._proofs = driver, proofs
        self._following: dict[ProcessId, Following] = {}
        self._own: ProcessId | None = None
        self._explained: list[View] = []
        """The Leases for which the log has said why their silent holder is still waited for."""

    def stepped(self) -> None:
        driver, machine, now = self._driver, self._driver.machine, self._driver.clock.now()
        if self._proofs.own != self._own:
            # Each write names our process, so that others can watch it. The state machine starts
            # with a read, so it learns the name before its first write.
            self._own = self._proofs.own
            driver.feed(m.OwnProcess(self._own))
        wanted = [] if driver.done.done() else machine.processes_to_follow(now)
        for process in self._following.keys() - wanted:
            self._following.pop(process).close()
        for process in wanted - self._following.keys():
            on_death = partial(driver.feed, m.Died(process))
            self._following[process] = self._proofs.follow(process, on_death)
        if silent := machine.silent_views(now):
            # A holder has stopped renewing, and no proof of its death has come. Our watch of its
            # pod may have broken without an error, so reconnect the watch if it has been silent
            # too.
            for following in self._following.values():
                following.refresh(max(view.duration for view in silent) / 2)
        for view in silent:
            if view not in self._explained and view.free_at > now and not driver.done.done():
                self._explain_wait(view, now)
        self._explained = silent

    def _explain_wait(self, view: View, now: float) -> None:
        """Log why this replica still waits for a holder that has stopped renewing."""
        record = view.record
        if not record or not record.spec.holder:
            return
        process = record.holders_process
        if (record.spec.holder, process) == (self._driver.identity, self._own):
            return  # This replica is the holder, and its failing renewals are logged elsewhere.
        if process is None:
            cause = (
                "it runs without fast failover, or fast failover cannot work where it runs (see "
                "its log)"
            )
        elif process == self._own:
            cause = "it ran in this container, and only the end of a whole container is proof"
        elif process in self._following:
            cause = self._following[process].why_no_proof()
        elif process in view.awaited_processes(now):
            # Each `Shards` replica watches only a few others. The replicas that watch this holder
            # log the wait.
            return
        else:
            cause = "it has died, but the Lease was edited or an earlier holder may still work"
        log.warning(
            "%s: %s has been silent for %.1f s, and fast failover cannot shorten the wait: %s",
            self._driver.options.name,
            printable(record.spec.holder),
            now - view.changed_at,
            cause,
        )
