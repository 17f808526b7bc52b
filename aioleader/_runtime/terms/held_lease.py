"""For how long this replica holds its Lease. All terms under that Lease share these times."""

import os
import threading

from aioleader._core import messages as m
from aioleader._runtime.clock import Clock


class HeldLease:
    """A Lease's deadlines, from its acquisition to its release or loss. Any thread may read them.

    A renewal changes only this object, so it costs the same for one term as for thousands.
    """

    def __init__(self, name: str, begin: m.Begin, clock: Clock) -> None:
        self.name = name
        """`NAMESPACE/NAME` of the `Election` or the `Shards`."""
        self.clock, self.by_proof = clock, begin.by_proof
        self.deadline = begin.deadline
        """When the terms stop being valid, on `clock`."""
        self.expiry = begin.expiry
        """When another replica may take over, on `clock`."""
        self.lapsed = False
        """Set by whoever first finds that the deadline has passed. Without it, a renewal that is
        confirmed just afterwards could make a term valid again that some thread saw as invalid."""
        self.loop_thread = threading.get_ident()
        self._pid = os.getpid()

    @property
    def remaining(self) -> float:
        left = self.deadline - self.clock.now()
        # A forked child would not hear of a release, so for it the Lease is never held.
        if left <= 0 or os.getpid() != self._pid:
            self.lapsed = True
        return 0.0 if self.lapsed else left

    @property
    def expired(self) -> bool:
        return self.clock.now() >= self.expiry

    def before_expiry(self, share: float) -> float:
        """A time between the deadline (`share` is 1) and the expiry (`share` is 0)."""
        return self.expiry - (self.expiry - self.deadline) * share
