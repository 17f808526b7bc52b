"""One of the demo's processes: an ordinary user of the library, which prints what it does.

The demo runs this file as a script. It does not import it, because loading `Shards` would slow the
start of every command.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from typing import Any

from aioleader import AioleaderError, Election, Term
from aioleader._environment import variable
from aioleader.backends import Backend, KubernetesBackend, LocalBackend
from aioleader.shards import Shards

CLEANUP, SETTLE = 0.2, 0.5


def report(event: str, detail: object = "") -> None:
    print(json.dumps([time.monotonic(), event, str(detail)]), flush=True)


async def work(term: Term) -> None:
    report("leads", term.token)
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(CLEANUP)
        report("cleaned up")


_unreported: defaultdict[str, list[str]] = defaultdict(list)


def _report_shard(event: str, shard: int) -> None:
    """Report all shards that start or stop in one iteration of the event loop in a single line."""
    if event not in _unreported:
        asyncio.get_running_loop().call_soon(
            lambda: report(event, " ".join(_unreported.pop(event)))
        )
    _unreported[event].append(str(shard))


async def work_on_shard(shard: int, term: Term) -> None:
    _report_shard("starts", shard)
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(CLEANUP)
        _report_shard("has stopped", shard)


async def take_part(
    identity: str,
    name: str,
    path: str | None,
    *,
    shards: int,
    lease_duration: int,
    **where: str | None,
) -> None:
    """Run one replica of the demo. `shards` is the number of shards to share, or 0 to elect a
    leader. If `path` is given, the Leases are kept in that file, by the local backend."""
    backend: Backend | str | None = where.get("backend")
    if path:
        backend = LocalBackend(path)
    elif backend in (None, "kubernetes"):
        backend = KubernetesBackend(
            kubeconfig=where["kubeconfig"], context=where["context"], events=False
        )
    options: dict[str, Any] = {
        "identity": identity,
        "lease_duration": lease_duration,
        "fast_failover": bool(path),
        "backend": backend,
        "namespace": where.get("namespace"),
    }
    loop = asyncio.get_running_loop()
    threading.Thread(target=_watch_stdin, args=[loop], daemon=True).start()
    if shards:
        member = Shards(name, shards, settle=SETTLE, **options)
        member.job(work_on_shard)
        await member.run()
    else:
        await Election(
            name,
            on_started_leading=work,
            on_new_leader=lambda holder: report("sees", holder),
            **options,
        ).run()


class _ReportLogs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            report("fails" if record.levelno >= logging.ERROR else "warns", record.getMessage())
        elif "there is proof" in record.getMessage():
            report("has proof")


def _freeze() -> None:
    """Block the event loop for ever.

    SIGSTOP would not do: Windows lacks it, and it could arrive while we have the Lease file locked.
    """
    logging.disable()  # The watchdog would report the blocked loop.
    report("frozen")
    threading.Event().wait()


def _watch_stdin(loop: asyncio.AbstractEventLoop) -> None:
    """Read orders from the parent process, `aioleader demo`: to freeze, or to send ourselves
    SIGTERM. Exit when stdin closes, which means that the parent has died.

    The parent does not send SIGTERM itself, since Windows would kill this process outright.
    """
    while order := os.read(sys.stdin.fileno(), 100):
        if order == b"freeze":
            loop.call_soon_threadsafe(_freeze)
        else:
            loop.call_soon_threadsafe(signal.raise_signal, signal.SIGTERM)
    os._exit(1)


if __name__ == "__main__":
    logging.getLogger("aioleader").addHandler(_ReportLogs())
    logging.getLogger("aioleader").setLevel(logging.INFO)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent process kills this one.
    try:
        asyncio.run(take_part(**json.loads(variable("AIOLEADER_DEMO"))))
    except AioleaderError as error:
        report("fails", error)
