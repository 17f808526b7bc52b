"""One namespace of a PostgreSQL database as a store."""

from functools import partial

from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import (
    ORDINARY,
    Conflict,
    Listing,
    NameFilter,
    Need,
    OpenWatch,
    Store,
    Watcher,
)
from aioleader.backends._postgres.database import Database
from aioleader.backends._postgres.watches import Subscription


class PostgresStore(Store):
    def __init__(self, database: Database, namespace: str) -> None:
        settings = database.settings
        # Some hosted poolers serve many databases of one name, and tell them apart by the user or
        # by `options`. A service or an address may also lead elsewhere than the host's name says.
        route = tuple(map(settings.parameters.get, ("options", "service", "hostaddr")))
        super().__init__((settings.server, settings.database, settings.user, route), namespace)
        self._database = database

    def place(self, name: str | None = None) -> str:
        what = f"Lease {self.namespace}/{name} in" if name else f"namespace {self.namespace} of"
        return f"{what} {self._database.settings.place}"

    def server_time(self) -> float | None:
        return self._database.server_time()

    async def prepare(self) -> None:
        await self._database.prepare()

    async def read(
        self, name: str, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return (await self.list(NameFilter(name), timeout=timeout, fresh=fresh)).records.get(name)

    async def write(
        self,
        name: str,
        record: Record,
        *,
        timeout: float,
        fresh: bool = False,
        need: Need = ORDINARY,
    ) -> Record | Conflict:
        return await self._database.write(self.namespace, name, record, timeout, fresh)

    async def delete(self, name: str, record: Record, *, timeout: float) -> Conflict | None:
        return await self._database.delete(self.namespace, name, record, timeout)

    async def list(self, names: NameFilter, *, timeout: float, fresh: bool = False) -> Listing:
        (listing,) = await self._database.read([(self.namespace, names)], timeout, fresh)
        if names.name and listing.unreadable:
            raise BackendError(listing.unreadable[names.name], refused=True)
        return listing

    def watch(self, names: NameFilter, watcher: Watcher, *, checked: bool = False) -> OpenWatch:
        subscription = Subscription(self.namespace, names, watcher)
        self._database.watches.add(subscription, report_existing=not (checked and names.name))
        return self._opened(partial(self._database.watches.remove, subscription))
