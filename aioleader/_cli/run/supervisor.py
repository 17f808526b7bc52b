"""The process that the user starts: it holds the Lease, while a helper process (the guard) runs the
command."""

import asyncio
import errno
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from aioleader._cli.run import guard
from aioleader._cli.run.guard_client import CannotStart, GuardClient, Outcome, start_guard
from aioleader._cli.run.pid1 import fork_off_init
from aioleader._core.errors import LeadershipLost
from aioleader._election.candidate import Candidate
from aioleader._election.election import Election, candidate_of
from aioleader._environment import find_program
from aioleader._log import log
from aioleader._runtime.observers import Observer
from aioleader.backends._local.proofs import LocalProofs

LOST = os.EX_TEMPFAIL
"""The exit status when the term ended before the command did."""

_ENDS_THE_WAIT = (*guard.STOPPING, signal.SIGHUP, signal.SIGQUIT)
"""The signals that end `aioleader run` while no command runs. Others are ignored at such times."""
_CANNOT_SUSPEND = "ignoring Ctrl-Z, because a suspended process could not renew the Lease"


def supervise(name: str, command: Sequence[str], *, rejoin: bool, **options: Any) -> int:
    """Run `command` while leading, and return the exit status. `options` are `Election`'s."""
    _check_program(command[0])
    candidate = candidate_of(Election(name, **options))
    # A helper process (the guard) kills a command that will not stop, so this process never has to
    # exit to end stuck work.
    candidate.options = attrs.evolve(candidate.options, log_stuck_work=False, exit_on="never")
    fork_off_init()
    return asyncio.run(_Supervisor(candidate, command, rejoin=rejoin).run())


def _check_program(program: str) -> None:
    """Raise if `program` cannot be run, so that we do not take the Lease only to fail at once."""
    if not find_program(program):
        exists = find_program(program, os.F_OK) or (os.sep in program and Path(program).is_dir())
        code = errno.EACCES if exists else errno.ENOENT
        raise CannotStart(program, OSError(code, os.strerror(code)))


class _Supervisor(Observer):
    """Campaigns, runs the command in each term, and passes signals on to it."""

    def __init__(self, candidate: Candidate, command: Sequence[str], *, rejoin: bool) -> None:
        self._name = candidate.options.name
        self._candidate, self._command, self._rejoin = candidate, command, rejoin
        self._guard: GuardClient | None = None
        self._stopped_by: int | None = None
        candidate.observe(self)

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        for number in guard.signals_to_catch():
            loop.add_signal_handler(number, self._on_signal, number)
        loop.add_signal_handler(signal.SIGTSTP, log.warning, _CANNOT_SUSPEND)
        async with self._candidate.open():
            while (status := await self._one_term()) is None:
                log.info("%s: the command has stopped; campaigning again", self._name)
        return status

    async def _one_term(self) -> int | None:
        """Wait for a term and run the command. Returns the exit status, or `None` to rejoin."""
        candidate, timing, status = self._candidate, self._candidate.options.timing, None
        proofs = candidate.driver.proofs if candidate.driver else None
        lock = proofs.lock if isinstance(proofs, LocalProofs) else None
        async with start_guard(self._command, candidate.identity, timing, lock) as self._guard:
            try:
                # A refusal that lasts a whole renew deadline ends the command line with status 1.
                # With --rejoin we keep trying instead, as a service would.
                term = await candidate.next_term(give_up_if_refused=not self._rejoin)
            except LeadershipLost:
                return 128 + (self._stopped_by or signal.SIGTERM)
            with suppress(LeadershipLost), term.work.block():
                status = LOST
                try:
                    status = self._status(await self._guard.run(term))
                finally:
                    if status is not None:
                        # Stop campaigning before we leave `term.work.block()`. After that the
                        # candidate could begin another term, in which no command would run.
                        candidate.stop()
        return status

    def _status(self, outcome: Outcome) -> int | None:
        if self._stopped_by or not outcome.cut_short:
            log.info("%s: the command ended with status %d", self._name, outcome.status)
            return outcome.status
        if self._rejoin:
            return None
        log.warning(
            "%s: the term ended before the command did, so exiting. 'aioleader run --rejoin' "
            "would campaign again instead",
            self._name,
        )
        return LOST

    def _on_signal(self, number: int) -> None:
        if self._guard and self._guard.running:
            self._guard.send_signal(number)
            if number in guard.STOPPING:
                self._stopped_by = number
        elif number in _ENDS_THE_WAIT:
            self._stopped_by = number
            self._candidate.stop()

    def overran(self) -> None:
        if self._guard and self._guard.has_processes:
            log.error(
                "the command still runs after SIGKILL and the Lease has expired, so another "
                "replica may run it at the same time"
            )

    def renewed(self, latency: float) -> None:
        if self._guard:
            self._guard.send_times()
