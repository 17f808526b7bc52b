"""How commands read Leases: with retries, and with errors that say what to check."""

from contextlib import AbstractAsyncContextManager

import click

from aioleader._cli.options import Where
from aioleader._cli.retries import TIMEOUT, probing, retrying
from aioleader._core.errors import BackendError, ConfigurationError, Option, OptionMessage
from aioleader._core.names import check_name
from aioleader._core.record import Record
from aioleader._core.shards.names import (
    LeaseKind,
    LeaseNames,
    check_shards_name,
    split_lease_name,
)
from aioleader._core.store import Listing, NameFilter, Store
from aioleader.backends._base import provider_of


def open_store(where: Where) -> AbstractAsyncContextManager[Store]:
    provider = provider_of(where.choose().backend)
    if provider.sole_holder:
        flag = Option("backend")
        raise ConfigurationError(
            OptionMessage(
                "the standalone backend keeps no Leases: use ",
                *(flag, " local or ", flag, " kubernetes"),
            )
        )
    return provider.open(where.namespace)


async def list_leases(store: Store, names: NameFilter) -> Listing:
    return await retrying(lambda: store.list(names, timeout=TIMEOUT))


async def list_if_allowed(store: Store, names: NameFilter) -> Listing | None:
    """List the Leases, or return `None` if the user has no right to.

    Call this only after another request has worked. An API server that is starting answers 403 to
    everyone, and that would pass for a missing right.
    """
    try:
        return await probing(lambda: store.list(names, timeout=TIMEOUT))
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


async def list_shards(store: Store, name: str) -> Listing | None:
    """List the Leases of the set of shards `name`: each replica's own (its seat), and the one that
    assigns shards (the table). Returns `None` if `name` is invalid or we may not list."""
    return await list_if_allowed(store, LeaseNames(name).watched) if may_name_shards(name) else None


async def read_lease(store: Store, name: str) -> Record | None:
    return await retrying(lambda: store.read(check_name(name), timeout=TIMEOUT))


def no_such_lease(store: Store, name: str) -> click.ClickException:
    _, kind = split_lease_name(name) or ("", None)
    why = "a shard's Lease is made on first use, so " if kind is LeaseKind.CHECKPOINT else ""
    return click.ClickException(
        f"there is no Lease {name!r} in {store.place()}: {why}check the name, -n and --context"
    )
