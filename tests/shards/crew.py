"""Real processes that share some shards, and what their work's own output shows."""

import itertools
import json
import signal
import sys
import time
from collections import defaultdict
from math import inf

import attrs

from tests.shards.team import NAME
from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import wait_until


@attrs.define
class Ownership:
    """Times are `time.monotonic()`, which all processes share."""

    shard: int
    token: int
    began: float
    ended: float = inf


class Crew:
    def __init__(self, spawn, count, program="tests.shards.worker", **options):
        self._spawn, self._count, self._program = spawn, count, program
        self._options = {"name": NAME, "count": count, "settle": 0, **options}
        self._ownerships, self._lines_read = {}, {}  # By process.

    def start(self, env=None, **options):
        command = [sys.executable, "-m", self._program, json.dumps(self._options | options)]
        process = self._spawn(command, env=env, cwd=IMPORT_ROOT)
        self._ownerships[process], self._lines_read[process] = {}, 0
        return process

    def kill(self, process):
        process.signal(signal.SIGKILL)
        killed = time.monotonic()
        process.wait()
        for ownership in self.running(process):
            ownership.ended = killed

    def ownerships(self, process):
        ownerships, lines = self._ownerships[process], process.lines[self._lines_read[process] :]
        self._lines_read[process] += len(lines)
        for line in lines:
            match line.text.split():
                case ["starts", shard, token, at]:
                    ownerships[shard, token] = Ownership(int(shard), int(token), float(at))
                case ["ends", shard, token, at]:
                    ownerships[shard, token].ended = float(at)
        return list(ownerships.values())

    def running(self, process):
        return [ownership for ownership in self.ownerships(process) if ownership.ended == inf]

    def wait_until_even(self, members, since=0.0):
        """Until `members` work on all shards, within one of each other, begun after `since`."""

        def is_even():
            running = [
                [each for each in self.running(one) if each.began > since] for one in members
            ]
            loads = [len(each) for each in running]
            shards = sorted(ownership.shard for ownership in itertools.chain(*running))
            return max(loads) - min(loads) <= 1 and shards == list(range(self._count))

        wait_until(is_even, 60)
        self.check_one_owner_at_a_time()

    def check_one_owner_at_a_time(self):
        by_shard = defaultdict(list)
        for process in self._ownerships:
            for ownership in self.ownerships(process):
                by_shard[ownership.shard].append(ownership)
        for ownerships in by_shard.values():
            for first, second in itertools.pairwise(
                sorted(ownerships, key=lambda each: each.began)
            ):
                if first.ended == inf:  # That line may still be in its pipe.
                    self._read_until_ended(first)
                assert first.ended < second.began, "two owners"
                assert first.token < second.token

    def _read_until_ended(self, ownership):
        def has_ended():
            for process in self._ownerships:
                self.ownerships(process)
            return ownership.ended < inf

        wait_until(has_ended)
