"""Election between the processes of one machine."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from aioleader._aio import Shared, import_off_loop
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._environment import expand_home, raw_variable, variable
from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from aioleader._core.proofs import Proofs
    from aioleader._core.store import Store
    from aioleader.backends._local.store import SharedFile

# The two ways to name the file. An error asks the user to change the one that is in effect.
_ARGUMENT, _VARIABLE = "path=", "AIOLEADER_LOCAL_PATH"

# Not under XDG_STATE_HOME: a shell and a cron job that differ in it would both lead.
_DEFAULT = "~/.local/state/aioleader/leases.sqlite3"


class LocalBackend(Backend):
    """Elects one leader among the processes of one machine that use the same SQLite file.

    Args:
        path: The file, on a local disk. Default: the absolute path in `AIOLEADER_LOCAL_PATH`,
            else `~/.local/state/aioleader/leases.sqlite3`, which differs from user to user.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        named = isinstance(path, str | os.PathLike) and _trimmed(path) not in ("", ":memory:")
        if path is not None and not named:
            raise ConfigurationError(
                f"path={quoted(path)} names no file: give the path of one that all candidates share"
            )
        self._local = LocalProvider(None if path is None else _absolute_path(path, _ARGUMENT))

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
        if self._given:
            return self._given
        value = variable(_VARIABLE)
        if value and not (value.startswith("~") or Path(value).is_absolute()):
            raise ConfigurationError(
                f"{_VARIABLE}={quoted(value)} is a relative path, so processes that start in "
                "different directories would all lead: set it to an absolute path"
            )
        return _absolute_path(raw_variable(_VARIABLE) or _DEFAULT, _VARIABLE)

    @asynccontextmanager
    async def open(self, namespace: str | None, identity: str = "") -> AsyncIterator[Store]:
        async with self._use_file() as shared:
            from aioleader.backends._local.store import LocalStore

            with closing(LocalStore(shared, namespace or "default")) as store:
                yield store

    @asynccontextmanager
    async def open_proofs(
        self, namespace: str | None, identity: str
    ) -> AsyncIterator[Proofs | None]:
        async with self._use_file() as shared, self._proofs.use(shared) as proofs:
            yield proofs

    def _use_file(self) -> AbstractAsyncContextManager[SharedFile]:
        return self._files.use(self.path, _ARGUMENT if self._given else _VARIABLE)


def _trimmed(path: str | os.PathLike[str]) -> str:
    return os.fspath(path).strip()


def _absolute_path(as_written: str | os.PathLike[str], setting: str) -> Path:
    """The absolute path of the file that `setting` names."""
    name = _trimmed(as_written) or _DEFAULT
    try:
        path = expand_home(name).absolute()
        earlier = Path(as_written).expanduser().absolute()
    except (RuntimeError, OSError) as error:
        no_home = isinstance(error, RuntimeError)
        problem = "there is no home directory" if no_home else "the working directory is gone"
        raise ConfigurationError(
            f"cannot place {name}, as {problem}: set {setting} to an absolute path"
        ) from None
    if earlier != path and os.access(earlier, os.F_OK):
        _link_to_earlier_file(path, earlier)
    return path


def _link_to_earlier_file(path: Path, earlier: Path) -> None:
    """Make `path` a symlink to `earlier`, the file that an older aioleader would use.
    Older versions kept white space around the path, or around HOME, as part of the name. Their
    replicas may still be using that file, and it has the checkpoints. With a link, every process
    reaches it, whichever way its own setting is spelled."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.symlink_to(earlier)
    if path.resolve() != earlier.resolve():
        raise ConfigurationError(
            f"an earlier aioleader kept its Leases in {quoted(str(earlier))}, and {path} is not "
            "that file, so replicas could lead on both: stop them all, and keep only the file "
            "whose checkpoints you want, under the second name"
        )


@asynccontextmanager
async def _share(path: Path, setting: str) -> AsyncIterator[SharedFile]:
    # Imported on first use, as a Python that was built without sqlite3 still works on Kubernetes.
    await import_off_loop("aioleader.backends._local.store")
    from aioleader.backends._local.file import LeaseFile
    from aioleader.backends._local.store import SharedFile

    async with aclosing(SharedFile(LeaseFile(path, setting))) as shared:
        yield shared


def _share_proofs(shared: SharedFile) -> AbstractAsyncContextManager[Proofs | None]:
    from aioleader.backends._local.proofs import open_local_proofs

    return open_local_proofs(shared)
