"""One seat term's claims on shards, and which of them run (shards 2 to 4, and 9).

            claim confirmed        listed, and no rival's claim        told to stop
    wanted -----------------> waiting ----------------------> running ------------> stopping
                                 |                                                     |
                                 +---- no longer wanted ----> dropped <-- spent <------+
                                                                           work ended

Each side first writes its claim, and only then looks at the others'. So of two that claim the same
shard, at least one sees the other, and does not start.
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
        """Those of `stopping` whose grace is over."""
        self.version = 0
        """Of the last write that claimed a further shard."""
        self._grace = grace
        self._asked = 0  # What the seat's campaign was last told to claim.
        self._confirmed = 0
        self._waiting: dict[int, int] = {}  # By the version of the write that first claimed them.
        self._spent = 0  # They run again only under a new claim, which gives a higher token.
        self._listed_after = 0  # The last claim whose confirmation a list has followed.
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
        if new := mask & ~self._confirmed:
            self._waiting[version], self.version = new, version
        self._confirmed = mask
        self._spent &= mask
        self._keep_waiting(mask)

    def on_listed(self, after_claim: int) -> None:
        self._listed_after = max(self._listed_after, after_claim)

    def on_ended(self, mask: int) -> None:
        ended = mask & (self.running | self.stopping)
        self._spent |= ended
        self.running &= ~ended
        self.stopping &= ~ended
        self.stuck &= ~ended
        self._graces = deque((at, left) for at, each in self._graces if (left := each & ~ended))

    def stop(self, mask: int, now: float) -> int:
        """Returns those of `mask` that were running. Their grace counts from `now`."""
        if stopped := mask & self.running:
            self.running &= ~stopped
            self.stopping |= stopped
            self._graces.append((now + self._grace, stopped))
        return stopped

    def stop_unwanted(self, wanted: int, now: float) -> list[m.Action]:
        actions: list[m.Action] = []
        if moved := self.stop(~wanted, now):
            actions.append(m.EndUnits(shards_in(moved), LossReason.MOVED, lost=False))
        while self.wake_at <= now:  # Shard 9.
            _, overdue = self._graces.popleft()
            self.stuck |= overdue
            actions.append(m.UnitsStuck(shards_in(overdue)))
        return actions

    def start(self, wanted: int, taken: int) -> list[m.BeginUnits]:
        """Others may be working on `taken`."""
        actions = []
        for version, waiting in list(self._waiting.items()):
            # Shard 3. One that is left out of `_asked` may be unclaimed by a write in flight.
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

    def next_claim(self, wanted: int, unchecked: int, after_wipe: bool) -> int | None:
        """What to claim from now on, if that is new.

        Shard 12: the claims on `unchecked` stay. A wipe has removed them, so they are then made
        anew, in case the write-backs take longer than everyone waits.

        One change is in flight at a time. Else a shard could be dropped and claimed again, and the
        confirmation of the old claim be taken for that of the new one.
        """
        mask = (
            (wanted & ~self._spent)
            | self.running
            # Safety rule (shard 4): claim-stays-until-work-ends
            | self.stopping
        )
        # Safety rule (shard 12): claim-stays-until-checkpoints-are-checked
        # Safety rule (shard 12): unchecked-shard-is-reclaimed-after-reset
        mask |= unchecked if after_wipe else unchecked & self._asked
        # Safety rule (shard 4): one-change-of-claims-in-flight
        if self._asked != self._confirmed or mask == self._asked:
            return None
        self._asked = mask
        return mask

    def _keep_waiting(self, mask: int) -> None:
        self._waiting = {at: kept for at, each in self._waiting.items() if (kept := each & mask)}
