"""A cluster in memory, with faults on demand."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime
from typing import Any

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_name
from aioleader._core.proofs import Proofs
from aioleader._core.record import Record, Spec, format_time
from aioleader._core.store import Store
from aioleader._core.timing import INT32_MAX
from aioleader._election.election import Election
from aioleader.backends import Backend
from aioleader.backends._base import Provider
from aioleader.backends._choice import default_backend
from aioleader.backends._memory import MemoryLeases, MemoryStore
from aioleader.shards import Shards
from aioleader.testing._clock import FakeWallClock
from aioleader.testing._driver import FakeDriver
from aioleader.testing._process import FakeProcess
from aioleader.testing._proofs import Deaths, FakeProofs


class FakeCluster(Backend):
    """A backend in memory, for tests.

    Its methods may be called from any thread. The faults work on `Shards` as on an election.
    `exit_on` is ignored, as it would end the test runner. Give each `leader()` call that plays a
    replica its own `identity`, or the calls queue as in one process. Only this backend works on
    virtual time, since the others wait on real files and sockets.
    """

    def __init__(self) -> None:
        self._fake = FakeProvider()

    @property
    def _provider(self) -> "FakeProvider":
        return self._fake

    def now(self) -> datetime:
        """The time of day that schedules on this cluster go by, in UTC.

        It starts at the real time, and moves with the event loop's time, virtual or not.
        """
        return datetime.fromtimestamp(self._fake.wall_clock.now(), UTC)

    def set_time(self, moment: datetime) -> None:
        """Set the time of day that schedules go by. `moment` needs a time zone. No time passes for
        terms or for sleeps.
        """
        if not isinstance(moment, datetime) or moment.utcoffset() is None:
            raise ConfigurationError(
                f"set_time() needs a datetime with a time zone, not {moment!r}: add tzinfo=UTC"
            )
        self._fake.wall_clock.set(moment.timestamp())

    def holder(self, name: str, *, namespace: str = "default") -> str | None:
        """Who holds the Lease `name`, as the cluster has it."""
        record = self._fake.leases(namespace).records.get(check_name(name))
        return (record.spec.holder or None) if record else None

    def cut_off(self, candidate: Election | Shards | str) -> None:
        """Cut an election, or an identity, off from the cluster, as a network fault would."""
        self._fake.cut_off.add(_identity(candidate))

    def heal(self, candidate: Election | Shards | str) -> None:
        """Undo `cut_off`."""
        self._fake.cut_off.discard(_identity(candidate))
        self._fake.deaths.notify_all()

    def kill(self, candidate: Election | Shards | str) -> None:
        """Crash a running election, or identity. Its work is cancelled, nothing more of it reaches
        the cluster, and another leads after the expiry, or 10 ms later if both have
        `fast_failover`. To start it again, leave its `running()` block or cancel its `run()`, and
        enter anew.

        Unlike in a real crash, `finally` clauses run up to their first `await`, threads run on, and
        a `leader()` or `lead()` block raises `LeadershipLost`. No listener is called.
        """
        for process in self._running(candidate):
            process.kill()

    def freeze(self, candidate: Election | Shards | str) -> None:
        """Pause a running election, or identity, until `thaw` or until it is stopped. It neither
        renews nor notices anything, and its jobs and scheduled runs are paused, while its clock
        runs on.

        Threads, child processes, and `leader()` and `lead()` blocks run on, though their saves wait
        for the thaw or raise. A paused job also runs on when an anyio cancel scope in it times out.
        """
        for process in self._running(candidate):
            process.freeze()

    def thaw(self, candidate: Election | Shards | str) -> None:
        """Undo `freeze`. A job that was due takes one step before the election can cancel it."""
        for process in self._fake.processes(_identity(candidate)):
            process.thaw()

    def _running(self, candidate: Election | Shards | str) -> list[FakeProcess]:
        identity = _identity(candidate)
        if processes := self._fake.processes(identity):
            return processes
        raise ConfigurationError(
            f"no candidate {identity!r} is running on this cluster: enter its running() block "
            "first, or give the task of its run() time to start"
        )

    def hand_over(self, name: str, to: str = "outsider", *, namespace: str = "default") -> None:
        """Give the Lease to the made-up holder `to` until `release`. Any term ends at once."""
        self._overwrite(name, namespace, holder=to, duration=INT32_MAX, handovers=1)

    def release(self, name: str, *, namespace: str = "default") -> None:
        """Release a Lease that `hand_over` gave away, so that a candidate takes it at once.

        Raises:
            ConfigurationError: A candidate holds it. Use that election's `resign()`.
        """
        record = self._fake.leases(namespace).records.get(check_name(name))
        if record and record.term_annotation:
            raise ConfigurationError(
                f"the Lease {name!r} is held by a candidate, not an outsider: have it resign(), "
                "or call hand_over() first"
            )
        self._overwrite(name, namespace, holder="", duration=1, handovers=0)

    @contextmanager
    def as_default(self) -> Iterator["FakeCluster"]:
        """Make this the backend of everything that starts inside the block and was given no backend
        object. It replaces a backend's name or URL too.

        A component that needs Kubernetes raises `ConfigurationError`, and reaches no cluster.
        """
        with default_backend(self):
            yield self

    def _overwrite(
        self, name: str, namespace: str, holder: str, duration: int, handovers: int
    ) -> None:
        leases, now = self._fake.leases(namespace), format_time(self._fake.wall_clock.now())
        with leases.lock:
            base = leases.records.get(check_name(name)) or Record()
            spec = Spec(holder, duration, now, now, base.spec.transitions + handovers)
            leases.write(name, attrs.evolve(base, spec=spec, term_annotation=None, resign=None))


class FakeProvider(Provider):
    may_exit = False
    wall_clock: FakeWallClock

    def __init__(self) -> None:
        self.wall_clock = FakeWallClock()
        self.cut_off: set[str] = set()
        self._namespaces: dict[str, MemoryLeases] = {}
        # Each running candidate's identity and process, by its store.
        self._processes: dict[Store, tuple[str, FakeProcess]] = {}
        self.driver_factory = self._make_driver
        self.deaths = Deaths()

    def _make_driver(self, *arguments: Any) -> FakeDriver[Any]:
        def kill_and_prove() -> None:
            driver.kill()
            if driver.proofs and driver.proofs.own:
                self.deaths.add(driver.proofs.own)

        process = FakeProcess(kill_and_prove)
        driver = FakeDriver[Any](process, *arguments)
        self._processes[driver.store] = driver.identity, process
        return driver

    def processes(self, identity: str) -> list[FakeProcess]:
        return [each for owner, each in list(self._processes.values()) if owner == identity]

    def leases(self, namespace: str | None = None) -> MemoryLeases:
        return self._namespaces.setdefault(namespace or "default", MemoryLeases())

    @asynccontextmanager
    async def open(self, namespace: str | None, identity: str = "") -> AsyncIterator[Store]:
        def is_cut_off() -> bool:
            _, process = self._processes.get(store, (None, None))
            return identity in self.cut_off or bool(process and process.killed)

        store = MemoryStore(self.leases(namespace), namespace or "default", is_cut_off)
        try:
            yield store
        finally:
            store.close()
            self._processes.pop(store, None)

    @asynccontextmanager
    async def open_proofs(self, namespace: str | None, identity: str) -> AsyncIterator[Proofs]:
        yield FakeProofs(self.deaths, lambda: identity in self.cut_off)


def _identity(candidate: Election | Shards | str) -> str:
    if not isinstance(candidate, Election | Shards | str):
        raise ConfigurationError(
            f"{candidate!r} is no candidate: pass an Election, Shards or an identity. If it came "
            "from holder(), wait until someone leads"
        )
    return candidate if isinstance(candidate, str) else candidate.identity
