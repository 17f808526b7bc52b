"""The least that a handover on PostgreSQL can cost: URL NAME IDENTITY."""

import asyncio
import signal
import sys

import psycopg

from benchmarks.programs.work import say, work

TAKE = "UPDATE floor SET holder = %s WHERE name = %s AND holder = ''"
RELEASE = "UPDATE floor SET holder = '' WHERE name = %s RETURNING pg_notify('floor', name)"


async def main(url, name, identity):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        await connection.execute("CREATE TABLE IF NOT EXISTS floor (name text UNIQUE, holder text)")
        await connection.execute("INSERT INTO floor VALUES (%s, '') ON CONFLICT DO NOTHING", [name])
        await connection.execute("LISTEN floor")
        while not (await connection.execute(TAKE, [identity, name])).rowcount:
            say("ready")
            async for _ in connection.notifies(stop_after=1):
                pass
        job = asyncio.create_task(work())
        await stop.wait()
        job.cancel()
        await connection.execute(RELEASE, [name])


asyncio.run(main(*sys.argv[1:]))
