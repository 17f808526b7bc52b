"""Records on the Lease when this replica acquires it and gives it up, as Kubernetes Events."""

from typing import Any

from aioleader._core.record import Record
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState


class EventRecorder(Observer):
    """`began` and `ended` are the texts of the two Kubernetes Events, such as "became leader"."""

    def __init__(self, driver: Driver[Any], began: str, ended: str) -> None:
        self._driver, self._began, self._ended = driver, began, ended
        self._held: tuple[str, Record] | None = None

    def began(self, term: TermState) -> None:
        self._record_end()
        driver, machine = self._driver, self._driver.machine
        if record := machine.campaign.view.record:
            self._held = machine.lease_name, record
            how = ", on proof that the last holder had died" if term.lease.by_proof else ""
            driver.store.record_event(*self._held, f"{driver.identity} {self._began}{how}")

    def stepped(self) -> None:
        # The Kubernetes Event for giving up the Lease is sent only after the release, so that it
        # delays no handover.
        campaign = self._driver.machine.campaign
        if self._held and (campaign is None or campaign.holds_nothing):
            self._record_end()

    def _record_end(self) -> None:
        if self._held:
            self._driver.store.record_event(*self._held, f"{self._driver.identity} {self._ended}")
            self._held = None
