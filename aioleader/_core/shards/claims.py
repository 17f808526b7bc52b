"""The shards that a replica claims, and which of them run.

A member *claims* shards, which reserves them, by writing their numbers into its *seat*, its own
Lease. The rules are 'shard 2' to 'shard 4', and 'shard 9', in docs/protocol.md.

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
    """The shards that this replica reserves (claims) in its seat, which is its own Lease.

    Every set of shards here is a bit mask; see `masks.py`.
    """

    def __init__(self, grace: float) -> None:
        self.running = 0
        self.stopping = 0
        self.stuck = 0
        """The shards in `stopping` whose shutdown grace is over."""
        self.version = 0
        """The version of our own Lease after the last write that reserved a further shard."""
        self._grace = grace
        self._asked = 0  # The shards that the next write of our own Lease reserves.
        self._confirmed = 0  # The shards that our own Lease reserves, as last confirmed.
        # Reserved shards that have not started, by the version of the write that reserved them.
        self._waiting: dict[int, int] = {}
        # Shards whose work has ended. They run again only once we have given them up and reserved
        # them anew, which gives them a higher fencing token.
        self._ended = 0
        # The version of our last write that reserved shards and after which we have listed the
        # other replicas' Leases.
        self._listed_after = 0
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
        """Called when a write of our own Lease, reserving the shards in `mask`, has been stored."""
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
        """Begin the shutdown grace of the shards in `mask` that are running, and return them."""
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
        """Start each wanted shard that we reserved, if we have since listed all replicas'
        Leases.

        `taken` has the shards on which another member may be working. A shard that is missing from
        `_asked` does not start either, since a write in flight may be giving up our reservation of
        it.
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
        """The mask of the shards that our own Lease is to reserve (claim), or `None` for no change.

        The shards in `unchecked` stay claimed until their checkpoint Leases have been checked, and
        any lost values written back. If the replicas' Leases were deleted or reset, those claims
        are gone. We then make them again, in case writing back takes longer than the other members
        wait.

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
