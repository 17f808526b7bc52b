"""Serves the loads and saves of one member's shards and keys, and guards their Leases against
deletion. The rules are 'shard 11' to 'shard 15' in docs/protocol.md.

Nobody renews or watches a checkpoint Lease, so nobody would notice that one was deleted. A member
therefore *checks* them: it reads or lists them, and writes back any values that it remembers and
they have lost. This file decides which Leases to check, and how long a handover waits for that.
"""

from itertools import islice
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.record import Record
from aioleader._core.saved import NOTHING_SAVED, Saved, Section
from aioleader._core.shards.checkpoints.carry_over import CarryOver
from aioleader._core.shards.checkpoints.copies import Copies
from aioleader._core.shards.checkpoints.first_calls import FirstCalls
from aioleader._core.shards.checkpoints.lease import Call, CheckpointLease, Shared, stores_a_value
from aioleader._core.shards.checkpoints.lists import CheckpointLists
from aioleader._core.shards.checkpoints.metadata import checkpoints_among
from aioleader._core.shards.checkpoints.other_counts import OtherCounts
from aioleader._core.shards.checkpoints.requests import MOST_AT_ONCE, OpenLeases
from aioleader._core.shards.keys import MOST_KEYS_WITH_DATA, Key
from aioleader._core.shards.masks import mask_of, shards_in
from aioleader._core.shards.messages import CheckFailed, CheckpointsPutBack
from aioleader._core.shards.names import LeaseNames, Shard, ShardOrKey
from aioleader._core.store import Listing
from aioleader._core.timing import RELEASE_BOUND, Timing

LISTED_PER_READ = 16
"""One read of a Lease costs about as much as this many Leases in a list."""
_NO_LEASE = Record()


class CheckpointManager:
    def __init__(self, names: LeaseNames, count: int, timing: Timing, jitter: float) -> None:
        self._names, self._count, self._timing = names, count, timing
        self._copies, self._lists = Copies(count), CheckpointLists(names, timing, jitter)
        self._shared = Shared(names, count, timing, self._copies, CarryOver(count, self._copies))
        self._other_counts = OtherCounts(names, self._copies)
        self._leases, self._first_calls = OpenLeases(), FirstCalls(count)
        self._tokens: dict[int, int] = {}  # The fencing token of each shard whose work runs.
        self._new_keys: set[ShardOrKey] = set()  # The keys whose first value is being saved.
        self._reset_ends_at = -inf
        # Before we hand a shard over or exit, we check that its checkpoint Leases still have their
        # values: one by one (`_checks`), or by listing them all (`_awaited_list`). We give up only
        # once no check has succeeded for `_patience` seconds, so that thousands of Leases have the
        # time that they need.
        self._checks: dict[int, set[ShardOrKey]] = {}  # The Leases being checked, by stopped shard.
        # Bit masks of the shards in `_checks`, and of those that a list request will check.
        self._checking = self._left_to_the_list = 0
        self._awaited_list = 0
        self._progress_at = -inf
        self._patience = timing.renew_deadline

    def identify(self, unit: m.Unit) -> tuple[ShardOrKey, int]:
        """A shard's number or a key, as this package identifies it, and the number of its shard."""
        if unit is None:
            raise TypeError("a seat has no checkpoints: only its shards and their keys do")
        if isinstance(unit, int):
            return Shard(unit, self._count), unit
        key = Key.of(unit)
        return key, key.number_under(self._count)

    def saved(self, unit: m.Unit, section: Section) -> Saved:
        copy = None if unit is None else self._copies.get(self.identify(unit)[0], section)
        return copy.saved if copy else NOTHING_SAVED[section]

    @property
    def unchecked(self) -> int:
        """The shards whose work has ended, and whose checkpoint Leases have yet to be checked for
        lost values. We keep them reserved, since the next owner would otherwise load from a Lease
        that may be gone."""
        return self._checking | self._left_to_the_list

    @property
    def is_checking(self) -> bool:
        """Whether checkpoint Leases must still be checked before this replica leaves or exits."""
        return bool(self.unchecked) or self._lists.done < self._awaited_list

    # What happens to the shards and the seat.

    def on_started(self, started: m.BeginUnits) -> None:
        if not self._tokens:
            # Replicas with another number of shards can run only while this member has no shard. So
            # one list sent from now on shows all that they saved, and stays valid until this member
            # again has no shard.
            # Safety rule (shard 13): new-list-after-having-no-shard
            self._lists.first_current = self._lists.next
        self._tokens |= dict.fromkeys(started.units, started.token)

    def on_ended(self, mask: int, now: float) -> None:
        """Called when the work of the shards in `mask` has ended.

        Checks that their checkpoint Leases still have the saved values, before the next owner loads
        them.
        """
        ended = {shard: self._copies.saved_in_shard(shard) for shard in self._end(mask)}
        reads = sum(map(len, [*ended.values(), *islice(self._checks.values(), MOST_AT_ONCE)]))
        if reads > MOST_AT_ONCE and self._copies.with_values:
            if mask := mask_of(shard for shard, units in ended.items() if units):
                self._await_list(now)  # That is quicker than a read of each Lease.
                self._left_to_the_list |= mask
            return
        for units in ended.values():
            for unit in units:
                # Safety rule (shard 12): checkpoints-are-checked-after-work
                self._check(unit, None, now)

    def on_key_ended(self, text: str) -> None:
        """Called when a key's work has ended while its shard goes on.

        Its unanswered calls are dropped, and its values are remembered only as JSON text.
        """
        key = Key.of(text)
        self._first_calls.drop(key)
        if (lease := self._leases.by_unit.get(key)) and lease.token:
            # Safety rule (shard 15): no-save-outlives-work-of-key
            self._close(key)
        self._copies.compact(key)

    def on_seat_lost(self, now: float) -> None:
        """Called when this replica has lost its own Lease, and with it all its shards.

        The shards can no longer be handed on one by one, so we list all checkpoint Leases at once
        to check that none has lost its values.
        """
        self._end((1 << self._count) - 1)
        self._await_list(now)

    def on_reset(self, now: float, ends_at: float) -> None:
        """Called at the end of a member's step, with the end of the wait after the last reset.

        `ends_at` rises when `NAME.shards` or a replica's own Lease is deleted. Whatever deleted it
        may delete the checkpoint Leases too, a little before or after, so list them often until
        `ends_at`.
        """
        if ends_at > self._reset_ends_at and self._copies.with_values:
            self._lists.often_until = ends_at
            self._await_list(now)
        self._reset_ends_at = ends_at

    def on_stopped(self, now: float, round_trip: float) -> None:
        """Called when this replica is told to stop.

        The values that it remembers are lost when it exits, so check first that the Leases have
        them. Running shards are checked as their work ends, and a list checks the other Leases that
        this process was the last to use.
        """
        slowest = max(round_trip, self._lists.round_trip)
        self._patience = RELEASE_BOUND + min(2 * slowest, self._timing.renew_deadline)
        idle = (each for each in self._copies if each.number_under(self._count) not in self._tokens)
        if any(map(self._copies.is_own, idle)):
            self._await_list(now)

    def _end(self, mask: int) -> list[int]:
        """Drop the loads and saves of the running shards in `mask`, and return those shards."""
        ended = [each for each in shards_in(mask) if each in self._tokens] if self._tokens else []
        for shard in ended:
            del self._tokens[shard]
            self._first_calls.drop_shard(shard)
            for unit in self._leases.in_shard(shard):
                self._close(unit)
        return ended

    # Loads and saves.

    def use(self, unit: ShardOrKey, shard: int, call: Call, now: float) -> list[m.Action]:
        """Take in a load or a save for the shard or key `unit`.

        A call for a shard that does not run gets no answer, since its term has ended.
        """
        if (lease := self._leases.by_unit.get(unit)) and lease.token:
            return self._refuse_if_full(unit, call) or self._pass(lease, lease.take(call, now), now)
        if shard not in self._tokens or self._first_calls.join(unit, call):
            return []
        if isinstance(unit, Key) and not stores_a_value(call):
            self._first_calls.gather(unit, call, now)
            return []
        return self._open_or_hold(unit, [call], now)

    def _open_or_hold(self, unit: ShardOrKey, calls: list[Call], now: float) -> list[m.Action]:
        """Serve the first loads and saves of a shard or key, or make them wait for a list.

        A list of all checkpoint Leases must first show that no later checkpoints were saved under
        another number of shards (rule 'shard 13' in docs/protocol.md).
        """
        lists = self._lists
        if not lists.is_current:
            awaited, at = max(lists.first_current, lists.done + 1), -inf
        elif self._other_counts.later_count(unit) is not None:
            # Refuse the calls only after a new list, since an operator may have moved the
            # checkpoints by now.
            awaited, at = lists.next, lists.sent_at + self._timing.retry_period
        else:
            return self._open(unit, calls, None, now)
        if awaited == lists.next:
            lists.ask(at)
        self._first_calls.hold(unit, calls, awaited)
        return []

    def _end_gathering(self, now: float) -> list[m.Action]:
        """Read the Lease of each key that has just called `load`, or list all if that is cheaper.

        That list has to be sent after their calls. An earlier one could lack a Lease that the last
        owner or an operator has created since, and the key would start without its checkpoints.
        """
        gathered, lists = self._first_calls.take_gathered(), self._lists
        reads = len(gathered) + self._leases.queued
        if lists.is_current and reads <= 1 + len(self._copies) // LISTED_PER_READ:
            return [
                each for unit, calls in gathered for each in self._open_or_hold(unit, calls, now)
            ]
        for unit, calls in gathered:
            # Safety rule (shard 15): only-later-list-shows-absence
            self._first_calls.hold(unit, calls, lists.next)
        if gathered:
            is_refused = self._other_counts.later_count(gathered[0][0]) is not None
            lists.ask(lists.sent_at + self._timing.retry_period if is_refused else now)
        return []

    def _open(
        self, unit: ShardOrKey, calls: list[Call], listed: Record | None, now: float
    ) -> list[m.Action]:
        """Start to use a Lease as its owner. `listed` is what a list has just shown of it, with
        `_NO_LEASE` for none."""
        if (shard := unit.number_under(self._count)) is None or shard not in self._tokens:
            return []  # Another key's Lease in the same list has shown that the shard is lost.
        refusals = {call: self._refuse_if_full(unit, call) for call in calls}
        actions = [each for refusal in refusals.values() for each in refusal]
        calls = [call for call in calls if not refusals[call]]
        is_new_key = isinstance(unit, Key) and unit not in self._copies
        if is_new_key and any(map(stores_a_value, calls)):
            listed = _NO_LEASE  # Try to create it. If it does exist, the conflict leads to a read.
        elif not calls or (is_new_key and listed is _NO_LEASE):
            return actions + [m.SaveAnswered(call, None) for call in calls]
        self._close(unit)  # It may have been open for a check, which the owner's requests replace.
        lease = CheckpointLease(unit, self._tokens[shard], self._shared)
        self._leases.add(lease)
        for call in calls:
            lease.take(call, now)
        started = lease.start_from(None if listed is _NO_LEASE else listed, now) if listed else []
        return actions + self._pass(lease, started, now)

    def _refuse_if_full(self, unit: ShardOrKey, call: Call) -> list[m.Action]:
        """Refuse a key's first value if too many keys have one. Else count it towards the limit."""
        is_counted = unit in self._copies.with_values or unit in self._new_keys
        if is_counted or not (isinstance(unit, Key) and stores_a_value(call)):
            return []
        if self._copies.keys_with_values + len(self._new_keys) < MOST_KEYS_WITH_DATA:
            self._new_keys.add(unit)
            return []
        name = self._names.name
        error = ConfigurationError(
            f"cannot save for {unit}: at most {MOST_KEYS_WITH_DATA:,} keys of the shards {name} "
            "may have checkpoints or schedules, and those that keys= no longer lists count too. "
            f"Find them with 'aioleader state {name}', and clear each with 'aioleader state {name} "
            "--key KEY --clear all'. Saves work again within a minute of that"
        )
        return [m.SaveAnswered(call, error)]

    # Lists and checks.

    def _await_list(self, now: float) -> None:
        if self._copies.with_values:
            self._begin_wait(now)
            self._awaited_list = self._lists.next
            self._lists.ask(now)

    def _begin_wait(self, now: float) -> None:
        if not self.is_checking:
            self._progress_at = now

    def _on_list_ended(self, result: object, now: float) -> list[m.Action]:
        """Called when a request to list the checkpoint Leases has succeeded or was given up.

        Serves or refuses the loads and saves that waited for it.
        """
        failure = result if isinstance(result, BackendError) else None
        actions: list[m.Action] = [CheckFailed(None, failure)] if failure else []
        listed: dict[ShardOrKey, Record] = {}
        uncertain: set[ShardOrKey] = set()
        if isinstance(result, Listing):
            listed = checkpoints_among(self._names, result.records)
            # A Lease that cannot be read must not pass for absent. And our reads and writes of one
            # that is in use may have shown a later version of it than this list does.
            unreadable = checkpoints_among(self._names, dict.fromkeys(result.unreadable, Record()))
            busy = (unit for unit, lease in self._leases.by_unit.items() if lease.is_busy)
            # Rule (shard 12): list-spares-later-copy
            uncertain = {*unreadable, *busy, *self._lists.seen_since}
            self._progress_at = now if self._left_to_the_list else self._progress_at
            self._see_listed(listed, uncertain, now)
        if self._lists.done >= self._awaited_list:
            self._left_to_the_list = 0
        for unit, calls in self._first_calls.take_listed(self._lists.done):
            shard = unit.number_under(self._count) or 0
            if error := failure or self._other_counts.refusal(unit, shard):
                actions += [m.SaveAnswered(call, error) for call in calls]
            elif isinstance(unit, Key) and unit not in uncertain:
                actions += self._open(unit, calls, listed.get(unit, _NO_LEASE), now)
            else:
                actions += self._open(unit, calls, None, now)
        return actions

    def _see_listed(
        self, listed: dict[ShardOrKey, Record], uncertain: set[ShardOrKey], now: float
    ) -> None:
        copies = self._copies
        # Leases from another number of shards are restored only while their checkpoints hold up one
        # of our shards. After that, an operator is free to delete them.
        keeps_other_counts = self._other_counts.holds_up_a_shard
        for unit in dict.fromkeys([*listed, *copies]):
            if unit in uncertain:
                continue
            shard = unit.number_under(self._count)
            copies.see(unit, listed.get(unit))
            if shard is None and not keeps_other_counts and copies.missing(unit):
                copies.forget(unit)
                copies.see(unit, listed.get(unit))
            if unit not in self._leases.by_unit:
                copies.compact(unit)
            # Each member remembers the values, but only the last owner's are sure to be the latest.
            # The others keep theirs in case that owner is gone, and the shard comes to them.
            is_ours = shard is None or shard in self._tokens or self._left_to_the_list >> shard & 1
            if copies.missing(unit) and (is_ours or copies.is_own(unit)):
                self._check(unit, listed.get(unit, _NO_LEASE), now)
        self._other_counts.on_listed()
        self._shared.carry_over.on_listed()

    def _check(self, unit: ShardOrKey, listed: Record | None, now: float) -> None:
        if (lease := self._leases.by_unit.get(unit)) is None:
            self._leases.add(lease := CheckpointLease(unit, None, self._shared))
        lease.check(listed)
        if lease.shard is not None and lease.shard not in self._tokens:
            self._begin_wait(now)
            self._checks.setdefault(lease.shard, set()).add(unit)
            self._checking |= 1 << lease.shard
        self._leases.update(lease, first=True)  # Other Leases may never stop saving.

    def _end_a_long_wait(self, now: float) -> None:
        """Stop delaying a handover or an exit if the checks of checkpoint Leases make no progress.

        The checks themselves, which write back any lost values, go on.
        """
        if not self.is_checking or now < self._progress_at + self._patience:
            return
        by_shard = map(self._copies.saved_in_shard, shards_in(self.unchecked))
        if any(self._copies.missing(unit) for units in by_shard for unit in units):
            # We know that a Lease has lost values. So wait long enough to outlast a restart of the
            # API server, even if this process is exiting.
            self._patience = max(self._patience, self._timing.renew_deadline)
        if now >= self._progress_at + self._patience:
            self._checks = {}
            self._checking = self._left_to_the_list = self._awaited_list = 0

    # Requests.

    def _close(self, unit: ShardOrKey) -> None:
        if lease := self._leases.by_unit.get(unit):
            self._leases.remove(lease)
            if lease.shard is not None and lease.shard in self._checks:
                self._checks[lease.shard].discard(unit)
                if not self._checks[lease.shard]:
                    del self._checks[lease.shard]
                    self._checking &= ~(1 << lease.shard)
            self._copies.compact(unit)
            if lease.token:
                self._new_keys.discard(unit)

    def route(self, event: m.Answered | m.Queued | m.Leaving, now: float) -> list[m.Action]:
        """Pass on the answer to, or progress of, a read, write or list of checkpoint Leases."""
        if lease := self._leases.by_route.get(event.request.route):
            is_answer = isinstance(event, m.Answered)
            if is_answer:
                self._lists.on_lease_seen(lease.unit)
            return self._pass(lease, lease.take(event, now), now, after_answer=is_answer)
        is_list = event.request.route is self._lists.route
        if is_list and isinstance(event, m.Queued):
            self._lists.on_queued(event, now)
        elif is_list and isinstance(event, m.Answered) and self._lists.is_ended_by(event, now):
            return self._on_list_ended(event.result, now)
        return []

    def _pass(
        self,
        lease: CheckpointLease,
        actions: list[m.Action],
        now: float,
        after_answer: bool = False,
    ) -> list[m.Action]:
        """Act on what has just happened to `lease`, and return its `actions`."""
        kinds = set(map(type, actions))
        if kinds & {CheckpointsPutBack, CheckFailed}:
            self._lists.ask_soon()  # Whatever deleted this Lease has probably deleted others too.
        if lease.unit in self._copies.with_values or not lease.is_busy:
            self._new_keys.discard(lease.unit)
        if m.EndUnits in kinds and lease.shard is not None:
            # The shard has a later owner, so none of its keys may save.
            self._end(1 << lease.shard)
        elif lease.is_done:
            self._close(lease.unit)
            if lease.token is None and CheckFailed not in kinds:
                self._progress_at = now
        else:
            # Leases that never stop saving would otherwise keep the others waiting for ever.
            self._leases.update(lease, requeue=after_answer and m.SaveAnswered in kinds)
        return actions

    def send(self, now: float) -> list[m.Action]:
        self._end_a_long_wait(now)
        actions = self._end_gathering(now) if now >= self._first_calls.gather_until else []
        actions += self._leases.send(now)
        if now >= self._lists.request_at(bool(self._copies.with_values)):
            actions.append(self._lists.send(now))
        return actions

    @property
    def wake_at(self) -> float:
        return min(
            self._progress_at + self._patience if self.is_checking else inf,
            self._first_calls.gather_until,
            self._lists.request_at(bool(self._copies.with_values)),
            self._leases.wake_at,
        )
