"""The flags of `aioleader resign`, and the write that asks the holder to resign."""

import asyncio
from collections.abc import Callable

import attrs
import click

from aioleader._cli.edit import Edit
from aioleader._cli.leases import list_leases, list_shards, no_such_lease, open_store, read_lease
from aioleader._cli.options import Where, duration_option, output_option, where_options
from aioleader._cli.output import counted, format_seconds, show_json, styled
from aioleader._cli.resign.drain import Drain
from aioleader._cli.resign.handover import Handover
from aioleader._cli.resign.invitation import SuccessorInvitation
from aioleader._cli.shard_status import ShardsStatus, shards_and_kind
from aioleader._core.names import check_name, check_successor, printable
from aioleader._core.preference import is_named
from aioleader._core.record import Json, Record
from aioleader._core.shards.names import LeaseKind, LeaseNames
from aioleader._core.store import Store


@click.command()
@click.argument("name")
@click.option(
    "--to",
    metavar="SUCCESSOR",
    help="An identity or a pod's name. The holder keeps working unless that replica accepts.",
)
@duration_option("--timeout", "How long to wait for the new holder.", "60s")
@output_option("text")
@where_options
def resign_command(name: str, where: Where, to: str | None, timeout: float, output: str) -> None:
    """Ask the holder to stop its work and release.

    This applies only to the current term of the Lease NAME, and never takes the Lease from a
    holder that does not respond. The exit status is 0 once another candidate leads, or, if NAME is
    a seat (a replica's own Lease in a set of shards), once other replicas have its shards.
    """
    successor = None if to is None else check_successor(to)
    asyncio.run(_resign(where, name, timeout, as_json=output == "json", to=successor))


async def _resign(
    where: Where, name: str, timeout: float, *, as_json: bool, to: str | None = None
) -> None:
    check_name(name)
    async with open_store(where) as store:
        record = await read_lease(store, name)
        if record is None:
            listing = await list_shards(store, name)
            if listing and ShardsStatus.by_clock(name, listing):
                raise click.ClickException(
                    f"{name} is a set of shards, which has no leader: to drain a replica, resign "
                    f"its seat (its own Lease), which 'aioleader status {name}' shows"
                )
            raise no_such_lease(store, name)
        _check_holder(name, record)
        shards, kind = shards_and_kind(name, record) or ("", None)
        if kind is LeaseKind.SEAT and to:
            raise click.UsageError(
                "A resigning replica's shards are spread over all the others: leave out --to."
            )
        say = (lambda _: None) if as_json else click.echo
        resignation = _Resignation(store, name, record, timeout, say)
        if kind is LeaseKind.SEAT:
            fields = await resignation.drain(shards)
        elif to:
            fields = await resignation.hand_over_to(to)
        else:
            fields = await resignation.hand_over()
    if as_json:
        show_json({"name": name, "previous": record.spec.holder, **fields})


@attrs.frozen
class _Resignation:
    """The ways to make the holder of the Lease `_record` step down. Each public method prints the
    outcome, and returns it as JSON."""

    _store: Store
    _name: str
    _record: Record
    _timeout: float
    _say: Callable[[str], None]

    async def hand_over(self) -> Json:
        handover = Handover(self._store, self._name, await self._ask())
        return self._leads_now(await handover.wait(self._timeout), handover.took)

    async def hand_over_to(self, to: str) -> Json:
        old, process = self._record.spec.holder or "", self._record.holders_process
        if is_named(to, old, process.pod if process else None):
            self._say(f"{printable(old)} leads already.")
            return {"holder": old}
        invitation = SuccessorInvitation(self._store, self._name, self._record, to)
        handover = Handover(self._store, self._name, self._record)
        self._say(f"Inviting {printable(to)} to take {self._name} from {printable(old)}.")
        await invitation.offer(self._timeout)
        holder = await handover.wait(self._timeout)
        if not invitation.is_successor(holder):
            raise click.ClickException(
                f"the term ended, but {printable(holder)} took the Lease before {printable(to)} "
                "did: run this again"
            )
        return self._leads_now(holder, handover.took)

    async def drain(self, shards: str) -> Json:
        # List first, so that a user who may not list gets the error before anything has changed.
        first = await list_leases(self._store, LeaseNames(shards).watched)
        drain = Drain(self._store, first, shards, await self._ask())
        owners = await drain.wait(self._timeout)
        text = "It had no shard, and has released its seat (its own Lease)"
        if drain.mask:
            takers = styled(printable(", ".join(owners)) or "others", "green", bold=True)
            text = f"Its {counted(drain.mask.bit_count(), 'shard')} went to {takers}"
        self._say(f"{text}, {format_seconds(drain.took)} later.")
        return {"holder": None, "owners": owners}

    async def _ask(self) -> Record:
        asked = await _write_request(self._store, self._name, self._record)
        self._say(f"Asked {printable(asked.spec.holder or '')} to resign from {self._name}.")
        return asked

    def _leads_now(self, holder: str, took: float) -> Json:
        leader = styled(printable(holder), "green", bold=True)
        self._say(f"{leader} leads now, {format_seconds(took)} later.")
        return {"holder": holder}


def _check_holder(name: str, record: Record) -> None:
    holder, annotation = record.spec.holder, record.term_annotation
    shards, kind = shards_and_kind(name, record) or ("", None)
    if not holder and kind in (LeaseKind.TABLE, LeaseKind.CHECKPOINT):
        raise click.ClickException(
            f"nobody ever holds {name}: to drain a replica, resign its seat (its own Lease), "
            f"which 'aioleader status {shards}' shows"
        )
    if not holder:
        raise click.ClickException(f"nobody holds {name}, so there is nobody to ask")
    if record.term:
        return
    why = "it does not use aioleader (a Go controller, say)"
    if annotation and annotation.term is None:
        why = "its annotation is garbled, or from a newer aioleader"
    raise click.ClickException(
        f"{printable(holder)} cannot be asked to resign, as {why}: stop that process instead"
    )


async def _write_request(store: Store, name: str, record: Record) -> Record:
    """Write the request to resign, and return the latest version of the Lease in that term.

    After a conflict with a renewal, we write again. After a conflict with a new term we do not,
    because the user did not ask the new holder to resign.
    """
    term = record.term
    edit = Edit(store, name, "request", "aioleader status")

    def change(latest: Record) -> Record | None:
        nonlocal record
        if latest.term != term:
            return None
        record = latest
        return attrs.evolve(latest, resign=term)

    if written := await edit.apply(record, change):
        return written
    if edit.may_have_arrived:  # Our request to resign may be what ended the term.
        return record
    raise click.ClickException(
        "the term ended before the request to resign was stored, so nobody was asked: see "
        "'aioleader status'"
    )
