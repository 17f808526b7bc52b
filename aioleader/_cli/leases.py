"""How commands read Leases: through the directory of the backend."""

from contextlib import AbstractAsyncContextManager

import click

from aioleader._cli.retries import TIMEOUT, probing, retrying
from aioleader._cli.shard_status import ShardsStatus
from aioleader._core.directory import Directory, Listing, NameFilter
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.names import check_name
from aioleader._core.record import Record
from aioleader._core.shards.names import (
    CHECKPOINT_LABEL,
    LeaseKind,
    LeaseNames,
    check_shards_name,
    split_lease_name,
)
from aioleader.backends._base import Backend, provider_of


def open_leases(
    backend: Backend, namespace: str | None, name: str | None
) -> AbstractAsyncContextManager[Directory]:
    """Only the Lease `name`, or those of a namespace. Shards' checkpoints may then be left out."""
    names = (
        NameFilter(skip_label=CHECKPOINT_LABEL) if name is None else NameFilter(check_name(name))
    )
    return provider_of(backend).open_directory(names, namespace)


def open_shards(
    backend: Backend, namespace: str | None, name: str
) -> AbstractAsyncContextManager[Directory]:
    """The table and the seats of the shards `name`, and perhaps other Leases."""
    return provider_of(backend).open_directory(LeaseNames(name).watched, namespace)


async def list_leases(directory: Directory) -> Listing:
    return await retrying(lambda: directory.list(timeout=TIMEOUT))


async def list_if_allowed(directory: Directory) -> Listing | None:
    """Call it after another request has worked. Else a 403 may be that of a starting server."""
    try:
        return await probing(lambda: directory.list(timeout=TIMEOUT))
    except BackendError as error:
        if error.status != 403:
            raise
        return None


def may_name_shards(name: str) -> bool:
    try:
        check_shards_name(name)
    except ConfigurationError:
        return False
    return True


async def find_shards(backend: Backend, namespace: str | None, name: str) -> ShardsStatus | None:
    """`None` also under the Role of an election, which hides them."""
    if not may_name_shards(name):
        return None
    async with open_shards(backend, namespace, name) as directory:
        listing = await list_if_allowed(directory)
    return ShardsStatus.by_clock(name, listing) if listing else None


async def read_lease(directory: Directory, name: str) -> Record | None:
    return (await list_leases(directory)).records.get(name)


def no_such_lease(directory: Directory, name: str) -> click.ClickException:
    _, kind = split_lease_name(name) or ("", None)
    why = "a shard's is made on first use, so " if kind is LeaseKind.CHECKPOINT else ""
    return click.ClickException(
        f"there is no Lease {name!r} in {directory.place}: {why}check the name, -n and --context"
    )
