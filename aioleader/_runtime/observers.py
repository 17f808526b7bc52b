"""How the runtime reports what happens to features, metrics and components."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioleader._core import messages as m
    from aioleader._core.errors import BackendError, LossReason
    from aioleader._features.jobs import Job
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.terms.state import TermState


class Observer:
    """Hooks that do nothing until a subclass overrides them.

    They are called on the event loop, while the state machine handles an event. So they must be
    quick, and one that raises crashes the election.
    """

    def run_began(self, driver: Driver[Any], stack: AsyncExitStack) -> None:
        """Called each time the replica starts to take part, as on entering `running()`: the backend
        is open, and the state machine has had no event yet. `stack` closes when the replica
        leaves."""

    def stepped(self) -> None:
        """Called after the state machine has handled an event, such as a reply or a timer."""

    # The Lease that the replica holds: an election's Lease, or with `Shards` its own (its seat).

    def began(self, term: TermState) -> None:
        """The replica has acquired the Lease."""

    def ended(self, term: TermState, reason: LossReason) -> None:
        """The replica is giving the Lease up, or has lost it. Its work may still be cleaning up.
        This is called once for each term."""

    def lost(self, term: TermState, reason: LossReason) -> None:
        """The Lease was lost, so the term is invalid. This is called right after `ended`, or later
        if the replica was giving the Lease up and lost it while its work was still cleaning up."""

    def renewed(self, latency: float) -> None:
        """A renewal was confirmed, `latency` seconds after it was first sent."""

    def renewal_failed(self, error: BackendError) -> None:
        """A request that was to renew the Lease has failed."""

    def refused(self, error: BackendError) -> None:
        """The backend has refused this replica's requests for a whole renew deadline."""

    def overran(self) -> None:
        """Work was still running when the Lease expired."""

    def noticed(self, notice: m.Notice | m.UnitAction) -> None:
        """Called for news that has no hook of its own, as when saved data has been restored."""

    # These cover every term: the Lease's own, and that of each shard and key.

    def unit_began(self, term: TermState) -> None:
        """A term has begun. `term.unit` is its shard or key, or `None` for the Lease's own term."""

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        """Called once for each term of a Lease, shard or key, when its work is told to stop."""

    def units_finished(self, units: Sequence[m.Unit]) -> None:
        """The work of these shards or keys has ended, so each may begin a new term."""

    def slow_checkpoint(self, term: TermState, waited: float) -> None:
        """A load or a save has succeeded, but only after more than half a renew deadline."""

    # Jobs and schedules.

    def job_changed(self, job: Job) -> None:
        """A job or a schedule was added, or its report has changed."""

    def job_failed(self, name: str) -> None:
        """A job or a scheduled run has raised."""

    def runs_dropped(self, name: str, count: int, *, abandoned: bool) -> None:
        """A schedule has skipped `count` runs that it missed, or, with `abandoned`, has given up a
        run that has no tries left."""
