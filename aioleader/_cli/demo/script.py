"""What each demo does with its processes, and the timeline that it prints."""

import asyncio
import json
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import click

from aioleader._aio import Notifier, Tasks, wait_uncancellable
from aioleader._cli.output import Table, styled
from aioleader._environment import child_environment

COLOURS = {"alpha": "cyan", "bravo": "magenta", "charlie": "yellow", "delta": "blue"}
LEASE_DURATION, SHARDS = 4, 12
WORK_TIME = 0.8  # The seconds that replicas get to work before the next is added or ended.
STEP_TIMEOUT = 60  # In seconds. Only on a broken or starved machine does a step take so long.

ReplicaArguments = dict[str, str | int | None]


class DemoScript(ABC):
    """The replicas, and what they have reported so far."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._table = Table(6, max(map(len, COLOURS)))
        self._tasks, self._changed = Tasks(), Notifier()
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._told_to_end: set[str] = set()
        self._have_proof: set[str] = set()
        self._failure: str | None = None
        self._last_warning: str | None = None
        """The last warning that any replica logged. It may explain why a step timed out."""

    async def _start(self, identity: str, arguments: ReplicaArguments) -> None:
        # The settings go in the environment, as any user could read a password in the command line.
        settings = {"AIOLEADER_DEMO": json.dumps({"identity": identity, **arguments})}
        process = self._processes[identity] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", Path(__file__).with_name("replica.py")),
            identity,
            env={**child_environment(), **settings, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=PIPE,
            stdout=PIPE,
            process_group=0,  # Ctrl-C must not reach a replica before it ignores SIGINT.
        )
        self._show(time.monotonic(), identity, f"starts as process {process.pid}")
        self._tasks.spawn(self._read_events(identity, process))

    async def aclose(self) -> None:
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                process.kill()
        await wait_uncancellable(
            asyncio.gather(*(process.wait() for process in self._processes.values()))
        )
        await self._tasks.close(grace=1)

    @abstractmethod
    async def run(self, arguments: ReplicaArguments) -> None: ...

    def _end(self, identity: str, text: str, order: bytes | None) -> None:
        """Send a replica the order `b"stop"` or `b"freeze"`, or with `None` kill it."""
        self._told_to_end.add(identity)
        self._show(time.monotonic(), identity, styled(text, "red"))
        process = self._processes[identity]
        if order is None:
            with suppress(ProcessLookupError):
                process.kill()
        elif process.stdin:
            process.stdin.write(order)

    async def _until(self, condition: Callable[[], object], what: str) -> None:
        try:
            async with asyncio.timeout(STEP_TIMEOUT):
                await self._changed.until(lambda: self._failure or condition())
        except TimeoutError:
            cause = self._last_warning or "no process gave a reason"
            self._failure = f"{STEP_TIMEOUT} s passed before {what}: {cause}"
        if self._failure:
            raise click.ClickException(self._failure)

    async def _read_events(self, identity: str, process: asyncio.subprocess.Process) -> None:
        while process.stdout and (line := await process.stdout.readline()):
            self._on_event(identity, *json.loads(line))
            self._changed.notify()
        status = await process.wait()
        if identity not in self._told_to_end:
            self._failure = self._failure or f"{identity} ended early, with status {status}"
        self._changed.notify()

    def _on_event(self, identity: str, when: float, event: str, detail: str) -> None:
        match event:
            case "has proof" if identity not in self._have_proof:
                self._have_proof.add(identity)
                self._show(when, identity, "finds that the kernel has freed the holder's lock")
            case "warns":
                self._last_warning = detail
            case "fails":
                self._failure = self._failure or detail

    def _show(self, when: float, identity: str, text: str) -> None:
        clock = styled(f"{when - self._began:5.2f} s", dim=True)
        self._table.show([clock, styled(identity, COLOURS[identity]), text])
