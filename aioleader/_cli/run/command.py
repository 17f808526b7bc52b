"""`aioleader run`: a command that runs only while this process leads."""

import asyncio
import errno
import logging
import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from aioleader._aio import log
from aioleader._cli.options import Where, duration_option, timing_options, where_options
from aioleader._cli.run import guard
from aioleader._cli.run.guard_client import CannotStart, Guarded, Outcome, guarded
from aioleader._cli.run.pid1 import fork_off_init
from aioleader._core.errors import LeadershipLost
from aioleader._election import Election
from aioleader._runtime.observer import Observer
from aioleader._runtime.run import Run

LOST = os.EX_TEMPFAIL

_ENDS_THE_WAIT = (*guard.STOPPING, signal.SIGHUP, signal.SIGQUIT)


class _TakesCommand(click.Command):
    """Insists on `--`. Without it, the `-n` of `echo -n` would choose a cluster's namespace."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        command = args[end + 1 :]
        try:
            rest = super().parse_args(ctx, args[:end])
        except click.NoSuchOption:
            if command:
                raise
            rest = []
        if (rest or not command) and not ctx.resilient_parsing:
            ctx.fail("Put the command after --, as in: aioleader run billing -- ./bill --all")
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND [ARG]..."]


@click.command(cls=_TakesCommand, context_settings={"allow_extra_args": True})
@click.argument("name")
@click.option("--rejoin", is_flag=True, help="Campaign again after a loss, and start afresh.")
@click.option("--identity", help="This replica's name in the Lease. Default: a unique one.")
@timing_options
@duration_option("--shutdown-grace", "The longest time from SIGTERM to SIGKILL.", "20s")
@click.option("-q", "--quiet", is_flag=True, help="Log only warnings and errors.")
@where_options
def run_command(
    name: str, command: list[str], where: Where, rejoin: bool, quiet: bool, **options: Any
) -> int:
    """Run a command only while leading.

    Waits for the Lease NAME, then runs COMMAND with AIOLEADER_TOKEN and AIOLEADER_IDENTITY set.
    On a loss its process group gets SIGTERM, then SIGKILL before the Lease expires.

    The exit status is the command's, or 75 if the term ended first.
    """
    _check_program(command[0])
    election = Election(name, backend=where.choose().backend, namespace=where.namespace, **options)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.addFilter(_is_no_overrun)
    fork_off_init()
    return asyncio.run(_Supervisor(election, command, rejoin=rejoin).run())


def _is_no_overrun(record: logging.LogRecord) -> bool:
    """A supervisor that wakes from a freeze sees one, though its guard ended the command."""
    return ": overrun:" not in str(record.msg)


def _check_program(program: str) -> None:
    """A replica that cannot run the command should not take the Lease from one that can."""
    if not shutil.which(program):
        exists = shutil.which(program, os.F_OK) or (os.sep in program and Path(program).is_dir())
        code = errno.EACCES if exists else errno.ENOENT
        raise CannotStart(program, OSError(code, os.strerror(code)))


class _Supervisor(Observer):
    def __init__(self, election: Election, command: Sequence[str], *, rejoin: bool) -> None:
        self._election, self._command, self._rejoin = election, command, rejoin
        self._guarded: Guarded | None = None
        self._stopped_by: int | None = None
        election._observers.append(self)

    async def run(self) -> int:
        loop, run = asyncio.get_running_loop(), self._election._new_run()
        for number in guard.catchable():
            loop.add_signal_handler(number, self._on_signal, number, run)
        loop.add_signal_handler(signal.SIGTSTP, log.warning, "a candidate cannot be suspended")
        async with run.open():
            while (status := await self._one_term(run)) is None:
                log.info("%s: the command has stopped; campaigning again", self._election.name)
        return status

    async def _one_term(self, run: Run) -> int | None:
        """Wait for a term and run the command. Returns the exit status, or `None` to rejoin."""
        election, status = self._election, None
        async with guarded(self._command, election.identity, election._timing) as self._guarded:
            try:
                term = await (run.next_term() if self._rejoin else run.first_term(None))
            except LeadershipLost:
                return 128 + (self._stopped_by or signal.SIGTERM)
            with suppress(LeadershipLost), term._work.block():
                status = LOST
                try:
                    status = self._status(await self._guarded.run(term))
                finally:
                    if status is not None:
                        run.stop()  # While this still counts as work, so no second term begins.
        return status

    def _status(self, outcome: Outcome) -> int | None:
        if self._stopped_by or not outcome.cut_short:
            log.info("%s: the command ended with status %d", self._election.name, outcome.status)
            return outcome.status
        if self._rejoin:
            return None
        log.warning(
            "%s: the term ended before the command; --rejoin would campaign again",
            self._election.name,
        )
        return LOST

    def _on_signal(self, number: int, run: Run) -> None:
        if self._guarded and self._guarded.running:
            self._guarded.send_signal(number)
            if number in guard.STOPPING:
                self._stopped_by = number
        elif number in _ENDS_THE_WAIT:
            self._stopped_by = number
            run.stop()

    def overran(self) -> None:
        if self._guarded and self._guarded.has_processes:
            log.error("the command outlived SIGKILL and the Lease, so another may run beside it")

    def renewed(self, latency: float) -> None:
        if self._guarded:
            self._guarded.extend()
