"""Noticing an application that serves an election's routes and never runs it."""

from weakref import WeakSet

from aioleader._aio import log
from aioleader._election import Election, candidate_of
from aioleader._runtime.report import Report

_warned: WeakSet[Election] = WeakSet()


def checked_report(election: Election) -> Report:
    if candidate_of(election).backend is None and election not in _warned:
        _warned.add(election)
        log.warning(
            "%s: the election was never started, so this replica cannot lead: use "
            "FastAPI(lifespan=election.lifespan), or election.running() in your own lifespan",
            election.name,
        )
    return election.report()
