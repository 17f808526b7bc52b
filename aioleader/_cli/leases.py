"""Leases as an onlooker sees them, on either backend. Nothing here joins an election."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import click

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.names import check_name
from aioleader._core.record import Json, Record, decode
from aioleader.backends import Backend, KubernetesBackend, LocalBackend
from aioleader.backends._base import provider_of
from aioleader.backends._local_file import LeaseFile

if TYPE_CHECKING:
    from aioleader._kube.connection import OpenCluster

TIMEOUT = 10.0
IDLE_WATCH = 30.0

OnEvent = Callable[[str, Record | None, int], None]


class Leases(ABC):
    """The Leases of a namespace, or with a `name` only that one, which needs no right to list."""

    name: str | None
    place: str
    poll_period: float

    @abstractmethod
    async def read(self) -> dict[str, Record]: ...

    def watch(self, tasks: Tasks, on_event: OnEvent) -> Callable[[], bool]:
        """Start a watch where there is such a thing. The result tells whether it works."""
        return lambda: False

    async def read_named(self) -> Record:
        for record in (await self.read()).values():
            return record
        raise click.ClickException(
            f"there is no Lease {self.name!r} in {self.place}: check the name, -n and --context"
        )


@asynccontextmanager
async def open_leases(
    backend: Backend, namespace: str | None, name: str | None
) -> AsyncIterator[Leases]:
    if name is not None:
        check_name(name)
    if isinstance(backend, KubernetesBackend):
        async with provider_of(backend).connect() as connection:
            yield ClusterLeases(connection, name)
    elif isinstance(backend, LocalBackend):
        yield LocalLeases(backend, namespace, name)
    else:
        raise click.ClickException(
            "the standalone backend keeps no Leases: use --backend local or --backend kubernetes"
        )


class LocalLeases(Leases):
    poll_period = 0.05

    def __init__(self, backend: LocalBackend, namespace: str | None, name: str | None) -> None:
        self._file, self._namespace = LeaseFile(provider_of(backend).path), namespace or "default"
        self.name, self.place = name, f"namespace {self._namespace} of {provider_of(backend).path}"

    def is_blank(self) -> bool:
        try:
            return self._file.path.stat().st_size == 0 and self._file.path.is_file()
        except OSError as error:  # A read says what else is wrong.
            return isinstance(error, FileNotFoundError)

    async def read(self) -> dict[str, Record]:
        if self.is_blank():  # Reading would set it up, perhaps for the wrong owner.
            return {}
        records, _ = await off_loop(self._file.read_all, TIMEOUT)
        return {
            name: record
            for (namespace, name), record in records.items()
            if namespace == self._namespace and self.name in (None, name)
        }


class ClusterLeases(Leases):
    poll_period = 1.0

    def __init__(self, connection: "OpenCluster", name: str | None) -> None:
        from aioleader._kube.leases import leases_path

        self._connection, self._path = connection, leases_path(connection.namespace)
        self.name = name
        self.place = f"namespace {connection.namespace} at {connection.client.target.server}"

    async def read(self) -> dict[str, Record]:
        if self.name:
            with self._connection.lease(self.name) as store:
                record = await store.read(timeout=TIMEOUT)
            return {self.name: record} if record else {}
        try:
            items, _ = await self._connection.client.list(self._path, timeout=TIMEOUT)
        except BackendError as error:
            if error.status != 403:
                raise
            raise BackendError(
                f"you may not list the Leases in {self.place}: give a NAME", refused=True
            ) from None
        return dict(map(_named, items))

    def watch(self, tasks: Tasks, on_event: OnEvent) -> Callable[[], bool]:
        from aioleader._kube.watch import Watch

        def forward(kind: str, lease: Json) -> None:
            name, record = _named(lease)
            on_event(name, None if kind == "DELETED" else record, record.version)

        watch = Watch(
            self._connection.client,
            tasks,
            self._path,
            query={"fieldSelector": f"metadata.name={self.name}"} if self.name else {},
            on_event=forward,
            on_state=lambda error: None,
        )

        def works() -> bool:
            watch.restart(silent_for=IDLE_WATCH)
            return watch.error is None

        return works


def _named(lease: Json) -> tuple[str, Record]:
    record = decode(lease)
    return str(record.source["metadata"].get("name")), record
