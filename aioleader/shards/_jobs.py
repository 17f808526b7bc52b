"""The jobs of shards. Each runs once for each shard, so thousands may fail together."""

import asyncio
from collections.abc import Callable
from functools import partial

import attrs

from aioleader._aio import log
from aioleader._core.names import printable
from aioleader._core.shards.masks import describe
from aioleader._features.jobs import Job, name_of
from aioleader._runtime.terms.term import Term

ShardJobFunction = Callable[[int, Term], object]

SUMMARY_PERIOD = 60.0
"""After a traceback, that job's further errors of the same type are only counted for so long."""


@attrs.define
class _Repeats:
    """The failures since the last traceback of their type."""

    timer: asyncio.TimerHandle
    count: int = 0
    shards: int = 0


class JobOfAllShards:
    """A user's function, with its failures on all shards."""

    def __init__(self, shards_name: str, function: ShardJobFunction) -> None:
        self.function, self.name = function, printable(name_of(function))
        self._shards_name = shards_name
        self._repeats: dict[type[Exception], _Repeats] = {}

    def count_as_repeat(self, shard: int, error: Exception) -> bool:
        """False for the first of its type in a period, which gets a traceback."""
        kind = type(error)
        if repeats := self._repeats.get(kind):
            repeats.count += 1
            repeats.shards |= 1 << shard
            return True
        timer = asyncio.get_running_loop().call_later(SUMMARY_PERIOD, self._summarize, kind)
        self._repeats[kind] = _Repeats(timer)
        return False

    def summarize_all(self) -> None:
        for kind in list(self._repeats):
            self._summarize(kind)

    def _summarize(self, kind: type[Exception]) -> None:
        repeats = self._repeats.pop(kind)
        repeats.timer.cancel()
        if repeats.count:
            log.error(
                "%s: the job %s raised %d more %s since its last traceback, on shards %s",
                self._shards_name,
                self.name,
                repeats.count,
                kind.__name__,
                describe(repeats.shards),
            )


class ShardJob(Job):
    """One job, for one term of one shard."""

    def __init__(self, job: JobOfAllShards, shard: int) -> None:
        super().__init__(job.name, partial(job.function, shard), restarts=True)
        self._job, self._shard = job, shard

    def describe(self) -> str:
        return f"the job {self.name} of shard {self._shard}"

    def log_failure(self, election: str, error: Exception, outcome: str) -> None:
        if self._job.count_as_repeat(self._shard, error):
            log.debug("%s: %s raised %r%s", election, self.describe(), error, outcome)
        else:
            super().log_failure(election, error, outcome)
