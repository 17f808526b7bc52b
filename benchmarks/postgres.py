"""PostgreSQL: a handover beside a bare script and grelmicro, many elections, the fence."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

import psycopg

from aioleader.backends._postgres.schema import setup_script
from benchmarks.arena import FLOOR, OURS, Candidate, program, random_phase
from tests.support import binaries
from tests.support.paths import CHECKOUT
from tests.support.postgres import Server
from tests.support.processes import Process

GRELMICRO, GRELMICRO_VERSION = "grelmicro", "0.41.1"
ELECTIONS, SECONDS = 1000, 120


def postgres_handover(arena, trials):
    """The electors take turns, one pair at a time, on one server."""
    samples = defaultdict(list)
    programs = {
        OURS: (sys.executable, "ours"),
        FLOOR: (sys.executable, "postgres_floor"),
        GRELMICRO: (_python_with_grelmicro(), "postgres_peer"),
    }
    with Server() as server:
        url = server.database().url()
        for trial in range(trials):
            for elector, (python, module) in programs.items():
                command = [python, "-m", f"benchmarks.programs.{module}", url, f"lease-{trial}"]
                samples[f"postgres/sigterm/{elector}"].append(_handover(command))
    return samples


def _handover(command):
    with contextlib.ExitStack() as stack:

        def start(identity):
            process = stack.enter_context(Process([*command, identity], cwd=CHECKOUT))
            return Candidate(process, is_go=False)

        leader = start("leader")
        leader.wait_until_leading()
        follower = start("follower")
        follower.wait_until_ready()
        time.sleep(1)
        random_phase()
        signalled = time.monotonic()
        leader.process.signal(signal.SIGTERM)
        return follower.wait_until_leading() - signalled


def _python_with_grelmicro():
    """It needs Python 3.12, so it gets an environment of its own in the cache."""

    def install(folder, lock):
        subprocess.run([python, "-m", "venv", folder], check=True)
        wanted = f"grelmicro[postgres]=={GRELMICRO_VERSION}"
        subprocess.run([folder / "bin/pip", "install", "--quiet", wanted], check=True)

    python = binaries.python("3.12")
    return binaries.cached_folder(f"grelmicro-{GRELMICRO_VERSION}", install) / "bin/python"


def postgres_many(arena, trials):
    """One run, with commits that wait for the disk. The server counts the connections."""
    with Server(fsync="on") as server:
        database, most = server.database(), 0
        with program("many", "ours", database.url(), ELECTIONS, SECONDS) as process:
            while not process.find("^{") and process.returncode is None:
                most = max(most, database.count_sessions())
                time.sleep(0.5)
            result = json.loads(process.wait_for("^{").text)
    result |= {"connections": most, "cpu": result["cpu"] / (result["until"] - result["since"])}
    return {f"postgres/{key}": [result[key]] for key in ("all_lead", "lost", "connections", "cpu")}


def postgres_fence(arena, trials):
    """Commits do not wait for the disk here, which would hide what the fence costs."""
    with Server() as server:
        return asyncio.run(_fence(server.database().url(), trials))


async def _fence(url, trials):
    async def timed(statement, parameters):
        began = time.perf_counter()
        async with conn.transaction():
            await conn.execute(statement, parameters)
            await conn.execute("INSERT INTO invoices VALUES (%s)", ["acme"])
        return time.perf_counter() - began

    samples = defaultdict(list)
    fence = "SELECT aioleader_fence(%s, %s)"
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as conn:
        await conn.execute(setup_script(fence_only=True) + "CREATE TABLE invoices (customer text)")
        for token in range(10**15, 10**15 + trials):
            # The last trial's term has left a transaction open, as a frozen leader would.
            with contextlib.closing(psycopg.connect(url)) as frozen:
                frozen.execute(fence, ["billing", token - 1])
                samples["postgres/fence/frozen"].append(await timed(fence, ["billing", token]))
            pairs = [
                (await timed(fence, ["billing", token]), await timed("SELECT 1", None))
                for _ in range(500)
            ]
            for key, times in zip(("fenced", "plain"), zip(*pairs, strict=True), strict=True):
                samples[f"postgres/fence/{key}"].append(median(times))
    return samples
