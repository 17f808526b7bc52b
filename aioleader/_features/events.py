"""Tells operators who leads, through the store: on Kubernetes, as Events."""

from aioleader._core.record import Record
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState


class EventRecorder(Observer):
    def __init__(self, driver: Driver) -> None:
        self._identity, self._store, self._campaign = driver.identity, driver.store, driver.campaign
        self._name = driver.options.name
        self._leading_on: Record | None = None

    def began(self, term: TermState) -> None:
        self._record_end()
        if record := self._campaign.view.record:
            self._leading_on = record
            how = ", on proof that the last holder had died" if term.by_proof else ""
            self._store.record_event(self._name, record, f"{self._identity} became leader{how}")

    def stepped(self) -> None:
        # An end is recorded only after the release, to keep it off the path of the handover.
        if self._leading_on and self._campaign.holds_nothing:
            self._record_end()

    def _record_end(self) -> None:
        if self._leading_on:
            self._store.record_event(
                self._name, self._leading_on, f"{self._identity} stopped leading"
            )
            self._leading_on = None
