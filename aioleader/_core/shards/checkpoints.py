"""The checkpoints of all of one process's shards, in their terms and after them (shards 11 to 13).

    CheckpointLease   one shard's loads, saves and write-backs
    Copies            what each Lease was last seen to hold, and when that has to be put back
    CheckpointLists   when to list the Leases
    OtherCounts       whether another count has later checkpoints than a shard

This file decides which Leases to check, in what order they get their requests, and how long a
handover waits for a check.
"""

from collections import OrderedDict
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from aioleader._core.shards import messages as sm
from aioleader._core.shards.checkpoint_lease import CheckpointLease
from aioleader._core.shards.checkpoint_lists import CheckpointLists
from aioleader._core.shards.copies import Copies
from aioleader._core.shards.masks import mask_of, shards_in
from aioleader._core.shards.names import LeaseNames, Shard
from aioleader._core.shards.other_counts import OtherCounts
from aioleader._core.store import Listing
from aioleader._core.timing import RELEASE_BOUND, Timing

MOST_AT_ONCE = 64
"""So many shards may have a request under way, and the rest wait their turn. In an outage, the
retries of thousands would stall the loop that also has to renew the seat."""


class AllCheckpoints:
    def __init__(self, names: LeaseNames, count: int, timing: Timing, jitter: float) -> None:
        self._names, self._count, self._timing = names, count, timing
        self._copies, self._lists = Copies(), CheckpointLists(names, timing, jitter)
        self._other_counts = OtherCounts(names, count, timing, self._copies, self._lists)
        self._tokens: dict[int, int] = {}  # Of the shards whose work runs.
        self._leases: dict[Shard, CheckpointLease] = {}  # Made on first use.
        self._by_route: dict[m.Route | None, CheckpointLease] = {}
        # Ordered sets, of the Leases that need a request.
        self._active: dict[CheckpointLease, None] = {}
        self._queue: OrderedDict[CheckpointLease, None] = OrderedDict()
        self._wipe_ends_at = -inf
        # A handover or an exit waits for these checks and for this list. It gives up once no check
        # has succeeded for `_patience`, so that thousands of shards have the time that they need.
        self._checking = self._left_to_the_list = 0  # Masks of shards whose work does not run.
        self._awaited_list = 0
        self._progress_at = -inf
        self._patience = timing.renew_deadline

    def saved(self, shard: int, section: Section) -> Saved:
        return self._copies.saved(Shard(shard, self._count), section)

    @property
    def unchecked(self) -> int:
        """The shards whose work has ended, and whose Lease has yet to be checked. They stay
        claimed, since the next owner would otherwise load from a Lease that may be gone."""
        return self._checking | self._left_to_the_list

    @property
    def is_checking(self) -> bool:
        """Whether the seat's release, or the exit, has to wait."""
        return bool(self.unchecked) or self._lists.done < self._awaited_list

    # What happens to the shards and the seat.

    def on_started(self, started: m.BeginUnits) -> None:
        if not self._tokens:
            self._other_counts.on_first_shard_started()
        self._tokens |= dict.fromkeys(started.units, started.token)

    def on_ended(self, mask: int, now: float) -> None:
        ended = self._end(mask) if self._tokens else []
        saved = [shard for shard in ended if self._copies.saved(shard).text is not None]
        if len(saved) > MOST_AT_ONCE and self._copies.have_values:
            self._await_list(now)  # That is quicker than a read of each.
            self._left_to_the_list |= mask_of(shard.number for shard in saved)
        else:
            for shard in saved:
                # Safety rule (shard 12): checkpoints-are-checked-after-work
                self._check(shard, None, now)

    def on_seat_lost(self, now: float) -> None:
        """There is no claim left to keep, so one list checks all the shards."""
        self._end((1 << self._count) - 1)
        self._await_list(now)

    def on_wipe(self, now: float, ends_at: float) -> None:
        """`ends_at` rises when a seat or the table is deleted. Checkpoints may go with them, and
        before or after."""
        if ends_at > self._wipe_ends_at and self._copies.have_values:
            self._lists.often_until = ends_at
            self._await_list(now)
        self._wipe_ends_at = ends_at

    def on_stopped(self, now: float, round_trip: float) -> None:
        """The copies end with this process. Those of running shards are checked as their work
        ends, and a list checks those of the shards that this process was the last to use."""
        slowest = max(round_trip, self._lists.round_trip)
        self._patience = RELEASE_BOUND + min(2 * slowest, self._timing.renew_deadline)
        if any(c.is_own and each.number not in self._tokens for each, c in self._copies.items()):
            self._await_list(now)

    def _end(self, mask: int) -> list[Shard]:
        ended = [Shard(each, self._count) for each in shards_in(mask) if each in self._tokens]
        for shard in ended:
            del self._tokens[shard.number]
            self._close(shard)
        self._other_counts.on_ended(mask)
        return ended

    # Loads and saves.

    def use(self, shard: int, call: m.Save | m.Load, now: float) -> list[m.Action]:
        lease = self._leases.get(Shard(shard, self._count))
        if lease and lease.token:
            return self._tell(lease, call, now)
        if shard in self._tokens and self._other_counts.admits(shard, call):
            lease = self._open(Shard(shard, self._count), self._tokens[shard])
            return self._tell(lease, call, now)
        return []

    # Checks.

    def _await_list(self, now: float) -> None:
        if self._copies.have_values:
            self._begin_wait(now)
            self._awaited_list = self._lists.next
            self._lists.ask(now)

    def _begin_wait(self, now: float) -> None:
        if not self.is_checking:
            self._progress_at = now

    def _on_list_ended(self, answer: m.Answered, now: float) -> list[m.Action]:
        request, result = answer.request, answer.result
        if isinstance(result, Listing) and isinstance(request, sm.ListCheckpoints):
            self._progress_at = now if self._left_to_the_list else self._progress_at
            self._see_listing(result, request, now)
        if self._lists.done >= self._awaited_list:
            self._left_to_the_list = 0
        failure = result if isinstance(result, BackendError) else None
        actions: list[m.Action] = [sm.CheckFailed(None, failure)] if failure else []
        for shard, call, error in self._other_counts.on_list_ended(failure):
            actions += [m.SaveAnswered(call, error)] if error else self.use(shard, call, now)
        return actions

    def _see_listing(self, listing: Listing, request: sm.ListCheckpoints, now: float) -> None:
        copies, listed = self._copies, self._names.checkpoints_among(listing.records)
        # Once no shard waits for another count's checkpoints, their Leases may well be deleted.
        keeps_other_counts = self._other_counts.holds_up_a_shard
        for shard in dict.fromkeys([*listed, *copies]):
            copy, lease = copies.get(shard), self._leases.get(shard)
            has_changed = copy and copy.record.version != request.versions.get(shard)
            if has_changed or (lease and lease.is_busy):
                continue  # The requests for that Lease tell more than this list does.
            is_other_count = shard.count != self._count
            if is_other_count and not keeps_other_counts:
                copies.pop(shard, None)
            copies.see(shard, listed.get(shard))
            # Each member has a copy, but only the last owner's is sure to be the latest. The
            # others keep theirs in case that owner is gone, and the shard comes to them.
            is_ours = shard.number in self._tokens or self._left_to_the_list >> shard.number & 1
            if copies.is_missing(shard) and (is_ours or is_other_count or copies[shard].is_own):
                self._check(shard, listed.get(shard, Record()), now)
        copies.recount()

    def _check(self, shard: Shard, listed: Record | None, now: float) -> None:
        lease = self._leases.get(shard) or self._open(shard, token=None)
        lease.check(listed)
        if shard.count == self._count and shard.number not in self._tokens:
            self._begin_wait(now)
            self._checking |= 1 << shard.number
        if lease not in self._active:
            self._queue[lease] = None
            self._queue.move_to_end(lease, last=False)  # Other shards may never stop saving.

    def _end_a_long_wait(self, now: float) -> None:
        """The checks go on for as long as the process does."""
        if not self.is_checking or now < self._progress_at + self._patience:
            return
        shards = (Shard(each, self._count) for each in shards_in(self.unchecked))
        if any(map(self._copies.is_missing, shards)):
            # A known loss is worth waiting out a restart of the API server, also at an exit.
            self._patience = max(self._patience, self._timing.renew_deadline)
        if now >= self._progress_at + self._patience:
            self._checking = self._left_to_the_list = self._awaited_list = 0

    # Requests.

    def _open(self, shard: Shard, token: int | None) -> CheckpointLease:
        self._close(shard)
        name = self._names.checkpoint(*shard)
        lease = CheckpointLease(shard, token, name, self._copies, self._timing)
        self._leases[shard] = self._by_route[lease.route] = lease
        return lease

    def _close(self, shard: Shard) -> None:
        if lease := self._leases.pop(shard, None):
            del self._by_route[lease.route]
            self._active.pop(lease, None)
            self._queue.pop(lease, None)
        if shard.count == self._count:
            self._checking &= ~(1 << shard.number)

    def route(self, event: m.Answered | m.Queued | m.Leaving, now: float) -> list[m.Action]:
        if lease := self._by_route.get(event.request.route):
            return self._tell(lease, event, now)
        is_list = event.request.route is self._lists.route
        if is_list and isinstance(event, m.Queued):
            self._lists.on_queued(event, now)
        elif is_list and isinstance(event, m.Answered) and self._lists.is_ended_by(event, now):
            return self._on_list_ended(event, now)
        return []

    def _tell(self, lease: CheckpointLease, event: m.Event, now: float) -> list[m.Action]:
        actions = lease.take(event, now)
        kinds = set(map(type, actions))
        if kinds & {sm.CheckpointsPutBack, sm.CheckFailed}:
            self._lists.ask_soon()  # A clean-up seldom deletes just one Lease.
        if not (lease.token or lease.is_busy):
            self._close(lease.shard)
            if sm.CheckFailed not in kinds:
                self._progress_at = now
        # An answer ends its turn, or shards that never stop saving would keep the others waiting.
        if not lease.is_busy or (m.SaveAnswered in kinds and isinstance(event, m.Answered)):
            self._active.pop(lease, None)
        if lease.is_busy and lease not in self._active:
            self._queue[lease] = None
        return actions

    def send(self, now: float) -> list[m.Request]:
        self._end_a_long_wait(now)
        while self._queue and len(self._active) < MOST_AT_ONCE:
            self._active[self._queue.popitem(last=False)[0]] = None
        requests = [lease.send(now) for lease in self._active if now >= lease.request_at]
        if now >= self._lists.request_at(self._copies.have_values):
            versions = {shard: copy.record.version for shard, copy in self._copies.items()}
            requests.append(self._lists.send(now, versions))
        return requests

    @property
    def wake_at(self) -> float:
        return min(
            self._progress_at + self._patience if self.is_checking else inf,
            self._lists.request_at(self._copies.have_values),
            *(lease.request_at for lease in self._active),
        )
