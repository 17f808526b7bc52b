"""Keeps one term for each listed key of this replica's shards. Each lies within its shard's term,
and has the same token. So a key has one owner at a time, just as its shard does."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from aioleader._aio import Notifier
from aioleader._core import messages as m
from aioleader._core.errors import ConfigurationError, LossReason
from aioleader._core.names import quoted
from aioleader._core.shards.key_list import KeysByShard
from aioleader._core.shards.keys import Key, shard_of
from aioleader._core.shards.member import Member
from aioleader._core.shards.names import split_checkpoint_name
from aioleader._core.units import LEAST_GRACE, term_name
from aioleader._log import log
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import Term, state_of, term_of
from aioleader.shards._key_source import KeyOptions, KeySource

STARTS_AT_A_TIME = 100
"""How many keys start in one iteration of the event loop. Starting thousands at once would block
the loop for seconds, and delay the renewals of this replica's Lease."""


class KeyTerms(Observer):
    """Begins and ends the terms of keys while the shards run. It sets `has_list` once the user's
    `keys` function has returned its first list."""

    def __init__(
        self,
        driver: Driver[Member],
        options: KeyOptions,
        context: contextvars.Context,
        has_list: asyncio.Event,
    ) -> None:
        self.has_list = has_list
        self.owned_count = 0
        """How many keys have a term that is not being given up."""
        self.stuck: set[str] = set()
        """Keys that were removed from the list, and whose work has outlasted `shutdown_grace`."""
        self._driver, self._terms, self._count = driver, driver.terms, driver.machine.options.count
        self.listed = KeysByShard(self._count)
        self._to_start: deque[str] = deque()
        self._all_started, self._loop = Notifier(), asyncio.get_running_loop()
        # Keys whose work is stopping. They cannot start again until it has ended.
        self._ending: set[str] = set()
        # The id of the newest trigger or cancel of a schedule that `stepped` has looked at.
        self._last_request = 0
        self.source = KeySource(driver, options, context, self._on_list)

    async def wait_for_starts(self, *, refresh: bool, at_once: bool = True) -> None:
        """Wait until the listed keys of our shards have started. It works on any event loop."""
        if asyncio.get_running_loop() is not self._loop:
            call = self.wait_for_starts(refresh=refresh, at_once=at_once)
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))
            return
        if refresh:
            await self.source.refresh(at_once=at_once)
        await self._all_started.until(lambda: not self._to_start)

    def term_for(self, key: str, shard: TermState) -> Term:
        """The term for `key`, given the term of its shard. Any thread may call this."""
        term = shard.children.get(key)
        return term_of(term) if term and term.leads else _UnlistedKeyTerm(shard, key, self)

    async def started_term(self, key: str, shard: TermState) -> Term:
        """The key's own term, for a caller that got an `_UnlistedKeyTerm`."""
        # A key that is not listed may be a tenant that has just been created.
        await self.wait_for_starts(refresh=key not in self.listed.keys, at_once=False)
        if (term := shard.children.get(key)) and term.valid:
            return term_of(term)
        if shard.leads and key not in self.listed.keys:
            raise ConfigurationError(
                f"the key {quoted(key)} has no checkpoints, because keys= does not list it: add it "
                "there before you load or save for it"
            )
        return await (term or shard).refuse()

    def _on_list(self, keys: frozenset[str]) -> None:
        added, removed = self.listed.replace(keys)
        if added or removed:
            level = logging.INFO if keys else logging.WARNING
            message = "%s: keys= lists %d keys, with %d added and %d removed"
            log.log(level, message, self._driver.options.name, len(keys), len(added), len(removed))
        self._stop(removed)
        self._start(added)
        if not self.has_list.is_set():
            # Until now this replica has not joined the others, since without a list it could not
            # have run the keys of any shard.
            self.has_list.set()
            if not self._driver.options.eligible:  # Otherwise the `eligible` check reports this.
                self._driver.feed_when_ready(m.Checked(eligible=True))

    def _start(self, keys: Iterable[str]) -> None:
        is_under_way = bool(self._to_start)
        self._to_start.extend(keys)
        if self._to_start and not is_under_way:
            asyncio.get_running_loop().call_soon(self._start_some)

    def _start_some(self) -> None:
        """Begin the terms of a batch of queued keys. Skip any key that has left the list since it
        was queued, or whose shard is no longer ours."""
        by_unit = self._terms.by_unit
        for _ in range(min(STARTS_AT_A_TIME, len(self._to_start))):
            key = self._to_start.popleft()
            shard = by_unit.get(shard_of(key, self._count))
            is_wanted = key in self.listed.keys and key not in by_unit and key not in self._ending
            if shard and shard.leads and is_wanted:
                self._terms.begin_within(shard, [key], shard.token)
        if self._to_start:
            asyncio.get_running_loop().call_soon(self._start_some)
        else:
            self._all_started.notify()

    def _stop(self, keys: list[str]) -> None:
        by_unit, clock = self._terms.by_unit, self._driver.clock
        if terms := {key: term for key in keys if (term := by_unit.get(key)) and not term.reason}:
            self._terms.end_units(m.EndUnits(tuple(terms), LossReason.REMOVED, lost=False))
            grace = max(self._driver.options.timing.shutdown_grace, LEAST_GRACE)
            clock.call_at(clock.now() + grace, partial(self._after_grace, terms))

    def _after_grace(self, terms: dict[str, TermState]) -> None:
        if stuck := [key for key, term in terms.items() if self._terms.by_unit.get(key) is term]:
            self.stuck.update(stuck)
            self._terms.units_stuck(m.UnitsStuck(tuple(stuck)))

    def stepped(self) -> None:
        """Call `keys` early if an operator's trigger or cancel is for a key that belongs to one of
        our shards, but that we do not run.

        That is usually a tenant that was just created and triggered through another replica. The
        operator's call could time out before our next regular call of `keys`.
        """
        requests = self._driver.machine.overview.request_lease.queue.requests
        if not requests or requests[-1].id <= self._last_request:
            return
        leases = {each.unit for each in requests if each.id > self._last_request}
        self._last_request = requests[-1].id
        for _, key in filter(None, map(split_checkpoint_name, leases)):
            shard = isinstance(key, Key) and self._terms.by_unit.get(key.number_under(self._count))
            if shard and all(Key.of(str(each)) != key for each in shard.children):
                self.source.call_soon()

    def unit_began(self, term: TermState) -> None:
        if isinstance(term.unit, int):
            self._start(self.listed.of_shard(term.unit))
            # The shard's last owner may have had a newer list. Without an early call, the work of
            # a tenant that was just added would stand still until our next regular one.
            self.source.call_soon()
        elif isinstance(term.unit, str):
            self.owned_count += 1

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if isinstance(term.unit, str):
            self.owned_count -= 1
            self._ending.add(term.unit)

    def units_finished(self, units: Sequence[m.Unit]) -> None:
        keys = [unit for unit in units if isinstance(unit, str)]
        self._ending.difference_update(keys)
        self.stuck.difference_update(keys)
        self._start(keys)  # Only keys that were listed again during their cleanup start.


class _UnlistedKeyTerm(Term):
    """The term for a key whose shard this replica owns, but that has no term of its own here.

    It is the shard's term in all but its name and its checkpoints, which are the key's. With the
    shard's own checkpoints, all unlisted keys would overwrite each other's values.
    """

    def __init__(self, shard: TermState, key: str, keys: KeyTerms) -> None:
        super().__init__(shard)
        self._key, self._keys = key, keys

    @property
    def name(self) -> str:
        return term_name(self._state.lease.name, self._key)

    async def save(self, key: str, value: object) -> None:
        await (await self._keys.started_term(self._key, state_of(self))).save(key, value)

    async def load(self, key: str, default: Any = None) -> Any:
        return await (await self._keys.started_term(self._key, state_of(self))).load(key, default)


class ShardTermAboveKeys(Term):
    """A shard's own term, with `keys=`. It refuses `save` and `load`. Checkpoints are kept either
    for shards or for keys, never both (rule 'shard 13' in docs/protocol.md), so one save for a
    shard would make every key's next load raise."""

    async def save(self, key: str, value: object) -> None:
        raise self._no_checkpoints()

    async def load(self, key: str, default: Any = None) -> Any:
        raise self._no_checkpoints()

    def _no_checkpoints(self) -> ConfigurationError:
        return ConfigurationError(
            "with keys=, checkpoints belong to keys and not to shards: use the term that the job "
            "is given, or shards.term_for(key)"
        )
