"""What users get from `election.schedules`. `import aioleader` loads this, so it imports little."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted

if TYPE_CHECKING:
    from aioleader._features.schedules.schedules import Schedules

C = TypeVar("C")


class UnknownScheduleError(ConfigurationError, KeyError):
    """It is a `KeyError` too, so that `in` and `get` work on the mapping of schedules."""

    __str__ = Exception.__str__  # A KeyError would put its message in quotes.

    @classmethod
    def among(cls, known: Collection[str], name: object, owner: str) -> UnknownScheduleError:
        listed = f"its schedules are {', '.join(map(quoted, sorted(known)))}"
        return cls(f"{owner} has no schedule {quoted(name)}: {listed if known else 'it has none'}")


class Controls(Mapping[str, C]):
    """The schedules of an election or of a set of shards, by name."""

    def __init__(self, schedules: Schedules, make: Callable[[Schedules, str], C]) -> None:
        self._schedules, self._make = schedules, make

    def __getitem__(self, name: str) -> C:
        if name not in (known := self._schedules.by_name):
            raise UnknownScheduleError.among(known, name, self._schedules.name)
        return self._make(self._schedules, name)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._schedules.by_name))

    def __len__(self) -> int:
        return len(self._schedules.by_name)


class ScheduleControl:
    """Operates one schedule, from any replica. Get it from `election.schedules[name]`.

    Each method sends a request to the leader, and returns once the leader has recorded it. The
    request then survives a crash. A call may be awaited on any event loop, so sync code can pass it
    to `asyncio.run`.

    Raises:
        TimeoutError: No leader recorded the request within a lease duration. The message says
            whether the request may still be carried out.
        ConfigurationError: Too many requests are waiting.
        BackendError: The backend refused the request, or its Lease was deleted meanwhile.
        AioleaderError: The election is not running.
    """

    def __init__(self, schedules: Schedules, name: str) -> None:
        self._schedules, self._name = schedules, name

    async def trigger(self, *, due: datetime | None = None) -> None:
        """Add one extra run, even during a pause. It starts after any run in progress, and does not
        change when the regular runs are due.

        Args:
            due: The `run.due` of a run to make up: a past time with a zone, which is kept to the
                millisecond. Default: now. Triggers without `due` that have not started yet merge
                into one run.
        """
        await self._schedules.send("trigger", self._name, due=due)

    async def pause(self) -> None:
        """Start no regular run, or retry of one, until `resume()`. A run in progress finishes."""
        await self._schedules.send("pause", self._name)

    async def resume(self) -> None:
        """End a pause. The schedule's `missed=` decides which missed runs are made up."""
        await self._schedules.send("resume", self._name)

    async def cancel(self) -> None:
        """Cancel the run in progress and give it up, without waiting for its cleanup.

        With no run in progress, it gives up the next pending retry, or else the next triggered run.
        If there is none of these, it returns at once. A cancel does not count as a failure.
        """
        await self._schedules.send("cancel", self._name)
