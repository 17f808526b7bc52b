"""Election between the processes of one machine."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from aioleader._aio import Shared, import_off_loop
from aioleader._core.errors import ConfigurationError
from aioleader._core.store import Store
from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from aioleader.backends._local_store import Connection


class LocalBackend(Backend):
    """Elects one leader among the processes of one machine, through a SQLite file.

    Args:
        path: The file, on a local disk. Default: `AIOLEADER_LOCAL_PATH`, else
            `~/.local/state/aioleader/leases.sqlite3`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        named = isinstance(path, str | os.PathLike) and os.fspath(path) not in ("", ":memory:")
        if path is not None and not named:
            raise ConfigurationError(
                f"path={path!r} names no file: give the path of one that all candidates share"
            )
        self._local = LocalProvider(None if path is None else _absolute(path))

    @property
    def _provider(self) -> "LocalProvider":
        return self._local


class LocalProvider(Provider):
    def __init__(self, path: Path | None) -> None:
        self._given = path
        self._connections = Shared(_connect)

    @property
    def path(self) -> Path:
        # Not XDG_STATE_HOME: a shell and a cron job that differ in it would both lead.
        default = (
            os.environ.get("AIOLEADER_LOCAL_PATH") or "~/.local/state/aioleader/leases.sqlite3"
        )
        return self._given or _absolute(default)

    @asynccontextmanager
    async def open_lease(
        self, name: str, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Store]:
        async with self._connections.use(self.path) as connection:
            with connection.lease(name, namespace or "default") as store:
                yield store


def _absolute(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise ConfigurationError(
            f"cannot place {path}, as there is no home directory: set AIOLEADER_LOCAL_PATH to an "
            "absolute path"
        ) from None


@asynccontextmanager
async def _connect(path: Path) -> AsyncIterator["Connection"]:
    await import_off_loop("aioleader.backends._local_store")
    from aioleader.backends._local_store import connect

    async with connect(path) as connection:
        yield connection
