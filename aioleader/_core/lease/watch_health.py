"""When a candidate reads the Lease despite its watch, and when it replaces the watch.

A watch can die without any error. So we check it against the changes that replies show. This is
rule 'follower 1' in docs/protocol.md.
"""

from math import inf

from aioleader._core.lease.view import View

IDLE_READ_PERIOD = 80.0
"""The API server closes a connection after 90 idle seconds. A follower reads before that, so
that its acquiring write needs no handshake, and meets no connection that has died unnoticed."""


class WatchHealth:
    def __init__(self, view: View, retry_period: float) -> None:
        self.rewatch_at = inf
        """When the watch counts as dead, unless it delivers something first."""
        self.poll_period = retry_period
        """The time between reads while there is no watch."""
        self.may_have_missed = False
        """Whether the watch opened late, so that only a read can show what it missed."""
        self._view = view
        self._retry_period = retry_period
        self._live = True
        self.last_read = -inf
        self.last_reply = inf

    @property
    def polling(self) -> bool:
        return not self._live

    @property
    def read_at(self) -> float:
        """When a follower should next read the Lease.

        Without a watch it polls. With one, it reads when the holder has been silent for half a
        duration, in case the watch has died, and often enough to keep its connection open.
        """
        view = self._view
        if not view.observations or self.may_have_missed:
            return -inf
        if not self._live:
            return self.last_read + self.poll_period
        silent_at = view.silent_at
        held = view.record and view.record.spec.holder
        read_at = silent_at if held and self.last_read < silent_at else inf
        again_at = max(self.last_read, view.changed_at) + view.duration
        if again_at < view.edit_ends_at:
            # An outside edit made the duration longer, perhaps by years. Keep reading once in each
            # unedited lease duration. Otherwise, if the watch has died, we would never see the edit
            # being undone.
            read_at = min(read_at, again_at)
        return min(read_at, self.last_reply + IDLE_READ_PERIOD)

    def expect_event(self, now: float) -> None:
        """A reply showed a change. If the watch does not deliver it soon, replace the watch."""
        if self._live:
            self.rewatch_at = min(self.rewatch_at, now + self._retry_period)

    def reset(self, *, live: bool = True) -> None:
        """Cancel any planned replacement of the watch.

        Called when the watch delivers an event, is replaced, breaks (`live=False`) or works again.
        """
        self._live, self.rewatch_at = live, inf
