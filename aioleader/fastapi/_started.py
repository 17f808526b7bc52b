"""Noticing an application that never runs what its routes are for, or mistakes it for a leader."""

from weakref import WeakSet

from aioleader._core.errors import ConfigurationError
from aioleader._election.election import Election, candidate_of
from aioleader._features.reports import Report
from aioleader._log import log
from aioleader.shards._report import ShardsReport
from aioleader.shards._shards import Shards, replica_of

_warned: WeakSet[Election | Shards] = WeakSet()


def checked_report(election: Election) -> Report:
    if candidate_of(election).backend is None:
        _warn_once(
            election,
            "%s: the election was never started, so this replica cannot lead: use "
            "FastAPI(lifespan=election.lifespan), or election.running() in your own lifespan",
        )
    return election.report()


def checked_shards_report(shards: Shards) -> ShardsReport:
    if replica_of(shards).backend is None:
        _warn_once(
            shards,
            "%s: the shards were never started, so this replica can own none: use "
            "FastAPI(lifespan=shards.lifespan), or shards.running() in your own lifespan",
        )
    return shards.report()


def _warn_once(about: Election | Shards, message: str) -> None:
    if about not in _warned:
        _warned.add(about)
        log.warning(message, about.name)


def refuse_shards(election: object, user: str) -> None:
    if isinstance(election, Shards):
        raise ConfigurationError(
            f"{user} needs an Election, and {election!r} have no leader: in the route, look for "
            "shards.shard_for(key) in shards.owned, or else redirect to shards.owner(shard)"
        )
