"""How a running election tells others what happens."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aioleader._core import messages as m
    from aioleader._core.errors import BackendError, LossReason
    from aioleader._features.reports import JobReport
    from aioleader._runtime.terms.state import TermState


class Observer:
    """Called on the loop, in the middle of the driver's step: be quick, and do not raise."""

    def began(self, term: TermState) -> None:
        """A term began."""

    def ended(self, term: TermState, reason: LossReason) -> None:
        """The process no longer leads, though its work may still clean up. Once for each term."""

    def lost(self, term: TermState, reason: LossReason) -> None:
        """The term became invalid: right after `ended`, or during a voluntary cleanup."""

    def renewed(self, latency: float) -> None:
        """A renewal was confirmed, `latency` seconds after it was first sent."""

    def renewal_failed(self, error: BackendError) -> None:
        """A request that was to renew the Lease failed."""

    def refused(self, error: BackendError) -> None:
        """The backend has refused this candidate for a whole renew deadline."""

    def overran(self) -> None:
        """Work was still running at the expiry."""

    def saves_lost(self, lost: m.SavesLost) -> None:
        """Saved data vanished from the Lease, or an older copy took its place."""

    def saves_restored(self, restored: m.SavesRestored) -> None:
        """This candidate has written its copy of some saved data back."""

    def invite_answered(self, settled: m.InviteAnswered) -> None:
        """A `resign(to=)` has its answer."""

    def job_changed(self, name: str, report: JobReport) -> None:
        """A job or a schedule was added, or its report has changed."""

    def job_failed(self, name: str) -> None:
        """A job or a scheduled run raised."""

    def runs_dropped(self, name: str, count: int, *, abandoned: bool) -> None:
        """A schedule dropped slots that it had missed, or abandoned one with no tries left."""

    def shards_changed(self, notice: m.ShardNotice | m.UnitAction) -> None:
        """Something has happened to shards or a seat. For them, the term above is the seat's."""

    def shard_ended(self, reason: LossReason) -> None:
        """The work of one shard was told to stop, whether by itself or with the seat."""

    def stepped(self) -> None:
        """The driver has handled an event, so anything may have changed."""
