"""Notices an application that passes the wrong kind of object, or never starts it."""

from typing import Any
from weakref import WeakKeyDictionary

from aioleader._core.errors import ConfigurationError
from aioleader._election.election import Election, candidate_of
from aioleader._log import LogLimiter
from aioleader._runtime.participant import Participant
from aioleader.shards._shards import Shards, replica_of

_NEVER_STARTED = {
    Election: "%s: the election was never started, so this replica cannot lead: use "
    "FastAPI(lifespan=election.lifespan), or election.running() in your own lifespan",
    Shards: "%s: the shards were never started, so this replica can own none: use "
    "FastAPI(lifespan=shards.lifespan), or shards.running() in your own lifespan",
}
_limiters: WeakKeyDictionary[Election | Shards, LogLimiter] = WeakKeyDictionary()


def participant_of(subject: Election | Shards) -> Participant[Any]:
    return replica_of(subject) if isinstance(subject, Shards) else candidate_of(subject)


def warn_if_never_started(subject: Election | Shards) -> None:
    if participant_of(subject).backend is None:
        message = _NEVER_STARTED[Shards if isinstance(subject, Shards) else Election]
        _limiters.setdefault(subject, LogLimiter()).warn(None, message, subject.name)


def check_election(election: object, user: str) -> None:
    if not isinstance(election, Election):
        raise ConfigurationError(
            f"{user} needs an Election, and got {election!r}. Shards have no leader: for them, use "
            "ForwardToOwner and require_owner"
        )


def check_shards(shards: object, user: str) -> None:
    if not isinstance(shards, Shards):
        raise ConfigurationError(
            f"{user} needs Shards, and got {shards!r}. For an Election, use ForwardToLeader and "
            "require_leader"
        )
