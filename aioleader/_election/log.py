"""The log of one election: who leads, why this replica waits, and why a term ended."""

import logging
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import EXPLANATIONS, VOLUNTARY, BackendError, LossReason
from aioleader._core.lease.campaign import Role
from aioleader._core.lease.interference import who_deletes
from aioleader._core.names import printable
from aioleader._features.log import DriverLog
from aioleader._runtime.driver import Driver
from aioleader._runtime.terms.state import TermState

FAR_LONGER = 4
"""A wait of more than so many of our own durations is worth a warning."""


class ElectionLog(DriverLog):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self._identity, self._timing = driver.identity, driver.options.timing
        self._driver, self._campaign = driver, driver.campaign
        # What the log last said, so that it says only what has changed.
        self._failing = False
        self._wait: object = None
        self._vacancy_warning_at: float | None = None
        self._say(
            logging.INFO,
            "campaigning as %s for %s",
            driver.identity,
            driver.store.place(driver.options.name),
        )

    def began(self, term: TermState) -> None:
        self._say(logging.INFO, "leading as %s, with token %d", self._identity, term.token)

    def ended(self, term: TermState, reason: LossReason) -> None:
        if reason in VOLUNTARY:
            why, record = EXPLANATIONS[reason], self._campaign.view.record
            invitation = record.current_invitation if record else None
            if invitation and invitation.accepted_by:
                why += f" in favour of {printable(invitation.accepted_by)}"
            self._say(logging.INFO, "stepping down: %s; the Lease is kept until work ends", why)

    def lost(self, term: TermState, reason: LossReason) -> None:
        why, record = EXPLANATIONS[reason], self._campaign.view.record
        if reason is LossReason.DEADLINE:
            campaign, loop_turn = self._campaign, self._driver.loop_turn
            why += self._causes_of_delay(campaign.error, campaign.round_trip, loop_turn)
        elif reason is LossReason.OVERWRITTEN and record:
            why += f" (its holder is now '{printable(record.spec.holder or '')}')"
        advice = self._advice(reason, record)
        self._say(logging.WARNING, "lost leadership: %s; cancelling the work%s", why, advice)

    def refused(self, error: BackendError) -> None:
        self._say(logging.ERROR, "cannot take part in the election: %s", error)

    def saves_lost(self, lost: m.SavesLost) -> None:
        change = (
            lost.section.value,
            lost.had,
            f"now at {lost.has}" if lost.has else "gone or garbled",
        )
        if lost.kept:
            message = (
                "the Lease was deleted, replaced or edited: %s was at number %d, and is %s. "
                "This replica has a copy, and writes it back unless another does"
            )
        else:
            message = (
                "saved data was lost: %s was at number %d, and is %s. The Lease was deleted or "
                "edited, and another term began before the data was back. Work may be repeated, "
                "and scheduled runs missed"
            )
        self._say(logging.WARNING, message, *change)

    def saves_restored(self, restored: m.SavesRestored) -> None:
        message, copy = "restored %s at number %d", (restored.section.value, restored.sequence)
        if restored.was_holder:
            self._say(logging.INFO, message, *copy)
        else:
            message += ", which may be out of date: it is the last copy that this follower saw"
            self._say(logging.WARNING, message, *copy)

    def stepped(self) -> None:
        self._log_failures()
        self._slowness.warn(self._campaign.round_trip, self._driver.loop_turn)
        self._look_for_interference(self._campaign.view.record)
        self._log_wait()
        self._log_long_vacancy()
        if not self._driver.done.done():
            return
        if self._campaign.has_saves_to_restore:
            self._say(logging.WARNING, "left before it could restore the Lease's saved data")
        if self._campaign.holds_nothing:
            self._say(logging.INFO, "left the election, holding nothing")
        else:
            self._say(logging.WARNING, "left without a confirmed release; the Lease will expire")

    def _log_failures(self) -> None:
        error = self._campaign.error
        if error and not self._failing:
            self._say(logging.WARNING, "request failed, retrying: %s", error)
        elif self._failing and not error:
            self._say(logging.INFO, "the backend answers again")
        self._failing = bool(error)

    def _log_wait(self) -> None:
        view = self._campaign.view
        if self._campaign.role is not Role.FOLLOWER or not view.observations:
            self._wait = None
            return
        holder = view.record.spec.holder if view.record else None
        left = view.free_at - self._driver.clock.now()
        far_longer = left > FAR_LONGER * self._timing.lease_duration
        if (wait := (holder, left > 0, far_longer)) == self._wait:
            return
        self._wait = wait
        is_own = self._campaign.shows_own_term or self._driver.interference.is_own_write(
            view.record
        )
        if holder != self._identity or not is_own:
            self._explain_wait(holder, left)
        if far_longer:
            self._say(
                logging.WARNING,
                "the Lease may keep this replica waiting for %.0f s, far longer than its own "
                "lease_duration of %d s. If no holder chose that, put leaseDurationSeconds back; "
                "a restart forgets a long duration that the Lease no longer shows",
                left,
                self._timing.lease_duration,
            )

    def _log_long_vacancy(self) -> None:
        """Each deletion or edit starts the wait anew, so a run of them lets nobody lead."""
        view, now = self._campaign.view, self._driver.clock.now()
        if (
            not view.observations
            or view.free_at <= now
            or (view.record and view.record.spec.holder)
        ):
            self._vacancy_warning_at = None
        elif self._vacancy_warning_at is None:
            self._vacancy_warning_at = view.free_at + view.duration
        elif now >= self._vacancy_warning_at:
            self._vacancy_warning_at = inf
            self._say(
                logging.WARNING,
                "nobody can lead: the Lease keeps being deleted, replaced or emptied, and each "
                "time the wait for its last holder starts again. %s",
                who_deletes(self._last_record),
            )

    def _explain_wait(self, holder: str | None, left: float) -> None:
        if holder and left <= 0 and self._campaign.view.holder_has_died(self._driver.clock.now()):
            self._say(
                logging.INFO, "there is proof that %s has died; taking over", printable(holder)
            )
        elif holder and left <= 0 and self._campaign.acquire_at == inf:
            self._say(logging.INFO, "%s has stopped renewing", printable(holder))
        elif holder and left <= 0:
            self._say(logging.INFO, "%s has stopped renewing; taking over", printable(holder))
        elif holder == self._identity:
            self._say(
                logging.WARNING,
                "waiting: another process holds the Lease under this replica's identity, %s. "
                "Unless that was an earlier run, give each replica an identity of its own",
                holder,
            )
        elif holder:
            self._say(logging.INFO, "waiting: %s leads", printable(holder))
        elif left > 0:
            self._say(
                logging.INFO,
                "waiting up to %.0f s: the Lease was deleted or emptied without a release, so its "
                "last holder may still be working",
                left,
            )
