"""How the driver tells others what happens."""

from aioleader._core.errors import BackendError, LossReason
from aioleader._runtime.report import Report
from aioleader._runtime.term import Term


class Observer:
    """Called on the loop, in the middle of the driver's step: be quick, and do not raise."""

    def began(self, term: Term) -> None:
        """A term began."""

    def ended(self, term: Term, reason: LossReason) -> None:
        """The process no longer leads. Its work may still be cleaning up."""

    def renewed(self, latency: float) -> None:
        """A renewal was confirmed, `latency` seconds after it was first sent."""

    def renewal_failed(self, error: BackendError) -> None:
        """A request that was to renew the Lease failed."""

    def overran(self) -> None:
        """Work was still running at the expiry."""

    def changed(self, report: Report) -> None:
        """The report differs from the last one."""
