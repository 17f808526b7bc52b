"""What users get from `shards.schedules`."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.shards.keys import LONGEST_KEY
from aioleader.shards._replica import Replica

if TYPE_CHECKING:
    from aioleader._features.schedules.schedules import Schedules


class ShardScheduleControl:
    """Operates one schedule of a `Shards`, from any replica. Get it from `shards.schedules[name]`.

    It works as `ScheduleControl` does. A `unit` is a shard's number, or with `keys=` a key.
    """

    def __init__(self, replica: Replica, schedules: Schedules, name: str) -> None:
        self._replica, self._schedules, self._name = replica, schedules, name

    async def trigger(self, unit: int | str, /, *, due: datetime | None = None) -> None:
        """Add one run for the shard or key `unit`."""
        self._check_unit(unit)
        await self._schedules.send("trigger", self._name, unit, due)

    async def pause(self) -> None:
        """Start no slot for any shard or key until `resume()`. Returns once all replicas know."""
        await self._schedules.send("pause", self._name)

    async def resume(self) -> None:
        """End a pause for all shards or keys."""
        await self._schedules.send("resume", self._name)

    async def cancel(self, unit: int | str, /) -> None:
        """Cancel the run of the shard or key `unit`."""
        self._check_unit(unit)
        await self._schedules.send("cancel", self._name, unit)

    def _check_unit(self, unit: object) -> None:
        """Raise for a shard or key that nobody runs: its trigger or cancel would wait for ever."""
        replica, count = self._replica, self._replica.shard_options.count
        name, status = replica.options.name, replica.status()
        if replica.jobs.unit_type is str:
            keys, is_text = replica.keys, isinstance(unit, str) and len(unit) <= LONGEST_KEY
            if not is_text or (keys and keys.has_list.is_set() and unit not in keys.listed.keys):
                raise ConfigurationError(
                    f"{quoted(unit)} is no key of {name!r}: give one that keys= lists, "
                    "and if it is new, call refresh() first"
                )
        elif type(unit) is not int or not 0 <= unit < count:
            raise ConfigurationError(
                f"{quoted(unit)} is no shard of {name!r}: give a number from 0 to {count - 1}"
            )
        elif status and status.count not in (None, count):
            raise ConfigurationError(
                f"{name!r} runs with count={status.count} at present, so its shard {unit} is not "
                f"the one that this replica means with count={count}: ask again after the rollout"
            )
