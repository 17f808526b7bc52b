"""One replica's part in a set of shards, as a pure state machine.

A replica is a member while it holds a *seat*: an ordinary term, on one of the Leases `NAME.seat-K`.
A shared *table* says which shards each member should own. The member *claims* those shards by
writing their numbers into its seat, and works on each that no other seat claims. So the one renewal
of its seat keeps all of its shards.

A `Runner` drives it as it does an election, and the term that it sees is the seat's. This file
passes each event on to the parts below. The last column names each part's rules in
docs/protocol.md, such as 'shard 1'.

    Seating           which seat to campaign for                shard 1
    Claims            what the seat claims, and what runs       shards 2 to 4, and 9
    Overview, Seats   what the table and the seats show         shards 3, 5, 6 and 10
    Upkeep, plan      lists, the table, and dead members' seats shards 5 to 8
    Newcomers         members that start together               shards 5 and 7
    checkpoints/      what shards and keys save                 shards 11 to 15
    status            who owns which shard, for reports
"""

from itertools import islice
from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, LeadershipLost, LossReason
from aioleader._core.lease.campaign import MOST_FOLLOWED, Campaign, Role
from aioleader._core.lease.view import View
from aioleader._core.preference import NO_PREFERENCE, Preference
from aioleader._core.record import ProcessId, Record, ShardSet
from aioleader._core.saved import Saved, Section
from aioleader._core.shards.checkpoints.manager import CheckpointManager
from aioleader._core.shards.claims import Claims
from aioleader._core.shards.masks import ALL, mask_of
from aioleader._core.shards.names import MOST_SEATS, LeaseNames
from aioleader._core.shards.newcomers import Newcomers
from aioleader._core.shards.overview import Overview
from aioleader._core.shards.seat_claim import SeatClaim
from aioleader._core.shards.seating import Seating
from aioleader._core.shards.status import Status, status_of
from aioleader._core.shards.table import Entry, Unreadable
from aioleader._core.shards.upkeep import OwnSeat, Upkeep
from aioleader._core.store import NameFilter
from aioleader._core.timing import Instant, Timing
from aioleader._core.units import LEAST_GRACE


@attrs.frozen
class ShardOptions:
    names: LeaseNames
    count: int
    settle: float
    """A member takes shards from other live members only once it has been a member this long."""


@attrs.define
class SeatTerm:
    """The state that is dropped when this replica's term on its seat (its own Lease) ends."""

    entry: Entry
    """What the table that assigns shards should say of this member."""
    claims: Claims
    settles_at: float
    note: SeatClaim
    """What the next write of our own Lease is to publish, above all the shards that we reserve."""
    grace_ends_at: float = inf
    """When the shutdown grace ends. It is set once we start to give up our own Lease."""
    ended_by: LossReason | None = None
    """Why we are giving up our own Lease, and with it all our shards."""


class Member:
    def __init__(
        self,
        identity: str,
        address: str | None,
        timing: Timing,
        seed: int,
        options: ShardOptions,
        preference: Preference = NO_PREFERENCE,
    ) -> None:
        """`seed` is random, as for a `Campaign`. Of `preference`, only `has_check` matters."""
        preference = Preference(has_check=preference.has_check)
        self.watched: NameFilter = options.names.watched
        """The Leases whose changes this machine needs as `Watched` events."""
        self.options = options
        self.overview = Overview(options.names, timing)
        self.wake_at = -inf
        self.term: SeatTerm | None = None
        """Set from when this process acquires a seat (its own Lease) until it loses the seat, or is
        giving it up and the work of all shards has ended."""
        self._timing = timing
        self._seating = Seating(
            options.names,
            self.overview,
            seed,
            lambda seed, route: Campaign(
                identity,
                address,
                timing,
                seed,
                route,
                preference,
                note=SeatClaim(ShardSet(options.count)),
                # If our seat is deleted, the table that assigns shards still names us. That makes
                # newcomers wait for our work, so the campaign need not.
                guards_lost_work=False,
            ),
        )
        jitter = seed % 1000 / 1000
        self._newcomers = Newcomers(self.overview, timing)
        self._upkeep = Upkeep(options.names, self.overview, self._newcomers, timing, jitter)
        self._checkpoints = CheckpointManager(options.names, options.count, timing, jitter)
        self._process: ProcessId | None = None
        self._last_check: m.Checked | None = None
        self._draining: m.Draining | None = None
        self._back_off_until = -inf
        self._stopped = False
        self._steps = 0
        # The cache of `status`: `_steps` when it was computed, when it expires, and the result.
        self._last_status: tuple[int, float, Status | None] = (-1, -inf, None)
        # The time of the current step, and the actions that it has collected so far.
        self._now = Instant(-inf, 0.0)
        self._actions: list[m.Action] = []

    # What the runtime reads.

    @property
    def seat(self) -> int | None:
        """The K of the Lease `NAME.seat-K` that this process holds, or is trying to acquire."""
        return self._seating.seat

    @property
    def campaign(self) -> Campaign | None:
        return self._seating.campaign

    @property
    def lease_name(self) -> str | None:
        return None if self.seat is None else self.options.names.seat(self.seat)

    @property
    def role(self) -> Role:
        return self.campaign.role if self.campaign else Role.FOLLOWER

    @property
    def holding(self) -> bool:
        return self.term is not None

    @property
    def finished(self) -> bool:
        has_left = self._stopped and (self.campaign is None or self.campaign.finished)
        return (
            has_left
            # Safety rule (shard 12): exit-waits-for-write-backs
            and not self._checkpoints.is_checking
        )

    @property
    def error(self) -> BackendError | None:
        return (self.campaign and self.campaign.error) or self._upkeep.error

    def saved(self, unit: m.Unit, section: Section) -> Saved:
        """What the shard or key `unit` has saved, once a `Load` has been confirmed.

        The replica's own Lease, its seat, holds no saved values.
        """
        return self._checkpoints.saved(unit, section)

    def lease_of(self, unit: int | str) -> str:
        """The name of the Lease in which a shard or a key saves its data."""
        whose, _ = self._checkpoints.identify(unit)
        return self.options.names.checkpoint_of(whose)

    def status(self, now: float) -> Status | None:
        """Who owns which shard, or `None` if this process has no current view of that.

        Each web request may ask, so the answer is cached until the next `step`, or until a
        replica's Lease expires or the wait after a reset ends. Any thread may call this, so it
        copies what the event loop may be changing.
        """
        steps, (kept_after, kept_until, status) = self._steps, self._last_status
        if kept_after == steps and now < kept_until:
            return status
        table, seats = self.overview.table, self.overview.seats
        term, own_seat = self.term, self.seat
        if table is None or (self.error and not term):
            return None
        held = seats.held.copy()
        free_at = {seat: seats.views[seat].free_at for seat in held}
        stale = [seat for seat, at in free_at.items() if now >= at]
        # After a seat is deleted or reset, no shard starts for a while. So shards that were
        # reserved during that wait are not running yet.
        before = seats.masks_before_reset if now < seats.reset_ends_at else dict.fromkeys(held, ALL)
        at_most = {seat: before.get(seat, 0) for seat in held}
        if term and own_seat in at_most:
            at_most[own_seat] &= term.claims.running | term.claims.stopping
        status = status_of(table, held, stale, at_most)
        changes = (at for at in (seats.reset_ends_at, *free_at.values()) if at > now)
        self._last_status = (steps, min(changes, default=inf), status)
        return status

    def processes_to_follow(self, now: float) -> list[ProcessId]:
        """The replicas to watch for proof of their death: the next few after us by seat number.

        Each costs a watch on a pod, so no member follows them all. The last seat is followed by
        the first, so that each member has some others that follow it.
        """
        seats, own = self.overview.seats, self.seat or 0
        ring = sorted(seats.held, key=lambda seat: (seat - own - 1) % MOST_SEATS)
        awaited = (each for seat in ring for each in seats.views[seat].awaited_processes(now))
        others = (each for each in awaited if each != self._process)
        return [] if self._stopped else list(islice(others, MOST_FOLLOWED))

    def silent_views(self, now: float) -> list[View]:
        """The views of replicas' Leases that are held, but unrenewed for half a lease duration."""
        views = (self.overview.seats.views[seat] for seat in self.overview.seats.held)
        return [view for view in views if now >= view.silent_at]

    # Events.

    def step(self, event: m.Event, now: Instant) -> list[m.Action]:
        try:
            return self._step(event, now)
        finally:
            self._steps += 1

    def _step(self, event: m.Event, now: Instant) -> list[m.Action]:
        self._now, self._actions = now, []
        # The renew deadline of our own Lease may have passed while the process was frozen. If so,
        # the term has to end before the event is handled, or a late answer could still start a
        # shard.
        # Safety rule (shard 1): shard-term-lies-within-seat-term
        if self.campaign and now.time >= self.campaign.wake_at:
            self._step_campaign(m.Tick())
        match event:
            case m.Watched(record, version, name):
                self.overview.watch_is_live = True
                self.overview.watch_has_versions = event.versions is not None
                self.overview.see(name, record, version, now.time)
                if self._seating.route and name == self._seating.route.lease:
                    self._step_campaign(event)
                    self._use_watch_as_list(event)
            case m.Answered() | m.Queued() | m.Leaving():
                self._route(event)
            case m.UnitsEnded():
                self._on_shards_ended(event)
            case m.WorkEnded():
                self._on_work_ended()
            case m.Save() | m.Load():
                if self.term:  # Else we just lost our own Lease, and the runtime fails the call.
                    self._use_checkpoints(self.term, event)
                if now.time < self.wake_at:
                    # Thousands of keys may call at once, and a save or a load changes nothing about
                    # our own Lease, so skip the rest of the step.
                    self._actions += self._checkpoints.send(now.time)
                    self.wake_at = min(self.wake_at, self._checkpoints.wake_at)
                    return self._actions
            case m.UnitsFailing(failing):
                if self.term:
                    self.term.note = attrs.evolve(self.term.note, failing=failing)
                    self._step_campaign(m.SetNote(self.term.note))
            case m.Died(process):
                self.overview.seats.on_death(process)
            case m.Tick():
                pass
            case _:
                self._note(event)
                self._step_campaign(event)
        self._act()
        return self._actions

    def _use_watch_as_list(self, event: m.Watched) -> None:
        """Let the watch's event for our write that reserved shards stand in for a list, if it can.

        Before we start those shards, we must list the other replicas' Leases (rule 'shard 3' in
        docs/protocol.md). On Kubernetes a list is costly: it fetches every Lease of the namespace.
        """
        claims = self.term.claims if self.term else None
        if (
            claims
            and claims.needs_list
            and event.versions is not None
            and event.version == claims.version
            and self.overview.see_versions(event.versions, self._now.time)
        ):
            claims.on_listed(claims.version)

    def _note(self, event: m.Event) -> None:
        """Remember `event`, since each Lease `NAME.seat-K` that we try for gets a new campaign."""
        match event:
            case m.Watching(live):
                self.overview.watch_is_live, self.overview.watch_has_versions = live, False
            case m.OwnProcess(process):
                self._process = process
            case m.Checked():
                self._last_check = event
            case m.Draining():
                self._draining = event
            case m.BackOff(seconds):
                self._back_off_until = self._now.time + seconds
            case m.StepDown(LossReason.STOPPED):
                self._stopped = True
                round_trip = self.campaign.round_trip if self.campaign else 0.0
                self._checkpoints.on_stopped(self._now.time, round_trip)

    def _route(self, event: m.Answered | m.Queued | m.Leaving) -> None:
        """Pass the answer to a backend request, or news of its progress, to the part that sent
        it."""
        request, route, now = event.request, event.request.route, self._now.time
        if route and isinstance(event, m.Answered) and isinstance(event.result, Record):
            self.overview.see(route.lease, event.result, event.result.version, now)
        if route and route is self._seating.route:
            self._step_campaign(event)
        elif self._upkeep.has_sent(request):
            if isinstance(event, m.Queued):
                self._upkeep.retries.on_queued(request, event.waits, now)
            elif isinstance(event, m.Answered):
                listed = self._upkeep.on_answer(event, now)
                if listed and self.term and isinstance(request, m.ListLeases):
                    # Safety rule (shard 3): only-list-sent-after-claim-counts
                    self.term.claims.on_listed(request.after_claim)
        else:
            self._take_from_checkpoints(self._checkpoints.route(event, now))

    def _take_from_checkpoints(self, actions: list[m.Action]) -> None:
        self._actions += actions
        for action in actions:
            if isinstance(action, m.EndUnits) and self.term:  # The shard has a later owner.
                shards = (unit for unit in action.units if isinstance(unit, int))
                self.term.claims.stop(mask_of(shards), self._now.time)

    # The seat.

    def _step_campaign(self, event: m.Event) -> None:
        """Give `event` to the campaign for our seat (our own Lease), and update `term` to match."""
        if self.campaign is None or self.campaign.finished:
            return
        view, last_version = self.campaign.view, self.campaign.view.version
        for action in self.campaign.step(event, self._now):
            self._actions.append(action)
            match action:
                case m.Begin():
                    self._on_seated(action)
                case m.Extend(note=SeatClaim(shards), version=version) if self.term:
                    self.term.claims.on_confirmed(shards.mask, version)
                case m.End(lost=True):
                    self.term = None
                    self._checkpoints.on_seat_lost(self._now.time)
                case m.End() if self.term:
                    # This `End` stops the work of all shards. The campaign itself times their
                    # shutdown grace, so none of them is to count as stuck.
                    self.term.claims.stop(ALL, now=inf)
                    self.term.grace_ends_at = self._now.time + self._timing.shutdown_grace
                    self.term.ended_by = action.reason
                    self.term.entry = attrs.evolve(self.term.entry, leaving=True)
                case m.Rewatch():
                    # The watch missed our own renewal, so it may have missed other changes too.
                    self.overview.list_now()
        if self.seat is not None and view.version != last_version:
            self.overview.on_own_seat_seen(self.seat, view.version)

    def _on_seated(self, begin: m.Begin) -> None:
        entry = Entry(
            term=begin.record.term or "",
            uid=begin.record.uid,
            token=begin.token,
            duration=self._timing.lease_duration,
            count=self.options.count,
        )
        self._newcomers.on_seated(self._now.time)
        claims = Claims(max(self._timing.shutdown_grace, LEAST_GRACE))
        self.term = SeatTerm(
            entry,
            claims,
            self._now.time + self.options.settle,
            SeatClaim(ShardSet(self.options.count)),
        )

    def _on_work_ended(self) -> None:
        """Called when all work has ended. Release our seat once the checkpoints are checked.

        Releasing the seat (our own Lease) hands all shards on. So first we restore any checkpoint
        Lease that was deleted, or the next owner would load nothing. The runner repeats `WorkEnded`
        after each step until we pass it on.
        """
        if self.term:
            # The runtime sends `UnitsEnded` for the last shards only after this event.
            self.term.claims.on_ended(ALL)
            self._checkpoints.on_ended((1 << self.options.count) - 1, self._now.time)
        # Safety rule (shard 12): release-waits-for-checkpoint-check
        if not (self.term and self._checkpoints.is_checking):
            self.term = None
            self._step_campaign(m.WorkEnded())

    def _find_seat(self) -> None:
        """Campaign for a free Lease `NAME.seat-K` if we need one, and replay remembered events."""
        if self._seating.move_if_needed(self._now.time):
            self._step_campaign(m.OwnProcess(self._process))
            if self._draining:
                self._step_campaign(self._draining)
            if self._last_check:
                self._step_campaign(self._last_check)
            if self._now.time < self._back_off_until:
                self._step_campaign(m.BackOff(self._back_off_until - self._now.time))
            self._step_campaign(m.Watching(self.overview.watch_is_live))

    # The shards.

    def _wanted(self, term: SeatTerm, seat: int) -> int:
        """The mask of the shards that `NAME.shards` assigns to our current term on `seat`."""
        table, entry = self.overview.table, self.overview.members.get(seat)
        if term.entry.leaving or self.overview.unreadable is Unreadable.NEWER:
            return 0
        is_named = table and entry and entry.term == term.entry.term
        return table.masks[seat] if table and is_named and table.count == self.options.count else 0

    def _follow_table(self, term: SeatTerm, seat: int) -> None:
        """Stop the shards that are no longer assigned to us, start the assigned ones that are free,
        and update which shards our seat (our own Lease) reserves."""
        now, count, claims = self._now.time, self.options.count, term.claims
        wanted = self._wanted(term, seat)
        self._actions += claims.stop_unwanted(wanted, now)
        if claims.waits and now >= self._newcomers.start_at(seat, now):
            for action in claims.start(wanted, self.overview.seats.taken(seat, term.entry, now)):
                # Safety rule (shard 3): shard-token-is-version-of-claim
                self._actions.append(action)
                self._checkpoints.on_started(action)
        after_reset = now < self.overview.seats.reset_ends_at
        mask = claims.next_claim(wanted, self._checkpoints.unchecked, after_reset)
        # Whoever pauses a schedule waits until each replica's own Lease says that it has seen the
        # pause.
        seen_pause = self.overview.request_lease.seen_pause
        if mask is not None or seen_pause != term.note.seen_pause:
            shards = term.note.shards if mask is None else ShardSet(count, mask)
            term.note = attrs.evolve(term.note, shards=shards, seen_pause=seen_pause)
            self._step_campaign(m.SetNote(term.note))

    def _update_entry(self, term: SeatTerm) -> None:
        """Update our entry for the table that assigns shards. `Upkeep` writes it if it changed."""
        entry, table = term.entry, self.overview.table
        settled, stuck = self._now.time >= term.settles_at, bool(term.claims.stuck)
        # Work that outlasts its shutdown grace calls off a change in the number of shards (rule
        # 'shard 9' in docs/protocol.md). `keeps_count` stays set for the whole term. Otherwise the
        # change would be tried again, and stop all shards again, each time that slow work had
        # ended.
        keeps_count = entry.keeps_count or bool(stuck and table and table.count != entry.count)
        if (settled, stuck, keeps_count) != (entry.settled, entry.stuck, entry.keeps_count):
            term.entry = attrs.evolve(entry, settled=settled, stuck=stuck, keeps_count=keeps_count)

    def _on_shards_ended(self, ended: m.UnitsEnded) -> None:
        """Called when the work of shards or keys has ended.

        An event from an earlier term is ignored, since the same shards may be running again.
        """
        if self.term and self.term.entry.token == ended.lease_token:
            for key in ended.units:
                if isinstance(key, str):
                    self._checkpoints.on_key_ended(key)
            if mask := mask_of(unit for unit in ended.units if isinstance(unit, int)):
                self.term.claims.on_ended(mask)
                self._checkpoints.on_ended(mask, self._now.time)

    def _use_checkpoints(self, term: SeatTerm, call: m.Save | m.Load) -> None:
        unit, shard = self._checkpoints.identify(call.unit)
        grace_is_over = term.claims.stuck >> shard & 1 or self._now.time >= term.grace_ends_at
        # Work may save during its cleanup, but only until the shutdown grace ends (rule 'save 4' in
        # docs/protocol.md). A schedule may save later, to record that its run was cut short. Else
        # that try would count towards `attempts`.
        if isinstance(call, m.Save) and grace_is_over and call.section is Section.STATE:
            reason = term.ended_by or LossReason.MOVED
            self._actions.append(m.SaveAnswered(call, LeadershipLost(reason)))
        else:
            self._actions += self._checkpoints.use(unit, shard, call, self._now.time)

    # Deciding what to do next, at the end of every step.

    def _act(self) -> None:
        now, seats = self._now.time, self.overview.seats
        if not self._stopped:
            self._find_seat()
        term, seat = self.term, self.seat
        self._checkpoints.on_reset(now, self.overview.reset_ends_at)
        self._actions += self._checkpoints.send(now)
        times = [seats.reset_ends_at if now < seats.reset_ends_at else inf]
        if term and seat is not None:
            self._follow_table(term, seat)
            self._update_entry(term)
            self._actions += self._upkeep.act(OwnSeat(seat, term.entry, term.claims), self._now)
            times += [inf if term.entry.settled else term.settles_at, term.claims.wake_at]
            times.append(self._upkeep.wake_at)
            if term.claims.waits and (start_at := self._newcomers.start_at(seat, now)) > now:
                times.append(start_at)
        # Safety rule (shard 5): table-is-restored-while-lost-work-runs
        elif self.role is Role.LOST or not self._stopped:
            # While the work of a lost term still runs, this process releases no expired seat,
            # because the seat could be its own. But if the table that assigns shards was deleted,
            # it does put that back, since nothing else tells a newcomer to wait for that work.
            # Safety rule (shard 6): no-fencing-while-own-work-runs
            self._actions += self._upkeep.act(None, self._now, self.role is Role.FOLLOWER)
            times.append(self._upkeep.wake_at)
        self._actions += self.overview.request_lease.write_back(now)
        times += [self._checkpoints.wake_at, self.overview.request_lease.write_at]
        self.wake_at = min(*times, self.campaign.wake_at if self.campaign else inf)
