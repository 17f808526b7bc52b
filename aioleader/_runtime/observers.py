"""How a running election tells others what happens."""

from aioleader._core.errors import BackendError, LossReason
from aioleader._runtime.term_state import TermState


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

    def stepped(self) -> None:
        """The driver has handled an event, so anything may have changed."""
