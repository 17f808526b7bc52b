"""The log of one replica's shards: its seat, what it starts and stops, and why it waits."""

import logging
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import EXPLANATIONS, VOLUNTARY, BackendError, LossReason
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.shards import messages as sm
from aioleader._core.shards.masks import describe, mask_of
from aioleader._core.shards.table import Unreadable
from aioleader._features.log import DriverLog
from aioleader._log import LogLimiter
from aioleader._runtime.terms.state import TermState
from aioleader.shards._driver import ShardDriver
from aioleader.shards._terms import stacks_of
from aioleader.shards._waiting import why_waiting

SEAT_EXPLANATIONS = EXPLANATIONS | {
    LossReason.STOPPED: "this replica is stopping",
    LossReason.JOB_FAILED: "the process or its event loop is ending",
}


class ShardLog(DriverLog):
    def __init__(self, driver: ShardDriver) -> None:
        super().__init__(driver)
        self._driver, self._member = driver, driver.member
        self._failures = LogLimiter()
        # What the log last said, so that it says only what has changed.
        self._error: object = None
        self._waiting: str | None = None
        self._table_is_wiped = False
        self._fence: sm.SeatFenced | None = None
        self._warned_at: dict[type, float] = {}
        count, place = self._member.options.count, driver.store.place()
        self._say(logging.INFO, "sharing %d shards as %s, in %s", count, driver.identity, place)

    @property
    def _round_trip(self) -> float:
        return self._member.campaign.round_trip if self._member.campaign else 0.0

    @property
    def _seat_record(self) -> Record | None:
        return self._member.campaign.view.record if self._member.campaign else None

    def began(self, term: TermState) -> None:
        self._say(logging.INFO, "a member, on seat %d", self._member.seat)

    def ended(self, term: TermState, reason: LossReason) -> None:
        if reason in VOLUNTARY:
            self._say(logging.INFO, "giving up all shards: %s", SEAT_EXPLANATIONS[reason])

    def lost(self, term: TermState, reason: LossReason) -> None:
        why = SEAT_EXPLANATIONS[reason]
        if reason is LossReason.DEADLINE:
            error, loop_turn = self._member.error, self._driver.loop_turn
            why += self._causes_of_delay(error, self._round_trip, loop_turn)
        message = "lost its seat: %s; cancelling the work of all shards%s"
        self._say(logging.WARNING, message, why, self._advice(reason, self._seat_record))

    def refused(self, error: BackendError) -> None:
        self._say(logging.ERROR, "cannot take part in the shards: %s", error)

    def shards_changed(self, notice: m.ShardNotice | m.UnitAction) -> None:
        match notice:
            case m.BeginUnits(units, token):
                self._say(
                    logging.INFO,
                    "starting shards %s, with token %d",
                    describe(mask_of(units)),
                    token,
                )
            case m.EndUnits(units, lost=False):
                self._say(logging.INFO, "giving up shards %s", describe(mask_of(units)))
            case m.EndUnits(units):
                message = "lost shard %s: its checkpoint Lease shows a later owner"
                self._say(logging.WARNING, message, describe(mask_of(units)))
            case m.UnitsStuck(units):
                terms = self._driver.shard_terms.items()
                self._say(
                    logging.WARNING,
                    "shards %s cannot move, as their work still runs after shutdown_grace\n%s",
                    describe(mask_of(units)),
                    stacks_of({shard: term.work for shard, term in terms if shard in units}),
                )
            case sm.SeatFenced() if notice != self._fence:
                self._log_fence(notice)
            case sm.CheckpointsPutBack((shard, count), is_latest=True):
                message = (
                    "the checkpoint Lease of shard %d of %d was deleted, restored or edited; put "
                    "its values back"
                )
                self._say(self._level_of(notice), message, shard, count)
            case sm.CheckpointsPutBack((shard, count)):
                message = (
                    "the checkpoint Lease of shard %d of %d was deleted, and its last owner has "
                    "not put it back; restored a copy that may be out of date"
                )
                self._say(logging.WARNING, message, shard, count)
            case sm.CheckFailed(None, error):
                self._say(self._level_of(notice), "cannot list the checkpoint Leases: %s", error)
            case sm.CheckFailed((shard, count), error):
                message = "cannot check or put back the checkpoint Lease of shard %d of %d: %s"
                self._say(self._level_of(notice), message, shard, count, error)

    def _level_of(self, notice: m.ShardNotice) -> int:
        """One warning a minute for each kind, since a clean-up may strike thousands of shards."""
        now, kind = self._driver.clock.now(), type(notice)
        if now < self._warned_at.get(kind, -inf) + 60:
            return logging.INFO
        self._warned_at[kind] = now
        return logging.WARNING

    def stepped(self) -> None:
        self._log_failures()
        self._look_for_interference(self._seat_record)
        self._slowness.warn(self._round_trip, self._driver.loop_turn)
        overview = self._member.overview
        table_is_wiped = bool(overview.table) and overview.unreadable is Unreadable.GARBLED
        if table_is_wiped and not self._table_is_wiped:
            self._say(logging.WARNING, "the table was deleted or edited; putting it back")
        self._table_is_wiped = table_is_wiped
        waiting = why_waiting(self._member, self._driver.clock.now())
        if waiting and waiting != self._waiting:
            self._say(logging.WARNING, "starting no shard: %s", waiting)
        self._waiting = waiting
        if self._driver.done.done():
            campaign = self._member.campaign
            if campaign is None or campaign.holds_nothing:
                self._say(logging.INFO, "left the shards, holding nothing")
            else:
                self._say(logging.WARNING, "left without a confirmed release; the seat will expire")

    def _log_fence(self, fence: sm.SeatFenced) -> None:
        if fence.has_died:
            message = "there is proof that %s has died; freeing seat %d and its shards"
        else:
            message = "%s has stopped renewing; freeing seat %d and its shards"
        self._say(logging.INFO, message, printable(fence.holder), fence.seat)
        self._fence = fence

    def _log_failures(self) -> None:
        error, name = self._member.error, self._driver.options.name
        if error and error is not self._error:
            self._failures.warn(error, "%s: request failed, retrying: %s", name, error)
        elif not error and self._failures.reset():
            self._say(logging.INFO, "the backend answers again")
        self._error = error
