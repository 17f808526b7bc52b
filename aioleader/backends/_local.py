"""Election between the processes of one machine."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from aioleader._aio import Shared, import_off_loop
from aioleader._core.errors import ConfigurationError
from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from aioleader._core.directory import Directory, NameFilter
    from aioleader._core.proofs import Proofs
    from aioleader._core.store import Store
    from aioleader.backends._local_store import SharedFile

# The two ways to name the file. An error asks the user to change the one that is in effect.
_ARGUMENT, _VARIABLE = "path=", "AIOLEADER_LOCAL_PATH"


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
        self._local = LocalProvider(None if path is None else _absolute(path, _ARGUMENT))

    @property
    def _provider(self) -> LocalProvider:
        return self._local


class LocalProvider(Provider):
    def __init__(self, path: Path | None) -> None:
        self._given = path
        self._files = Shared(_share)
        self._proofs = Shared(_share_proofs)

    @property
    def path(self) -> Path:
        # Not XDG_STATE_HOME: a shell and a cron job that differ in it would both lead.
        default = os.environ.get(_VARIABLE) or "~/.local/state/aioleader/leases.sqlite3"
        return self._given or _absolute(default, _VARIABLE)

    @asynccontextmanager
    async def open_lease(
        self, name: str, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Store]:
        async with self._use_file() as shared:
            from aioleader.backends._local_store import LocalStore

            key = (namespace or "default", name)
            await shared.check(key)
            with closing(LocalStore(shared, key)) as store:
                yield store

    @asynccontextmanager
    async def open_directory(
        self, names: NameFilter, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Directory]:
        async with self._use_file() as shared:
            from aioleader.backends._local_store import LocalDirectory

            with closing(LocalDirectory(shared, namespace or "default", names)) as directory:
                yield directory

    @asynccontextmanager
    async def open_proofs(
        self, namespace: str | None, identity: str
    ) -> AsyncIterator[Proofs | None]:
        async with self._use_file() as shared, self._proofs.use(shared) as proofs:
            yield proofs

    def _use_file(self) -> AbstractAsyncContextManager[SharedFile]:
        return self._files.use(self.path, _ARGUMENT if self._given else _VARIABLE)


def _absolute(path: str | os.PathLike[str], setting: str) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        problem = "there is no home directory"
    except OSError:
        problem = "the working directory is gone"
    raise ConfigurationError(
        f"cannot place {path}, as {problem}: set {setting} to an absolute path"
    )


@asynccontextmanager
async def _share(path: Path, setting: str) -> AsyncIterator[SharedFile]:
    # Imported on first use, as a Python that was built without sqlite3 still serves on Kubernetes.
    await import_off_loop("aioleader.backends._local_store")
    from aioleader.backends._local_file import LeaseFile
    from aioleader.backends._local_store import SharedFile

    async with aclosing(SharedFile(LeaseFile(path, setting))) as shared:
        yield shared


def _share_proofs(shared: SharedFile) -> AbstractAsyncContextManager[Proofs | None]:
    from aioleader.backends._local_proofs import open_local_proofs

    return open_local_proofs(shared)
