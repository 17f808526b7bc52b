"""The flags of `aioleader demo`, and its Leases, which are removed at the end."""

import asyncio
import secrets
import signal
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import attrs
import click

from aioleader._aio import wait_uncancellable
from aioleader._cli.demo.election_script import ElectionScript
from aioleader._cli.demo.script import LEASE_DURATION, SHARDS, ReplicaArguments
from aioleader._cli.demo.shards_script import ShardsScript
from aioleader._cli.leases import list_leases, open_store
from aioleader._cli.options import Where, where_options
from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.shards.names import LeaseNames
from aioleader._core.store import Conflict, NameFilter, Store
from aioleader._environment import temporary_directory
from aioleader._log import log


@click.command()
@click.option("--shards", is_flag=True, help="Show shards: a join, a SIGTERM and a SIGKILL.")
@where_options
def demo_command(where: Where, shards: bool) -> int:
    """Watch four processes elect a leader, or share shards.

    One leader gets SIGTERM, the next is killed, and the third freezes. The demo uses a
    temporary file, or Leases of its own on the --backend, and removes them at the end.
    """
    if where.backend == "standalone":
        raise click.UsageError("The standalone backend elects nobody: name another.")
    try:
        asyncio.run(_demo(where, shards=shards))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    return 0


async def _demo(where: Where, *, shards: bool) -> None:
    if task := asyncio.current_task():
        with suppress(NotImplementedError):  # On Windows, where nobody can send SIGTERM.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    if where.backend in (None, "local") and not where.kubernetes_flag:
        leases = _in_temporary_file(shards=shards)
    else:
        leases = _on_server(where, shards=shards)
    new_script = ShardsScript if shards else ElectionScript
    async with leases as (place, location), aclosing(new_script()) as script:
        expires = f"expires {LEASE_DURATION} s after its last renewal"
        if shards:
            click.echo(f"Four processes share {SHARDS} shards, in {printable(place)}.")
            click.echo(f"Each holds a Lease of its own (a seat), which {expires}.")
        else:
            click.echo(f"Four processes compete for {printable(place)}.")
            click.echo(f"It {expires}.")
        if where.kubernetes_flag:
            click.echo("They have no pods of their own, so no kubelet can prove that one has died.")
        click.echo()
        settings = {"shards": SHARDS if shards else 0, "lease_duration": LEASE_DURATION}
        await script.run({**location, **settings})


@asynccontextmanager
async def _in_temporary_file(*, shards: bool) -> AsyncIterator[tuple[str, ReplicaArguments]]:
    with tempfile.TemporaryDirectory(prefix="aioleader-demo-", dir=temporary_directory()) as folder:
        path = str(Path(folder, "leases.sqlite3"))
        yield (
            "Leases on the local backend" if shards else "one Lease on the local backend",
            {"name": "demo", "path": path},
        )


@asynccontextmanager
async def _on_server(where: Where, *, shards: bool) -> AsyncIterator[tuple[str, ReplicaArguments]]:
    """Choose a name for Leases on Kubernetes or PostgreSQL, and remove them however the demo
    ends."""
    name = f"aioleader-demo-{secrets.token_hex(3)}"
    names = LeaseNames(name).watched if shards else NameFilter(name)
    what = f"the Leases {name}.*" if shards else f"the Lease {name}"
    async with open_store(where) as store:
        # Check that we can reach the server and may remove Leases, before creating any.
        try:
            await retrying(partial(store.delete, name, Record(), timeout=TIMEOUT))
            if shards:
                await list_leases(store, names)
        except BackendError as error:
            if error.status != 403:
                raise
            raise click.ClickException(
                f"the demo may not {'list and delete' if shards else 'delete'} Leases in "
                f"{store.place()}, so it would leave its own behind: name a namespace in which "
                f"you may, with -n ({error})"
            ) from None
        place = f"{what} in {store.place()}"
        try:
            yield place, {"name": name, "path": None, **attrs.asdict(where)}
        finally:
            try:
                await wait_uncancellable(asyncio.ensure_future(_remove(store, names)))
            except BackendError as error:  # Raising would hide why the demo ended.
                log.warning("could not remove %s: %s", place, error)
            else:
                click.echo(f"Removed {what}.")


async def _remove(store: Store, names: NameFilter) -> None:
    """Delete the Leases. Go round again after a conflict, which means that a killed replica's last
    write arrived after the list."""
    while True:
        results = [
            await retrying(partial(store.delete, lease, record, timeout=TIMEOUT))
            for lease, record in (await list_leases(store, names)).records.items()
        ]
        if Conflict.CONFLICT not in results:
            return
