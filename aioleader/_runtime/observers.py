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

    They are called on the event loop, in the middle of the driver's step. So they must be quick,
    and one that raises crashes the election.
    """

    def run_began(self, driver: Driver[Any], stack: AsyncExitStack) -> None:
        """The backend is open and `driver` is about to start. `stack` closes when the run ends."""

    def stepped(self) -> None:
        """The driver has handled an event, so anything may have changed."""

    # The Lease that the replica holds: an election's Lease, or the seat of a member of some shards.

    def began(self, term: TermState) -> None:
        """The replica has acquired the Lease."""

    def ended(self, term: TermState, reason: LossReason) -> None:
        """The replica is giving the Lease up, or has lost it. Its work may still be cleaning up.
        This is called once for each term."""

    def lost(self, term: TermState, reason: LossReason) -> None:
        """The term has become invalid: right after `ended`, or during a voluntary cleanup."""

    def renewed(self, latency: float) -> None:
        """A renewal was confirmed, `latency` seconds after it was first sent."""

    def renewal_failed(self, error: BackendError) -> None:
        """A request that was to renew the Lease has failed."""

    def refused(self, error: BackendError) -> None:
        """The backend has refused this replica's requests for a whole renew deadline."""

    def overran(self) -> None:
        """Work was still running when the Lease expired."""

    def noticed(self, notice: m.Notice | m.UnitAction) -> None:
        """The state machine has reported something else, such as saved data that it restored."""

    # Units of work: the Lease's own term, and each term that lies within it.

    def unit_began(self, term: TermState) -> None:
        """The term of `term.unit` has begun."""

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        """The work of `term.unit` has been told to stop. This is called once for each term."""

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
        """A schedule has dropped slots that it missed, or abandoned one that has no tries left."""
