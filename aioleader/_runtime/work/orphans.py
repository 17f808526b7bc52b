"""Finds the orphans of child processes: descendants whose parent has exited.

A shell leaves one behind for `command &`, and a program that crashes leaves its workers. The kernel
keeps no trace of where an orphan came from. So each child gets an environment variable with a name
of its own, which its descendants inherit.

A daemon starts a new session in order to outlive whoever started it, so it does not count.

One search serves all children, so that stopping hundreds of them examines each process only once.
Any thread may search. No lock is needed, since examining a process twice does no harm.
"""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from aioleader._environment import inherited_variables
from aioleader._runtime.work import procfs

LONGEST_EXEC = 0.5
"""A process's environment cannot be read during its `exec`, which is just where an orphan is after
`command &`. After this many seconds we assume that it has none, or belongs to another user."""

_VARIABLE = re.compile(rb"AIOLEADER_CHILD_[0-9a-f]{16}")

_by_variable: "WeakValueDictionary[bytes, Orphans]" = WeakValueDictionary()
_examined: set[int] = set()
_unreadable_since: dict[int, float] = {}


class Orphans:
    """The orphans of one child. Make this before the child starts, and call `mark`."""

    def __init__(self) -> None:
        self._variable = b"AIOLEADER_CHILD_" + os.urandom(8).hex().encode()
        self.start_times: dict[int, bytes] = {}
        """When each orphan that `search` has found started, by pid."""
        _by_variable[self._variable] = self
        present = procfs.possible_orphans()
        # Forget the processes that are gone, since their ids may be used again.
        _examined.intersection_update(present)
        for pid in set(_unreadable_since) - present:
            _unreadable_since.pop(pid, None)
        if len(_by_variable) == 1:  # There is no other child that they could descend from.
            _examined.update(present)

    def mark(self, given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
        """The `env=` with which to start the child, given the one that the application passed."""
        if procfs.is_usable():
            with suppress(ImportError):
                return {**(inherited_variables() if given is None else given), self._variable: b"1"}
        return given

    def running(self, child: int) -> list[int]:
        """The orphans of the process `child` that have neither exited nor become daemons."""
        return [
            pid
            for pid, began in list(self.start_times.items())
            if procfs.start_time(pid) == began and _is_in_a_session(pid, {child})
        ]


def search(children: set[int]) -> bool:
    """Look for new orphans of the processes `children`. Return True if there are surely none."""
    seen, found_none = set(children), True
    while True:
        unknown = procfs.possible_orphans() - _examined - seen
        seen |= unknown
        for pid in unknown:
            if _is_in_a_session(pid, children) and not _examine(pid):
                found_none = False
        # An orphan may exit while we look, and leave another. So list them until none is new.
        if not unknown:
            return found_none


def _examine(pid: int) -> bool:
    """Give `pid` to the children whose variables it has. Return True if it surely has none."""
    owners = []
    if began := procfs.start_time(pid):
        environment, now = procfs.environment(pid), time.monotonic()
        is_whole = environment.endswith(b"\0")
        if not is_whole and now < _unreadable_since.setdefault(pid, now) + LONGEST_EXEC:
            return False
        owners = list(filter(None, map(_by_variable.get, _VARIABLE.findall(environment))))
        for orphans in owners:
            orphans.start_times[pid] = began
    _unreadable_since.pop(pid, None)
    _examined.add(pid)
    return not owners


def _is_in_a_session(pid: int, children: set[int]) -> bool:
    """Whether `pid` is in our session, or in one that any of `children` has started for itself."""
    with suppress(OSError):
        return (session := os.getsid(pid)) in children or session == os.getsid(0)
    return False
