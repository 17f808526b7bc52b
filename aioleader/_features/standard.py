"""The features that every election and all shards have, whatever their options."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from aioleader._features.jobs import Jobs
from aioleader._runtime.observers import Observer

if TYPE_CHECKING:
    from aioleader._features.eligibility import Eligibility
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.participant import Participant


class Features(Observer):
    """Adds jobs, the `eligible` check, Kubernetes Events and fast failover to `participant`, and
    gathers what they contribute to its report.

    Args:
        unit_type: What jobs run for: `NoneType` for an election, `int` for shards,
            and `str` for shards with `keys=`.
        events: What the two Kubernetes Events say that the replica did: on acquiring its Lease,
            and on giving it up.
    """

    def __init__(
        self, participant: Participant[Any], unit_type: type, events: tuple[str, str]
    ) -> None:
        self.jobs = Jobs(participant, unit_type)
        self.eligibility: Eligibility | None = None
        """Calls the `eligible` check. `None` if there is none, or before the replica starts."""
        self.ready: asyncio.Event | None = None
        """With `keys=`, set once the first list of keys has come. The `eligible` check waits for
        that."""
        self.records_events = True
        self._participant, self._events = participant, events
        # The jobs go first, so that whoever wakes up on a new term finds them started.
        participant.observers[:0] = [self.jobs, self]

    def run_began(self, driver: Driver[Any], stack: AsyncExitStack) -> None:
        # These load the state machine's messages, which `import aioleader` leaves out for speed.
        from aioleader._features.eligibility import Eligibility
        from aioleader._features.events import EventRecorder
        from aioleader._features.fast_failover import FastFailover

        if self.records_events:
            driver.observers.append(EventRecorder(driver, *self._events))
        if driver.proofs:
            driver.observers.append(FastFailover(driver, driver.proofs))
        # Use the options as the user gave them. In `driver.options` the retry period is endless on
        # the standalone backend, so the check would never be repeated.
        options, context = self._participant.options, self._participant.context
        if check := options.eligible:
            period = options.timing.retry_period
            self.eligibility = Eligibility(driver, check, period, context, self.ready)
            stack.push_async_callback(self.eligibility.aclose)

    def common_report(self) -> dict[str, Any]:
        """The fields of `ReplicaReport`. Any thread may call this."""
        participant, driver = self._participant, self._participant.driver
        eligible = self.eligibility.answer if self.eligibility else None
        return {
            "name": participant.options.name,
            "identity": participant.identity,
            "jobs": self.jobs.reports(),
            "eligible": eligible if participant.options.eligible else True,
            "error": driver.error if driver else None,
            "healthy": not (driver and (driver.crash or driver.terms.overruns)),
        }
