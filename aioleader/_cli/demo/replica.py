"""One of the demo's processes: an ordinary user of the library, which prints what it does."""

import asyncio
import json
import logging
import os
import sys
import threading
import time

from aioleader import AioleaderError, Election, Term
from aioleader.backends import KubernetesBackend, LocalBackend

LEASE_DURATION = 4
CLEANUP = 0.2


def tell(event: str, detail: object = "") -> None:
    print(json.dumps([time.monotonic(), event, str(detail)]), flush=True)


async def work(term: Term) -> None:
    tell("leads", term.token)
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(CLEANUP)
        tell("cleaned up")


async def campaign(identity: str, name: str, path: str | None, **cluster: str | None) -> None:
    election = Election(
        name,
        identity=identity,
        lease_duration=LEASE_DURATION,
        backend=LocalBackend(path)
        if path
        else KubernetesBackend(
            cluster["namespace"],
            kubeconfig=cluster["kubeconfig"],
            context=cluster["context"],
            events=False,
        ),
        on_started_leading=work,
        on_new_leader=lambda holder: tell("sees", holder),
    )
    await election.run()


class _Refusals(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell("fails", record.getMessage())


def _end_with_the_demo() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    logging.getLogger("aioleader").addHandler(_Refusals(logging.ERROR))
    threading.Thread(target=_end_with_the_demo, daemon=True).start()
    try:
        asyncio.run(campaign(**json.loads(sys.argv[1])))
    except AioleaderError as error:
        tell("fails", error)
