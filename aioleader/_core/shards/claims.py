"""The shards that a member claims in its seat, and which of them run (shards 2 to 4, and 9).

            claim confirmed        listed, and no other claim          told to stop
    wanted -----------------> waiting ----------------------> running ------------> stopping
                                 |                                                     |
                                 +---- no longer wanted ----> dropped <-- ended <------+
                                                                           work ended

Each member first writes its claim, and only then lists the other seats. So if two claim the same
shard, at least one sees the other's claim, and does not start.
"""

from collections import deque
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.shards.masks import shards_in


class Claims:
    """Every set of shards here is a mask; see `masks.py`."""

    def __init__(self, grace: float) -> None:
        self.running = 0
        self.stopping = 0
        self.stuck = 0
        """The shards in `stopping` whose shutdown grace is over."""
        self.version = 0
        """The version of the last write of the seat that added a shard to the claim."""
        self._grace = grace
        self._asked = 0  # What the next write of the seat claims.
        self._confirmed = 0  # What its last confirmed write claimed.
        # Claimed shards that have not started, by the version of the write that first claimed them.
        self._waiting: dict[int, int] = {}
        # Shards whose work has ended. They run again only under a new claim, with a higher token.
        self._ended = 0
        self._listed_after = 0  # The version of the last claim after which we have listed.
        self._graces: deque[tuple[float, int]] = deque()

    @property
    def waits(self) -> bool:
        return bool(self._waiting)

    @property
    def needs_list(self) -> bool:
        return max(self._waiting, default=0) > self._listed_after

    @property
    def wake_at(self) -> float:
        return self._graces[0][0] if self._graces else inf

    def on_confirmed(self, mask: int, version: int) -> None:
        """A write of the seat that claims `mask` was stored at `version`."""
        if new := mask & ~self._confirmed:
            self._waiting[version], self.version = new, version
        self._confirmed = mask
        self._ended &= mask
        self._keep_waiting(mask)

    def on_listed(self, after_claim: int) -> None:
        self._listed_after = max(self._listed_after, after_claim)

    def on_ended(self, mask: int) -> None:
        ended = mask & (self.running | self.stopping)
        self._ended |= ended
        self.running &= ~ended
        self.stopping &= ~ended
        self.stuck &= ~ended
        self._graces = deque((at, left) for at, each in self._graces if (left := each & ~ended))

    def stop(self, mask: int, now: float) -> int:
        """Begin the grace of those shards in `mask` that are running, and return them."""
        if stopped := mask & self.running:
            self.running &= ~stopped
            self.stopping |= stopped
            self._graces.append((now + self._grace, stopped))
        return stopped

    def stop_unwanted(self, wanted: int, now: float) -> list[m.Action]:
        """Stop the shards that are no longer `wanted`, and report those whose grace is over."""
        actions: list[m.Action] = []
        if moved := self.stop(~wanted, now):
            actions.append(m.EndUnits(shards_in(moved), LossReason.MOVED, lost=False))
        while self.wake_at <= now:
            _, overdue = self._graces.popleft()
            self.stuck |= overdue
            actions.append(m.UnitsStuck(shards_in(overdue)))
        return actions

    def start(self, wanted: int, taken: int) -> list[m.BeginUnits]:
        """Start each wanted shard whose claim is confirmed, and was followed by a list (shard 3).

        `taken` has the shards on which another member may be working. A shard that is missing from
        `_asked` does not start either, since a write in flight may be dropping its claim.
        """
        actions = []
        for version, waiting in list(self._waiting.items()):
            ready = (
                waiting
                & wanted
                # Safety rule (shard 3): no-start-on-claim-being-dropped
                & self._asked
                # Safety rule (shard 3): no-start-on-shard-claimed-by-another
                & ~taken
            )
            if (
                ready
                # Safety rule (shard 3): no-start-before-list
                and version <= self._listed_after
            ):
                self.running |= ready
                self._keep_waiting(~ready)
                actions.append(m.BeginUnits(shards_in(ready), token=version))
        return actions

    def next_claim(self, wanted: int, unchecked: int, after_reset: bool) -> int | None:
        """The mask of the shards to claim from now on, or `None` if it stays as it is.

        The shards in `unchecked` stay claimed until their checkpoint Leases have been checked
        (shard 12). After a reset of the seats those claims are gone, so we make them again, in
        case the write-backs take longer than the other members wait.

        One change is in flight at a time. Else a shard could be dropped and claimed again, and the
        confirmation of the old claim be taken for that of the new one.
        """
        mask = (
            (wanted & ~self._ended)
            | self.running
            # Safety rule (shard 4): claim-stays-until-work-ends
            | self.stopping
        )
        # Safety rule (shard 12): claim-stays-until-checkpoints-are-checked
        # Safety rule (shard 12): unchecked-shard-is-reclaimed-after-reset
        mask |= unchecked if after_reset else unchecked & self._asked
        # Safety rule (shard 4): one-change-of-claims-in-flight
        if self._asked != self._confirmed or mask == self._asked:
            return None
        self._asked = mask
        return mask

    def _keep_waiting(self, mask: int) -> None:
        self._waiting = {at: kept for at, each in self._waiting.items() if (kept := each & mask)}
