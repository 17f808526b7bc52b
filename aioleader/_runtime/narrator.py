"""The log of one election: who leads, why this replica waits, and why a term ended."""

import logging

from aioleader._aio import log
from aioleader._core.campaign import Campaign, Role
from aioleader._core.errors import EXPLANATIONS, BackendError, LossReason
from aioleader._core.names import printable
from aioleader._runtime.term import Term


class Narrator:
    def __init__(self, name: str, identity: str, campaign: Campaign) -> None:
        self._name, self._identity, self._campaign = name, identity, campaign
        self._failing = False
        self._situation: object = None

    def _say(self, level: int, message: str, *args: object) -> None:
        log.log(level, f"%s: {message}", self._name, *args)

    def joined(self, place: str) -> None:
        self._say(logging.INFO, "campaigning as %s for %s", self._identity, place)

    def began(self, term: Term) -> None:
        self._say(logging.INFO, "leading as %s, with token %d", self._identity, term.token)

    def renewed(self, latency: float) -> None:
        self._say(logging.DEBUG, "renewed in %.0f ms", latency * 1000)

    def ended(self, reason: LossReason, *, lost: bool) -> None:
        why, record = EXPLANATIONS[reason], self._campaign.view.record
        if reason is LossReason.DEADLINE and self._campaign.error:
            why += f" ({self._campaign.error})"
        elif reason is LossReason.OVERWRITTEN and record:
            why += f" (its holder is now '{printable(record.spec.holder or '')}')"
        if lost:
            self._say(logging.WARNING, "lost leadership: %s; cancelling the work", why)
        else:
            self._say(logging.INFO, "stepping down: %s; the Lease is kept until work ends", why)

    def refused(self, error: BackendError) -> None:
        self._say(logging.ERROR, "cannot take part in the election: %s", error)

    def left(self) -> None:
        if self._campaign.settled:
            self._say(logging.INFO, "left the election, holding nothing")
        else:
            self._say(logging.WARNING, "left without a confirmed release; the Lease will expire")

    def follow(self, now: float) -> None:
        """Say what has changed since the last step."""
        campaign = self._campaign
        if self._failing != bool(campaign.error):
            self._failing = not self._failing
            if self._failing:
                self._say(logging.WARNING, "request failed, retrying: %s", campaign.error)
            else:
                self._say(logging.INFO, "the backend answers again")
        view = campaign.view
        if campaign.role is not Role.FOLLOWER or not view.sightings:
            self._situation = None
            return
        situation = (view.record.spec.holder if view.record else None, view.free_at > now)
        if situation != self._situation:
            self._situation = situation
            self._explain_wait(*situation, left=view.free_at - now)

    def _explain_wait(self, holder: str | None, held: bool, left: float) -> None:
        if holder == self._identity and self._campaign.shows_own_claim:
            return
        if holder and not held:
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
        elif held:
            self._say(
                logging.INFO,
                "waiting up to %.0f s: the Lease was deleted or emptied without a release, so its "
                "last holder may still be working",
                left,
            )
