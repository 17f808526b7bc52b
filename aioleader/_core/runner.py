"""Carries out what a state machine asks for, through two interfaces.

The runtime implements them on asyncio, and the simulation on its own clock and network. So both
run every action in the same way, and what the simulation shows holds in production too.
"""

from math import inf
from typing import Protocol

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.lease.campaign import Role
from aioleader._core.lease.view import View
from aioleader._core.record import ProcessId
from aioleader._core.timing import Instant


class Machine(Protocol):
    """The state machine of an election or of a set of shards.

    For shards, `role` and `holding` are about the replica's own Lease, its seat.
    """

    @property
    def wake_at(self) -> float: ...

    @property
    def finished(self) -> bool: ...

    @property
    def role(self) -> Role: ...

    @property
    def holding(self) -> bool: ...

    def step(self, event: m.Event, now: Instant) -> list[m.Action]: ...

    def processes_to_follow(self, now: float) -> list[ProcessId]: ...

    def silent_views(self, now: float) -> list[View]: ...


class Host(Protocol):
    """The clock and the store. No method waits: results come back as events."""

    def now(self) -> Instant: ...

    def set_timer(self, when: float) -> None:
        """Deliver a `Tick` at `when`, in place of any `Tick` that was asked for before."""

    def send(self, request: m.Request) -> None: ...

    def rewatch(self, silent_for: float) -> None: ...

    def notify(self, notice: m.Notice) -> None: ...


class Terms(Protocol):
    """The side that runs the user's work. It delivers a `Tick` when all the work has ended."""

    @property
    def work_runs(self) -> bool: ...

    @property
    def seen_lapsed(self) -> bool:
        """Whether work, perhaps on another thread, has already found the term past its deadline."""

    def begin(self, begin: m.Begin) -> None: ...

    def extend(self, extend: m.Extend) -> None: ...

    def end(self, end: m.End) -> None: ...

    def begin_units(self, action: m.BeginUnits) -> None: ...

    def end_units(self, action: m.EndUnits) -> None: ...

    def units_stuck(self, action: m.UnitsStuck) -> None: ...

    def answer(self, answered: m.SaveAnswered) -> None: ...

    def retire(self) -> None:
        """Called once the term and all of its work have ended, to discard the term."""


class Runner:
    def __init__(self, machine: Machine, host: Host, terms: Terms) -> None:
        self._machine, self._host, self._terms = machine, host, terms

    def step(self, event: m.Event) -> None:
        """Give `event` to the state machine, and carry out the actions that it returns.

        This is not re-entrant: an event that an action causes has to wait until this has returned.
        """
        machine = self._machine
        # Safety rule (holder 2): term-seen-expired-stays-ended
        if machine.holding and self._terms.seen_lapsed:
            self._advance(m.StepDown(LossReason.DEADLINE))  # An expired term stays ended.
        self._advance(event)
        if (
            machine.role in (Role.STEPPING_DOWN, Role.LOST)
            # Safety rule (holder 5): runner-waits-for-work
            and not self._terms.work_runs
        ):
            self._terms.retire()
            self._advance(m.WorkEnded())
        self._host.set_timer(inf if machine.finished else machine.wake_at)

    def _advance(self, event: m.Event) -> None:
        if not self._machine.finished:
            for action in self._machine.step(event, self._host.now()):
                self._perform(action)

    def _perform(self, action: m.Action) -> None:
        match action:
            case m.Request():
                self._host.send(action)
            case m.Extend():
                self._terms.extend(action)
            case m.Begin():
                self._terms.begin(action)
            case m.End():
                self._terms.end(action)
            case m.BeginUnits():
                self._terms.begin_units(action)
            case m.EndUnits():
                self._terms.end_units(action)
            case m.UnitsStuck():
                self._terms.units_stuck(action)
            case m.SaveAnswered():
                self._terms.answer(action)
            case m.Rewatch(silent_for):
                self._host.rewatch(silent_for)
            case _:
                self._host.notify(action)
