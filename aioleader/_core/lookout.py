"""When a candidate reads the Lease, and when it stops trusting its watch: follower's rule 1."""

from math import inf

from aioleader._core.view import View

KEEP_WARM = 80.0
"""The API server closes a connection after 90 idle seconds. A follower reads before that, so
that its acquiring write needs no handshake, and meets no connection that has died unnoticed."""


class Lookout:
    def __init__(self, view: View, retry_period: float) -> None:
        self.rewatch_at = inf
        self._view = view
        self._retry_period = retry_period
        self._live = True
        self._last_read = -inf
        self._last_reply = inf

    @property
    def read_at(self) -> float:
        """When a candidate that holds nothing should read."""
        if not self._view.sightings:
            return -inf
        if not self._live:
            return self._last_read + self._retry_period
        # Half a duration without a renewal: the holder is gone, or the watch is. One read tells.
        quiet_at = self._view.changed_at + self._view.duration / 2
        held = self._view.record and self._view.record.spec.holder
        read_at = quiet_at if held and self._last_read < quiet_at else inf
        return min(read_at, self._last_reply + KEEP_WARM)

    def got_reply(self, now: float) -> None:
        self._last_reply = now

    def did_read(self, now: float) -> None:
        self._last_read = now

    def expect_event(self, now: float) -> None:
        """A reply showed a change that a working watch will deliver too."""
        if self._live:
            self.rewatch_at = min(self.rewatch_at, now + self._retry_period)

    def reset(self, *, live: bool = True) -> None:
        """The watch delivered, was replaced, or is known to be down."""
        self._live, self.rewatch_at = live, inf
