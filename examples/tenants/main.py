"""A service that collects each tenant's usage events, and bills for them every night.

Every replica runs this file. The data is in the PostgreSQL database at DATABASE_URL. The Leases are
in Kubernetes when it runs in a pod, or wherever AIOLEADER_BACKEND says.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Response
from psycopg import AsyncConnection
from psycopg_pool import AsyncConnectionPool

from aioleader import BackendError, Election, ScheduledRun, Term, leader
from aioleader.backends import fence_sql
from aioleader.fastapi import ForwardToOwner, require_owner, router
from aioleader.shards import Shards

DATABASE_URL = os.environ["DATABASE_URL"]
ADDRESS = os.environ.get("ADDRESS", "http://127.0.0.1:8000")  # Where other replicas reach this one.
SHARD_COUNT = int(os.environ.get("SHARD_COUNT", "64"))
LEASE_SECONDS = float(os.environ.get("LEASE_SECONDS", "15"))
SYNC_SECONDS = float(os.environ.get("SYNC_SECONDS", "300"))

MIGRATIONS = [
    """
    CREATE TABLE migrations (version integer PRIMARY KEY);
    CREATE TABLE tenants (id text PRIMARY KEY, cents_per_event integer NOT NULL DEFAULT 1);
    CREATE TABLE events (
        tenant text REFERENCES tenants,
        number bigint,
        received timestamptz NOT NULL DEFAULT now(),
        billed boolean NOT NULL DEFAULT false,
        exported boolean NOT NULL DEFAULT false,
        PRIMARY KEY (tenant, number)
    );
    CREATE TABLE invoices (tenant text, due timestamptz, cents bigint, PRIMARY KEY (tenant, due));
    """,
    fence_sql(),  # Creates the function aioleader_fence.
]

logging.basicConfig(level=logging.INFO)
log = logging.getLogger("tenants")
pool = AsyncConnectionPool(DATABASE_URL, open=False)
latest_event: dict[str, int] = {}  # Only a tenant's owner has its entry.


# These three stand in for calls to other systems.


async def fetch_event(tenant: str, after: int) -> int:
    await asyncio.sleep(1)
    return after + 1


async def fetch_price(tenant: str) -> int:
    return 2


async def upload(tenant: str, events: list[int]) -> None:
    await asyncio.sleep(0.2)


# The database.


async def count_applied_migrations() -> int:
    async with pool.connection() as conn:
        found = await conn.execute("SELECT FROM pg_tables WHERE tablename = 'migrations'")
        return found.rowcount and (await conn.execute("SELECT FROM migrations")).rowcount


async def migrate() -> None:
    if await count_applied_migrations() >= len(MIGRATIONS):
        return
    async with leader("migrations"):
        # Count again, since another replica may have migrated while this one waited for the lock.
        for version in range(await count_applied_migrations(), len(MIGRATIONS)):
            async with pool.connection() as conn:
                await conn.execute(MIGRATIONS[version])
                await conn.execute("INSERT INTO migrations VALUES (%s)", [version])
            log.info("applied migration %d", version)


async def list_tenants() -> list[str]:
    async with pool.connection() as conn:
        return [tenant async for (tenant,) in await conn.execute("SELECT id FROM tenants")]


@asynccontextmanager
async def fenced(term: Term) -> AsyncIterator[AsyncConnection]:
    """A transaction that PostgreSQL refuses once a later term has written. It keeps out a replica
    that was frozen, and wakes after another has taken over its work."""
    async with pool.connection() as conn:
        await conn.execute("SELECT aioleader_fence(%s, %s)", [term.name, term.token])
        yield conn


async def store_event(term: Term, tenant: str, number: int) -> None:
    async with fenced(term) as conn:
        # After a crash between this write and the save of the cursor, the event comes again.
        await conn.execute(
            "INSERT INTO events VALUES (%s, %s) ON CONFLICT DO NOTHING", [tenant, number]
        )
    log.info("stored %s %d with token %d", tenant, number, term.token)


# The background work. The tenants are spread over all replicas, and one leader does the billing.

shards = Shards(
    "tenants", SHARD_COUNT, keys=list_tenants, address=ADDRESS, lease_duration=LEASE_SECONDS
)
election = Election("billing", lease_duration=LEASE_SECONDS)


@shards.job
async def feed(tenant: str, term: Term) -> None:
    cursor = await term.load("cursor", default=0)  # Where the tenant's last owner stopped.
    try:
        while True:
            latest_event[tenant] = cursor
            cursor = await fetch_event(tenant, after=cursor)
            async with term.uninterrupted():  # A handover waits for the write and its save.
                await store_event(term, tenant, cursor)
                await term.save("cursor", cursor)
    finally:
        del latest_event[tenant]


@shards.schedule(every=SYNC_SECONDS, timeout=60)
async def sync(tenant: str, run: ScheduledRun) -> None:
    price = await fetch_price(tenant)
    async with fenced(run.term) as conn:
        await conn.execute("UPDATE tenants SET cents_per_event = %s WHERE id = %s", [price, tenant])
    log.info("synced %s from %s to %s with token %d", tenant, run.previous, run.due, run.term.token)


@election.schedule("30 2 * * *", tz="Europe/Berlin", timeout=3600)
async def bill(run: ScheduledRun) -> None:
    async with fenced(run.term) as conn:
        # A run that a crash interrupts is repeated, so it takes only the events not yet billed.
        await conn.execute(
            """
            WITH new AS (
                UPDATE events SET billed = true WHERE NOT billed AND received <= %(due)s
                RETURNING tenant
            )
            INSERT INTO invoices
            SELECT id, %(due)s, sum(cents_per_event) FROM new JOIN tenants ON id = tenant
            GROUP BY id
            ON CONFLICT (tenant, due) DO UPDATE SET cents = invoices.cents + excluded.cents
            """,
            {"due": run.due},
        )
    log.info("billed up to %s", run.due)


# The web application.


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with pool:  # It opens first, so that it closes only after the work has stopped.
        await migrate()
        async with election.running(), shards.running():
            yield


app = FastAPI(lifespan=lifespan)
app.include_router(router(election))  # GET /leader
app.include_router(router(shards), prefix="/shards")  # GET /shards/leader
# Whichever replica a request under /tenants/NAME reaches, it is handled by that tenant's owner.
app.add_middleware(ForwardToOwner, shards=shards, paths=["/tenants/{key}"])


@app.get("/healthz")
async def healthz() -> Response:
    healthy = election.report().healthy and shards.report().healthy
    return Response(status_code=200 if healthy else 503)


@app.put("/tenants/{tenant}", status_code=204)
async def add_tenant(tenant: str) -> None:
    async with pool.connection() as conn:
        await conn.execute("INSERT INTO tenants VALUES (%s) ON CONFLICT DO NOTHING", [tenant])
    await shards.refresh()  # This replica is the owner, so the feed starts at once.


@app.get("/tenants/{tenant}/live")
async def live(
    tenant: str, term: Annotated[Term, Depends(require_owner(shards, "tenant"))]
) -> dict[str, object]:
    return {"latest": latest_event.get(tenant), "owner": shards.identity, "token": term.token}


@app.post("/exports/{tenant}")
async def export(tenant: str) -> list[int]:
    """Upload the events that are new. Any replica may do this, but only one at a time."""
    try:
        async with leader("export", key=tenant, acquire_timeout=30) as term:
            async with pool.connection() as conn:
                query = "SELECT number FROM events WHERE tenant = %s AND NOT exported ORDER BY 1"
                events = [number async for (number,) in await conn.execute(query, [tenant])]
            await upload(tenant, events)
            async with fenced(term) as conn:
                query = "UPDATE events SET exported = true WHERE tenant = %s AND number = ANY(%s)"
                await conn.execute(query, [tenant, events])
            return events
    except TimeoutError:
        raise HTTPException(409, "Another export of this tenant is still running.") from None
    except BackendError:
        raise HTTPException(503, "The export's lock cannot be taken now.") from None
