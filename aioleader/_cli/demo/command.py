"""The flags of `aioleader demo`, and its Lease, which is removed at the end."""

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

from aioleader._aio import log, wait_uncancellable
from aioleader._cli.demo import replica
from aioleader._cli.demo.script import DemoScript, ReplicaArguments
from aioleader._cli.options import Where, where_options
from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader.backends._base import provider_of


@click.command()
@where_options
def demo_command(where: Where) -> int:
    """Watch four processes elect a leader.

    One leader is stopped politely, the next is killed, and the third freezes. The demo uses a
    temporary file, or with --backend kubernetes a Lease of its own, and removes either at the end.
    """
    if where.backend == "standalone":
        raise click.UsageError("The standalone backend elects nobody: use local or kubernetes.")
    try:
        asyncio.run(_demo(where))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    return 0


async def _demo(where: Where) -> None:
    if task := asyncio.current_task():
        with suppress(NotImplementedError):  # On Windows, where nobody can send SIGTERM.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    lease = _in_cluster(where) if where.kubernetes_flag else _in_temporary_file()
    async with lease as (place, arguments), aclosing(DemoScript()) as script:
        click.echo(f"Four processes compete for {printable(place)}.")
        click.echo(f"It expires {replica.LEASE_DURATION} s after its last renewal.")
        if where.kubernetes_flag:
            click.echo("They have no pods of their own, so no kubelet can prove that one has died.")
        click.echo()
        await script.run(arguments)


@asynccontextmanager
async def _in_temporary_file() -> AsyncIterator[tuple[str, ReplicaArguments]]:
    with tempfile.TemporaryDirectory(prefix="aioleader-demo-") as folder:
        path = str(Path(folder, "leases.sqlite3"))
        yield "one Lease on the local backend", {"name": "demo", "path": path}


@asynccontextmanager
async def _in_cluster(where: Where) -> AsyncIterator[tuple[str, ReplicaArguments]]:
    name = f"aioleader-demo-{secrets.token_hex(3)}"
    async with provider_of(where.kubernetes()).connect() as connection:
        with connection.lease(name) as lease:
            request = connection.client.request
            delete = partial(request, "DELETE", lease.path, timeout=TIMEOUT, expect=(404,))
            try:
                await retrying(delete)  # Make nothing that cannot be removed.
            except BackendError as error:
                if error.status != 403:
                    raise
                raise click.ClickException(
                    f"the demo may not delete Leases in {lease.namespace}, so it would leave its "
                    f"own behind: name a namespace in which you may, with -n ({error})"
                ) from None
            try:
                yield f"the {lease.place}", {"name": name, "path": None, **attrs.asdict(where)}
            finally:
                try:
                    await wait_uncancellable(asyncio.ensure_future(retrying(delete)))
                except BackendError as error:  # Raising would hide why the demo ended.
                    log.warning("could not remove the %s: %s", lease.place, error)
                else:
                    click.echo(f"Removed the Lease {name}.")
