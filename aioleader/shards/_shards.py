"""`Shards`, which users call. It checks options and leaves the rest to a `Replica`."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from aioleader._core.errors import ConfigurationError, LeadershipLost, LossReason
from aioleader._core.names import quoted
from aioleader._core.preference import Preference
from aioleader._core.shards.keys import shard_of
from aioleader._core.shards.member import ShardOptions
from aioleader._core.shards.names import LeaseNames, check_count
from aioleader._core.timing import Duration, Timing, seconds
from aioleader._features.callbacks import check_callback
from aioleader._features.schedules.control import Controls
from aioleader._features.schedules.run import ScheduledRun
from aioleader._runtime.options import Options
from aioleader._runtime.terms.term import Term
from aioleader.backends import Backend
from aioleader.shards._key_source import KeyOptions
from aioleader.shards._replica import Replica
from aioleader.shards._report import Owner, ShardsReport
from aioleader.shards._schedules import ShardScheduleControl

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

_Job = TypeVar("_Job", bound=Callable[[Any, Term], object])
_Scheduled = TypeVar("_Scheduled", bound=Callable[[Any, ScheduledRun], object])
_Wrapper = TypeVar(
    "_Wrapper", bound=Callable[[str, ScheduledRun], AbstractAsyncContextManager[object]]
)
_Keys = Iterable[str] | AsyncIterable[str]


class Shards:
    """One replica's part in `count` shards, which are spread evenly over all replicas.

    The options that are not listed here are those of `Election`. They apply to the replica's
    *seat*: its own Lease, through which it holds all its shards. Making one does no I/O. Nor do its
    properties, its lookups and `report`, which work from any thread.

    Args:
        name: Replicas that give the same name share the shards. Their Leases start with it, so it
            has at most 229 characters, or 205 with `keys`.
        count: The number of shards, from 1 to 4,096. They are numbered from 0.
        keys: A function, async or run in a thread, that returns the keys to work on, such as the
            ids of all tenants: up to 100,000 strings of up to 1,024 characters. Jobs and schedules
            then run for each key instead of each shard.
        keys_every: The time between two calls of `keys`.
        settle: How long a new replica waits before it takes shards from running ones, so that a
            rollout or a crash loop moves few. It gets shards that have no owner at once. Default:
            `lease_duration`.
    """

    def __init__(
        self,
        name: str,
        count: int,
        *,
        keys: Callable[[], _Keys | Awaitable[_Keys]] | None = None,
        keys_every: Duration = 30,
        settle: Duration | None = None,
        lease_duration: Duration | None = None,
        renew_deadline: Duration | None = None,
        retry_period: Duration | None = None,
        identity: str | None = None,
        backend: Backend | str | None = None,
        namespace: str | None = None,
        address: str | None = None,
        shutdown_grace: Duration = 20,
        exit_on: Literal["never", "overrun", "loss"] | None = None,
        handle_sigterm: bool = True,
        fast_failover: bool = False,
        eligible: Callable[[], bool | Awaitable[bool]] | None = None,
    ) -> None:
        if eligible is not None:
            check_callback("eligible", eligible)
        key_options, key_period = None, seconds("keys_every", keys_every)
        if keys is not None:
            LeaseNames(name).check_room_for_keys()
            check_callback("keys", keys)
            key_options = KeyOptions(keys, key_period)
        timing = Timing.checked(lease_duration, renew_deadline, retry_period, shutdown_grace)
        settle = timing.lease_duration if settle is None else seconds("settle", settle, least=0)
        shard_options = ShardOptions(LeaseNames(name), check_count(count), settle)
        options = Options(
            name=name,
            timing=timing,
            identity=identity,
            backend=backend,
            namespace=namespace,
            address=address,
            exit_on=exit_on,
            handle_sigterm=handle_sigterm,
            fast_failover=fast_failover,
            # To the state machine, waiting for the first list of keys is one more such check.
            preference=Preference(has_check=eligible is not None or keys is not None),
            eligible=eligible,
        )
        self._replica = Replica(options, shard_options, key_options)

    def __repr__(self) -> str:
        return f"Shards({self.name!r}, {self.count})"

    @property
    def name(self) -> str:
        """The name that the replicas share."""
        return self._replica.options.name

    @property
    def count(self) -> int:
        """The number of shards."""
        return self._replica.shard_options.count

    @property
    def identity(self) -> str:
        """This replica's name, as the holder of its own Lease."""
        return self._replica.identity

    @property
    def owned(self) -> Mapping[int, Term]:
        """This replica's shards now, each with its term. One that is being given up is left out."""
        self._replica.note_look_at_ownership()
        return self._replica.owned()

    def shard_for(self, key: str | bytes | int) -> int:
        """The shard of `key`, which is the same in every process and every version.

        It is the first 8 bytes of the key's SHA-256, as a big-endian number, modulo `count`. A
        `str` is hashed as UTF-8, and an `int` as its decimal text, so `7` and `"7"` go together.
        """
        return shard_of(key, self.count)

    def owner(self, shard: int) -> Owner | None:
        """Like `owner_of`, for a shard's number. But it is `None` while the other replicas use a
        different number of shards.
        """
        if type(shard) is not int or not 0 <= shard < self.count:
            raise ConfigurationError(
                f"{quoted(shard)} is no shard of {self!r}: give a number from 0 to "
                f"{self.count - 1}, such as shard_for(key)"
            )
        return self._replica.owner(shard)

    def term_for(self, key: str | bytes | int) -> Term | None:
        """The term under which this replica owns `key`, or `None` if it does not.

        Without `keys=` it is the term of the key's shard. With `keys=` it is the key's own, also
        for a key that is not listed. A `load` or `save` for such a key first refreshes the list,
        and raises `ConfigurationError` if the key is still missing.

        With `keys=`, a key in bytes must be UTF-8.
        """
        self._replica.note_look_at_ownership()
        return self._replica.term_for(key)

    def owner_of(self, key: str | bytes | int) -> Owner | None:
        """Who has `key`, listed or not, as far as this replica knows.

        `None` if nobody does, or if that is unknown. The answer may be out of date, so a replica
        that receives a forwarded HTTP request should check its own `term_for`.
        """
        return self._replica.owner_of(key)

    async def refresh(self) -> None:
        """Call `keys` now, and return once this replica has started the new keys that it owns.

        It may be awaited on any event loop, so sync code can pass it to `asyncio.run`.

        Raises:
            Exception: Whatever `keys` raised; `TimeoutError` if it hung; or `ConfigurationError` if
                its list was refused.
            RuntimeError: There is no `keys=`, or the shards are not running.
        """
        await self._replica.on_own_loop(self._replica.refresh(), LeadershipLost(LossReason.STOPPED))

    def report(self) -> ShardsReport:
        """What this replica knows now."""
        self._replica.note_look_at_ownership()
        return self._replica.report()

    def job(self, fn: _Job) -> _Job:
        """Decorate `async def fn(shard, term)` to run for each shard that this replica owns.

        With `keys=` it is `fn(key, term)`, and runs for each listed key of those shards. It is
        cancelled when this replica stops owning that shard or key. Otherwise it is like
        `Election.job` with `on_error="restart"`, for each shard or key alone.
        """
        self._replica.jobs.add_function(fn, restarts=True)
        return fn

    def schedule(
        self,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: "str | ZoneInfo | None" = None,
        name: str | None = None,
        missed: Literal["latest", "all", "skip"] = "latest",
        attempts: int = 3,
        retry_delay: Duration | None = None,
        timeout: Duration | None = None,
    ) -> Callable[[_Scheduled], _Scheduled]:
        """Decorate `async def fn(shard, run)` to run for each shard at each slot of a timetable.

        With `keys=` it is `fn(key, run)`, and runs for each key. Each shard or key has its own
        saved progress, which moves with it. Otherwise it is like `Election.schedule`.
        """
        return self._replica.jobs.schedules.decorator(
            cron, every, tz, name, missed, attempts, retry_delay, timeout
        )

    @property
    def schedules(self) -> Mapping[str, ShardScheduleControl]:
        """Each schedule by its name, to trigger, pause, resume or cancel it from any replica."""
        return Controls(self._replica.jobs.schedules, partial(ShardScheduleControl, self._replica))

    def around_runs(self, factory: _Wrapper) -> _Wrapper:
        """Wrap each try of each schedule, as `Election.around_runs` does."""
        self._replica.jobs.schedules.add_wrapper(factory)
        return factory

    async def run(self) -> NoReturn:
        """Share the shards until cancelled. It rejoins and raises as `Election.run` does."""
        await self._replica.run()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Shards"]:
        """Share the shards in the background, like `Election.running`."""
        async with self._replica.open_until_sigterm():
            yield self

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """`running()` as an ASGI lifespan, like `Election.lifespan`."""
        async with self._replica.open():
            yield


def replica_of(shards: Shards) -> Replica:
    """The internal object behind a public `Shards`, for use by aioleader's integrations."""
    return shards._replica  # noqa: SLF001  This function is the interface.
