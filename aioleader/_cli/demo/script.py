"""The steps of the demo, and the timeline that it prints."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE

import attrs
import click

from aioleader._aio import Notifier, Tasks, wait_uncancellable
from aioleader._cli.demo import replica
from aioleader._cli.output import Table, format_seconds, styled
from aioleader._core.names import printable

COLOURS = {"alpha": "cyan", "bravo": "magenta", "charlie": "yellow", "delta": "blue"}
WORK_TIME = 0.8  # How long each leader works before it is ended.
STEP_TIMEOUT = 60  # Only a broken or starved machine comes near it.

ReplicaArguments = dict[str, str | None]


@attrs.frozen
class _Term:
    holder: str
    token: str
    began: float


class DemoScript:
    """The replicas, and what they have reported so far."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._table = Table(6, max(map(len, COLOURS)))
        self._tasks, self._changed = Tasks(), Notifier()
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._joined: set[str] = set()
        self._told_to_end: set[str] = set()
        self._have_proof: set[str] = set()
        self._terms: list[_Term] = []
        self._work_ended: dict[str, float] = {}
        self._failure: str | None = None
        self._last_warning: str | None = None  # A replica's, which may explain a step's timeout.

    async def _start(self, identity: str, arguments: ReplicaArguments) -> None:
        process = self._processes[identity] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", replica.__file__),
            json.dumps({"identity": identity, **arguments}),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=PIPE,
            stdout=PIPE,
            process_group=0,  # Keeps Ctrl-C from one that is still starting.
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

    async def run(self, arguments: ReplicaArguments) -> None:
        for identity in COLOURS:
            await self._start(identity, arguments)
        await self._until(lambda: self._terms and len(self._joined) == len(COLOURS), "all joined")
        handover = await self._hand_over("gets SIGTERM, as in a rolling update", replica.STOP)
        kill = await self._hand_over("gets SIGKILL, as in a crash", None)
        proven = self._terms[-1].holder in self._have_proof
        freeze = await self._hand_over("freezes, as in a deadlock", replica.FREEZE)
        last = await self._end_leader("gets SIGTERM, as the demo is over", replica.STOP)
        await self._until(lambda: self._processes[last].returncode is not None, f"{last} ended")
        no_proof = "with no proof of death, the Lease had to expire"
        rows = [
            ("Handover after SIGTERM", handover, "the Lease was released"),
            ("Takeover after SIGKILL", kill, "the kernel proved the death" if proven else no_proof),
            ("Takeover after a freeze", freeze, "it might wake, so the Lease had to expire"),
        ]
        click.echo()
        Table().show(
            *([what, styled(format_seconds(gap), bold=True), why] for what, gap, why in rows)
        )

    async def _hand_over(self, text: str, order: bytes | None) -> float:
        """End the leader, and return the time for which nobody worked."""
        old = await self._end_leader(text, order)
        await self._until(
            lambda: old in self._work_ended and self._terms[-1].holder != old, "another led"
        )
        return self._terms[-1].began - self._work_ended[old]

    async def _end_leader(self, text: str, order: bytes | None) -> str:
        """Give the leader an order (see `replica._watch_stdin`), or with `None` kill it."""
        await asyncio.sleep(WORK_TIME)
        holder = self._terms[-1].holder
        self._told_to_end.add(holder)
        self._show(time.monotonic(), holder, styled(text, "red"))
        process = self._processes[holder]
        if order is None:
            self._work_ended[holder] = time.monotonic()
            with suppress(ProcessLookupError):
                process.kill()
        elif process.stdin:
            process.stdin.write(order)
        return holder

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
            case "sees" if identity not in self._joined:
                self._joined.add(identity)
                if detail != identity:
                    self._show(when, identity, styled(f"waits for {printable(detail)}", dim=True))
            case "leads":
                self._show(when, identity, self._begin(_Term(identity, detail, when)))
            case "cleaned up":
                self._work_ended[identity] = when
                self._show(when, identity, "finishes its cleanup, then releases the Lease")
            case "frozen":
                self._work_ended[identity] = when
            case "has proof" if identity not in self._have_proof:
                self._have_proof.add(identity)
                self._show(when, identity, "finds that the kernel has freed the holder's lock")
            case "warns":
                self._last_warning = detail
            case "fails":
                self._failure = self._failure or detail

    def _begin(self, term: _Term) -> str:
        text = f"{styled('leads', 'green', bold=True)} with token {term.token}"
        if self._terms and (ended := self._work_ended.get(self._terms[-1].holder)):
            text += f", after a gap of {format_seconds(term.began - ended)}"
        self._terms.append(term)
        self._work_ended.pop(term.holder, None)  # On a starved machine one may lead twice.
        return text

    def _show(self, when: float, identity: str, text: str) -> None:
        clock = styled(f"{when - self._began:5.2f} s", dim=True)
        self._table.show([clock, styled(identity, COLOURS[identity]), text])
