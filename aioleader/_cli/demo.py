"""`aioleader demo`: three processes, a polite stop, a kill, and the timeline of it all."""

import asyncio
import json
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import attrs
import click

from aioleader._aio import Pulse, Tasks, outlast
from aioleader._cli import demo_replica
from aioleader._cli.options import Where, where_options
from aioleader._cli.output import Table, paint, span
from aioleader._core.errors import BackendError
from aioleader._core.names import printable

COLOURS = {"alpha": "cyan", "bravo": "magenta", "charlie": "yellow"}
WORK = 1.0  # How long each leader is left in peace.
STEP_TIMEOUT = 60  # Only a broken or starved machine comes near it.
REQUEST_TIMEOUT = 10

Settings = dict[str, str | None]


@click.command()
@where_options
def demo_command(where: Where) -> int:
    """Watch three processes elect a leader.

    One leader is stopped politely and the next is killed. The demo uses a temporary file, or
    with --backend kubernetes a Lease of its own, and removes either at the end.
    """
    if where.backend == "standalone":
        raise click.UsageError("The standalone backend elects nobody: use local or kubernetes.")
    try:
        asyncio.run(_demo(where))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    return 0


async def _demo(where: Where) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    stage = _in_cluster(where) if where.kubernetes_flag else _in_temporary_file()
    async with stage as (place, settings), AsyncExitStack() as stack:
        click.echo(f"Three processes compete for {printable(place)}.")
        click.echo(f"It expires {demo_replica.LEASE_DURATION} s after its last renewal.\n")
        play = _Play()
        stack.push_async_callback(play.close)
        for identity in COLOURS:
            await play.start(identity, settings)
        await play.perform()


@asynccontextmanager
async def _in_temporary_file() -> AsyncIterator[tuple[str, Settings]]:
    with tempfile.TemporaryDirectory(prefix="aioleader-demo-") as folder:
        path = str(Path(folder, "leases.sqlite3"))
        yield "one Lease on the local backend", {"name": "demo", "path": path}


@asynccontextmanager
async def _in_cluster(where: Where) -> AsyncIterator[tuple[str, Settings]]:
    name = f"aioleader-demo-{secrets.token_hex(3)}"
    async with where.kubernetes()._connect() as connection:
        with connection.lease(name) as lease:

            async def remove() -> None:
                request = connection.client.request
                await request("DELETE", lease.path, timeout=REQUEST_TIMEOUT, expect=(404,))

            try:
                await remove()  # Make nothing that cannot be removed.
            except BackendError as error:
                if error.status != 403:
                    raise
                raise click.ClickException(
                    f"the demo may not delete Leases in {lease.namespace}, so it would leave its "
                    "own behind: name a namespace in which you may, with -n"
                ) from None
            try:
                yield f"the {lease.place}", {"name": name, "path": None, **attrs.asdict(where)}
            finally:
                await outlast(asyncio.ensure_future(remove()))
    click.echo(f"Removed the Lease {name}.")


@attrs.frozen
class _Term:
    holder: str
    token: str
    began: float


class _Play:
    """The replicas, what they have told so far, and the script that they are put through."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._table = Table(6, max(map(len, COLOURS)))
        self._tasks, self._pulse = Tasks(), Pulse()
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._joined: set[str] = set()
        self._dismissed: set[str] = set()
        self._terms: list[_Term] = []
        self._work_ended: dict[str, float] = {}
        self._failure: str | None = None

    async def start(self, identity: str, settings: Settings) -> None:
        process = self._processes[identity] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", demo_replica.__file__),
            json.dumps({"identity": identity, **settings}),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=PIPE,
            stdout=PIPE,
            process_group=0,  # Ctrl-C is for the demo, which then ends them.
        )
        self._show(time.monotonic(), identity, f"starts as process {process.pid}")
        self._tasks.spawn(self._listen(identity, process))

    async def close(self) -> None:
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                process.kill()
        await outlast(asyncio.gather(*(process.wait() for process in self._processes.values())))
        await self._tasks.close(grace=1)

    async def perform(self) -> None:
        await self._until(lambda: self._terms and len(self._joined) == len(COLOURS), "all joined")
        polite = await self._hand_over(signal.SIGTERM, "gets SIGTERM, as in a rolling update")
        rude = await self._hand_over(signal.SIGKILL, "gets SIGKILL, as in a crash")
        last = await self._dismiss(signal.SIGTERM, "gets SIGTERM, as the demo is over")
        await self._until(lambda: self._processes[last].returncode is not None, f"{last} ended")
        click.echo()
        Table().show(
            ["Handover after SIGTERM", paint(span(polite), bold=True), "the Lease was released"],
            ["Takeover after SIGKILL", paint(span(rude), bold=True), "the Lease had to expire"],
        )

    async def _hand_over(self, number: signal.Signals, text: str) -> float:
        """Signal the leader, and return the time for which nobody worked."""
        old = await self._dismiss(number, text)
        if number is signal.SIGKILL:
            self._work_ended[old] = time.monotonic()
        await self._until(
            lambda: old in self._work_ended and self._terms[-1].holder != old, "another led"
        )
        return self._terms[-1].began - self._work_ended[old]

    async def _dismiss(self, number: signal.Signals, text: str) -> str:
        await asyncio.sleep(WORK)
        holder = self._terms[-1].holder
        self._dismissed.add(holder)
        self._show(time.monotonic(), holder, paint(text, "red"))
        with suppress(ProcessLookupError):
            self._processes[holder].send_signal(number)
        return holder

    async def _until(self, condition: Callable[[], object], what: str) -> None:
        try:
            async with asyncio.timeout(STEP_TIMEOUT):
                await self._pulse.until(lambda: self._failure or condition())
        except TimeoutError:
            self._failure = f"{STEP_TIMEOUT} s passed before {what}: try 'aioleader doctor demo'"
        if self._failure:
            raise click.ClickException(self._failure)

    async def _listen(self, identity: str, process: asyncio.subprocess.Process) -> None:
        while process.stdout and (line := await process.stdout.readline()):
            self._hear(identity, *json.loads(line))
            self._pulse.fire()
        status = await process.wait()
        if identity not in self._dismissed:
            self._failure = self._failure or f"{identity} ended early, with status {status}"
        self._pulse.fire()

    def _hear(self, identity: str, when: float, event: str, detail: str) -> None:
        match event:
            case "sees" if identity not in self._joined:
                self._joined.add(identity)
                if detail != identity:
                    self._show(when, identity, paint(f"waits for {printable(detail)}", dim=True))
            case "leads":
                self._show(when, identity, self._begin(_Term(identity, detail, when)))
            case "cleaned up":
                self._work_ended[identity] = when
                self._show(when, identity, "finishes its cleanup, then releases the Lease")
            case "fails":
                self._failure = self._failure or detail

    def _begin(self, term: _Term) -> str:
        text = f"{paint('leads', 'green', bold=True)} with token {term.token}"
        if self._terms and (ended := self._work_ended.get(self._terms[-1].holder)):
            text += f", after a gap of {span(term.began - ended)}"
        self._terms.append(term)
        self._work_ended.pop(term.holder, None)  # On a starved machine one may lead twice.
        return text

    def _show(self, when: float, identity: str, text: str) -> None:
        clock = paint(f"{when - self._began:5.2f} s", dim=True)
        self._table.show([clock, paint(identity, COLOURS[identity]), text])
