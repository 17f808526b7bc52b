"""The log lines about the Lease that a replica holds, which are the same for elections and shards:
failing requests, slowness, tools that interfere, and why a term was lost."""

import logging
from collections.abc import Mapping
from typing import Generic

from aioleader._core.errors import EXPLANATIONS, BackendError, LossReason
from aioleader._core.lease.interference import who_deletes, who_overwrites
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._features.slowness import SlownessLog
from aioleader._log import LogLimiter, log
from aioleader._runtime.driver import Driver, M
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState


class LeaseLog(Observer, Generic[M]):
    """A subclass supplies the nouns below, and adds the lines specific to elections or shards."""

    _group: str
    """What the replica takes part in, such as "the election"."""
    _lease: str
    """What the log calls the replica's Lease, such as "the Lease"."""
    _position: str
    """What the replica has while it holds the Lease, such as "leadership"."""
    _work: str
    _explanations: Mapping[LossReason, str] = EXPLANATIONS

    def __init__(self, driver: Driver[M]) -> None:
        self._driver, self._machine = driver, driver.machine
        self._slowness, self._failures = SlownessLog(driver.options), LogLimiter()
        # The errors that were last logged, so that each is logged only once.
        self._error: BackendError | None = None
        self._interference: BackendError | None = None
        # The Lease as last seen. It is kept after a deletion, to suggest who deleted it.
        self._last_record: Record | None = None

    def _say(self, level: int, message: str, *args: object) -> None:
        log.log(level, f"%s: {message}", self._driver.options.name, *args)

    @property
    def _record(self) -> Record | None:
        return self._machine.campaign.view.record if self._machine.campaign else None

    @property
    def _round_trip(self) -> float:
        """How long the last write took. One that was sent again after an error does not count,
        or each outage would end with a warning that the backend is slow."""
        campaign = self._machine.campaign
        return campaign.round_trip if campaign and not campaign.round_trip_had_failure else 0.0

    def renewed(self, latency: float) -> None:
        self._say(logging.DEBUG, "renewed in %.0f ms", latency * 1000)

    def refused(self, error: BackendError) -> None:
        self._say(logging.ERROR, "cannot take part in %s: %s", self._group, error)

    def lost(self, term: TermState, reason: LossReason) -> None:
        why, advice, record = self._explanations[reason], "", self._record
        if reason is LossReason.DEADLINE:
            slowness = self._slowness.find(self._round_trip, self._driver.loop_delay)
            causes = [self._driver.error, *slowness.values()]
            why += "".join(f" ({cause})" for cause in causes if cause)
        elif reason is LossReason.DELETED:
            advice = f". {who_deletes(self._last_record)}"
        elif reason is LossReason.OVERWRITTEN:
            why += f" (its holder is now '{printable(record.spec.holder or '')}')" if record else ""
            advice = f". {who_overwrites(record)}"
        message = "lost %s: %s; cancelling %s%s"
        self._say(logging.WARNING, message, self._position, why, self._work, advice)

    def stepped(self) -> None:
        driver, campaign = self._driver, self._machine.campaign
        self._last_record = self._record or self._last_record
        self._log_failures()
        self._slowness.warn(self._round_trip, driver.loop_delay)
        self._log_progress()
        if not driver.done.done():
            return
        if campaign is None or campaign.holds_nothing:
            self._say(logging.INFO, "left %s, holding nothing", self._group)
        else:
            message = "left without a confirmed release; %s will expire"
            self._say(logging.WARNING, message, self._lease)

    def _log_progress(self) -> None:
        """Called after each event that the state machine handles, such as a reply or a timer. A
        subclass logs here what has changed, such as who leads or why no shard can start."""

    def _log_failures(self) -> None:
        error, name = self._machine.error, self._driver.options.name
        if error and error is not self._error:
            self._failures.warn(error, "%s: backend request failed, retrying: %s", name, error)
        elif self._error and not error and self._failures.reset():
            self._say(logging.INFO, "the backend answers again")
        interference = self._driver.interference_error
        # The method `refused` logs interference that keeps the replica from taking part at all.
        if interference and interference is not self._interference and not interference.refused:
            self._say(logging.WARNING, "%s", interference)
        self._error, self._interference = error, interference
