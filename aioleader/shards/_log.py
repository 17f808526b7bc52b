"""The log lines that only shards have: the replica's own Lease (its seat), shards that start and
stop, and why none can start."""

import logging

from aioleader._core import messages as m
from aioleader._core.errors import EXPLANATIONS, VOLUNTARY, LossReason
from aioleader._core.names import printable, quoted
from aioleader._core.shards import messages as sm
from aioleader._core.shards.member import Member
from aioleader._core.shards.table import Unreadable
from aioleader._core.units import describe_units, of_unit
from aioleader._features.log import LeaseLog
from aioleader._log import LogLimiter
from aioleader._runtime.driver import Driver
from aioleader._runtime.terms.enforcer import stacks_of
from aioleader._runtime.terms.state import TermState
from aioleader.shards._waiting import UNTIL_MAJORITY, why_waiting


class ShardLog(LeaseLog[Member]):
    _group = "the shards"
    _lease = _position = "its own Lease (seat)"
    _work = "the work of all shards"
    _explanations = EXPLANATIONS | {
        LossReason.STOPPED: "this replica is stopping",
        LossReason.JOB_FAILED: "the process or its event loop is ending",
    }

    def __init__(self, driver: Driver[Member]) -> None:
        super().__init__(driver)
        # A clean-up tool may delete thousands of checkpoint Leases, and one warning will do.
        self._checkpoint_warnings = LogLimiter(period=60)
        # What was last logged, so that only changes are.
        self._waiting: str | None = None
        self._table_was_reset = False
        self._fence: sm.SeatFenced | None = None
        count, place = driver.machine.options.count, driver.store.place()
        self._say(logging.INFO, "sharing %d shards as %s, in %s", count, driver.identity, place)

    def began(self, term: TermState) -> None:
        self._say(
            logging.INFO,
            "joined the replicas that share the shards, with its own Lease (seat %d)",
            self._machine.seat,
        )

    def ended(self, term: TermState, reason: LossReason) -> None:
        if reason in VOLUNTARY:
            self._say(logging.INFO, "giving up all shards: %s", self._explanations[reason])

    def noticed(self, notice: object) -> None:
        match notice:
            case m.BeginUnits(units, token):
                self._say(logging.INFO, "starting %s, with token %d", describe_units(units), token)
            case m.EndUnits(units, LossReason.REMOVED):
                self._say(
                    logging.INFO, "stopping %s, which keys= no longer lists", describe_units(units)
                )
            case m.EndUnits(units, lost=False):
                self._say(logging.INFO, "giving up %s", describe_units(units))
            case m.EndUnits(units):
                message = "lost %s: the checkpoint Lease shows that another replica is the owner"
                self._say(logging.WARNING, message, describe_units(units))
            case m.UnitsStuck(units):
                self._say(
                    logging.WARNING,
                    "%s cannot %s, as work still runs after shutdown_grace\n%s",
                    describe_units(units),
                    "move" if isinstance(units[0], int) else "stop",
                    stacks_of(self._driver.terms.busy_within(units)),
                )
            case sm.SeatFenced() if notice != self._fence:  # Each retry reports it again.
                self._log_fence(notice)
            case sm.CheckpointsPutBack(unit, is_latest=True):
                message = (
                    "the checkpoint Lease of %s was deleted, restored or edited; this replica has "
                    "put its values back"
                )
                self._warn_once(message, unit)
            case sm.CheckpointsPutBack(unit):
                message = (
                    "the checkpoint Lease of %s was deleted, and its last owner has not put it "
                    "back; restored a copy of its values that may be out of date"
                )
                self._warn_once(message, unit)
            case sm.CheckFailed(None, error):
                self._warn_once("cannot list the checkpoint Leases: %s", error)
            case sm.CheckFailed(unit, error):
                message = "cannot check or put back the checkpoint Lease of %s: %s"
                self._warn_once(message, unit, error)
            case sm.SchedulesCarriedOver():
                self._log_carry_over(notice)

    def slow_checkpoint(self, term: TermState, waited: float) -> None:
        if self._checkpoint_warnings.allows("slow"):
            self._say(
                logging.WARNING,
                "the backend cannot keep up: a load or save%s waited %.0f s for its turn or its "
                "answer, and scheduled runs start that much late. Each run costs two writes, so "
                "save less often, lengthen the schedules, or add replicas",
                *(of_unit(term.unit), waited),
            )

    def _log_carry_over(self, notice: sm.SchedulesCarriedOver) -> None:
        shard, count = notice.shard, notice.from_count
        message = (
            "the schedules of %s go on from the progress that was saved when there were %d shards"
        )
        self._say(logging.INFO, message, shard, count)
        if notice.unfinished:
            message = (
                "the number of shards changed from %d when not all of them had finished the last "
                "slot of %s. For %s that slot counts as interrupted, so it may run "
                "again for keys that have had it. Any earlier slot that an old shard had yet to "
                "run is skipped"
            )
            self._warn_once(message, count, ", ".join(map(quoted, notice.unfinished)), shard)
        if notice.dropped_triggers:
            message = (
                "the number of shards changed from %d before a triggered run of %s had finished. "
                "That run is dropped, since no shard has the same keys now: trigger it again if "
                "it is needed"
            )
            self._warn_once(message, count, ", ".join(map(quoted, notice.dropped_triggers)))

    def _warn_once(self, message: str, *arguments: object) -> None:
        """Log a warning. Repeats within a minute, as for other shards, are logged as INFO."""
        level = logging.WARNING if self._checkpoint_warnings.allows(message) else logging.INFO
        self._say(level, message, *arguments)

    def _log_fence(self, fence: sm.SeatFenced) -> None:
        if fence.has_died:
            message = "there is proof that %s has died; freeing its Lease (seat %d) and its shards"
        else:
            message = "%s has stopped renewing; freeing its Lease (seat %d) and its shards"
        self._say(logging.INFO, message, printable(fence.holder), fence.seat)
        self._fence = fence

    def _log_progress(self) -> None:
        overview = self._machine.overview
        table_was_reset = bool(overview.table) and overview.unreadable is Unreadable.GARBLED
        if table_was_reset and not self._table_was_reset:
            message = "the Lease that assigns the shards was deleted or edited; putting it back"
            self._say(logging.WARNING, message)
        self._table_was_reset = table_was_reset
        waiting = why_waiting(self._machine, self._driver.clock.now())
        if waiting and waiting != self._waiting:
            # Standing by for a majority is part of every rollout that changes the count.
            level = logging.INFO if UNTIL_MAJORITY in waiting else logging.WARNING
            self._say(level, "starting no shard: %s", waiting)
        self._waiting = waiting
