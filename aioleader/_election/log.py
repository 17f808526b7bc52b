"""The log lines that only an election has: who leads, and why this replica waits."""

import logging
from math import inf

from aioleader._core import messages as m
from aioleader._core.election import ElectionMachine
from aioleader._core.errors import EXPLANATIONS, VOLUNTARY, LossReason
from aioleader._core.lease.campaign import Role
from aioleader._core.lease.interference import who_deletes
from aioleader._core.names import printable
from aioleader._features.eligibility import Eligibility
from aioleader._features.log import LeaseLog
from aioleader._runtime.driver import Driver
from aioleader._runtime.terms.state import TermState

FAR_LONGER = 4
"""A wait of more than this many of our own lease durations is logged as a warning."""


class ElectionLog(LeaseLog[ElectionMachine]):
    _group, _lease, _position, _work = "the election", "the Lease", "leadership", "the work"

    def __init__(
        self, driver: Driver[ElectionMachine], eligibility: Eligibility | None, *, quiet: bool
    ) -> None:
        """With `quiet`, what would be logged at INFO is logged at DEBUG."""
        super().__init__(driver)
        self._quiet = quiet
        self._identity, self._timing = driver.identity, driver.options.timing
        self._campaign, self._eligibility = driver.machine.campaign, eligibility
        # What was last logged, so that only changes are.
        self._wait: object = None
        self._warn_of_resets_at: float | None = None
        self._warned_of_ineligibility = False
        place = driver.store.place(driver.options.name)
        self._say(logging.INFO, "campaigning as %s for %s", driver.identity, place)

    def _say(self, level: int, message: str, *args: object) -> None:
        is_routine = self._quiet and level == logging.INFO
        super()._say(logging.DEBUG if is_routine else level, message, *args)

    def began(self, term: TermState) -> None:
        self._say(logging.INFO, "leading as %s, with token %d", self._identity, term.token)

    def ended(self, term: TermState, reason: LossReason) -> None:
        if reason in VOLUNTARY:
            why, record = EXPLANATIONS[reason], self._record
            invitation = record.current_invitation if record else None
            if invitation and invitation.accepted_by:
                why += f" in favour of {printable(invitation.accepted_by)}"
            self._say(logging.INFO, "stepping down: %s; the Lease is kept until work ends", why)

    def noticed(self, notice: object) -> None:
        match notice:
            case m.SavesLost(section, had, has, kept):
                now = f"now at {has}" if has else "gone or garbled"
                if kept:
                    message = (
                        "the Lease was deleted, replaced or edited: %s was at save number %d, "
                        "and is %s. This replica has a copy, and writes it back unless another "
                        "replica does"
                    )
                else:
                    message = (
                        "saved data was lost: %s was at save number %d, and is %s. The Lease was "
                        "deleted or edited, and another term began before the data was back. "
                        "Work may be repeated, and scheduled runs missed"
                    )
                self._say(logging.WARNING, message, section.value, had, now)
            case m.SavesRestored(section, sequence, was_holder=True):
                self._say(logging.INFO, "restored %s at save number %d", section.value, sequence)
            case m.SavesRestored(section, sequence):
                message = (
                    "restored %s at save number %d, which may be out of date: it is the last "
                    "copy that this follower saw"
                )
                self._say(logging.WARNING, message, section.value, sequence)

    def _log_progress(self) -> None:
        self._log_wait()
        self._log_repeated_resets()
        self._log_if_nobody_is_eligible()
        if self._driver.done.done() and self._campaign.has_saves_to_restore:
            self._say(
                logging.WARNING, "this replica left before it could restore the Lease's saved data"
            )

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
        interference = self._driver.interference
        is_own = self._campaign.shows_own_term or interference.is_own_write(view.record)
        if holder != self._identity or not is_own:
            self._explain_wait(holder, left)
        if far_longer:
            self._say(
                logging.WARNING,
                "the Lease may keep this replica waiting for %.0f s, far longer than its own "
                "lease_duration of %d s. If no holder chose that, put leaseDurationSeconds back. "
                "If the wait goes on after that, restart this replica, which still remembers the "
                "long duration",
                left,
                self._timing.lease_duration,
            )

    def _explain_wait(self, holder: str | None, left: float) -> None:
        """`left` is the number of seconds until the Lease counts as free."""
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
                "Unless that is this replica from before a restart, give each replica an "
                "identity of its own",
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

    def _log_repeated_resets(self) -> None:
        """After the Lease is deleted or emptied, replicas wait a lease duration for its last
        holder. Each further deletion starts that wait again. Warn once the wait has lasted two
        lease durations."""
        view = self._campaign.view
        is_held = view.record and view.record.spec.holder
        if is_held or not view.observations or view.free_at <= (now := self._driver.clock.now()):
            self._warn_of_resets_at = None
        elif self._warn_of_resets_at is None:
            self._warn_of_resets_at = view.free_at + view.duration
        elif now >= self._warn_of_resets_at:
            self._warn_of_resets_at = inf
            self._say(
                logging.WARNING,
                "nobody can lead: the Lease keeps being deleted, replaced or emptied, and each "
                "time the wait for its last holder starts again. %s",
                who_deletes(self._last_record),
            )

    def _log_if_nobody_is_eligible(self) -> None:
        """An eligible replica of any rank takes a free Lease within two retry periods. If it is
        still free after that, every replica's `eligible` check is probably saying no."""
        if self._eligibility is None:
            return
        free_for = self._campaign.vacant_for(self._driver.clock.now())
        is_stuck = self._eligibility.answer is False and free_for >= 2 * self._eligibility.period
        if is_stuck and not self._warned_of_ineligibility:
            message = "nobody leads, and this replica is not eligible: %s"
            self._say(logging.WARNING, message, self._eligibility.why_not)
        self._warned_of_ineligibility = is_stuck
