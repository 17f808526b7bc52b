"""How commands read Leases: through the directory of the backend."""

from contextlib import AbstractAsyncContextManager

import click

from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.directory import Directory, Listing, NameFilter
from aioleader._core.errors import BackendError
from aioleader._core.names import check_name
from aioleader._core.record import Record
from aioleader.backends._base import Backend, provider_of


def open_leases(
    backend: Backend, namespace: str | None, name: str | None
) -> AbstractAsyncContextManager[Directory]:
    """The Leases of a namespace, or only the Lease `name`."""
    names = NameFilter(None if name is None else check_name(name))
    return provider_of(backend).open_directory(names, namespace)


async def list_leases(directory: Directory, name: str | None) -> Listing:
    """List a directory that was opened for `name`."""
    try:
        return await retrying(lambda: directory.list(timeout=TIMEOUT))
    except BackendError as error:
        if name or error.status != 403:
            raise
        # The usual remedy, the Role that `aioleader rbac` prints, does not grant `list`.
        raise click.ClickException(
            f"you may not list the Leases in {directory.place}: give a NAME ({error})"
        ) from None


async def read_lease(directory: Directory, name: str) -> Record:
    if record := (await list_leases(directory, name)).records.get(name):
        return record
    raise click.ClickException(
        f"there is no Lease {name!r} in {directory.place}: check the name, -n and --context"
    )
