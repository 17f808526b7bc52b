"""The flags of `aioleader state`, and its removals."""

import asyncio
from collections.abc import Collection, Mapping

import attrs
import click

from aioleader._cli.edit import Edit
from aioleader._cli.leases import find_shards, no_such_lease, open_leases, read_lease
from aioleader._cli.options import Where, output_option, where_options
from aioleader._cli.shard_status import shards_and_kind
from aioleader._cli.state.display import show_state
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section, unreadable_message
from aioleader._core.shards.names import LeaseKind
from aioleader._core.store import Store
from aioleader.backends._base import Backend, provider_of

ENTRY = {Section.STATE: "checkpoint", Section.SCHEDULES: "schedule"}


@attrs.frozen
class _Removal:
    keys: Mapping[Section, Collection[str]]
    cleared: Collection[Section]

    def __bool__(self) -> bool:
        return bool(self.cleared or any(self.keys.values()))

    def check(self, name: str, record: Record) -> None:
        """A mistyped key must not pass for a removed one."""
        for section, keys in self.keys.items():
            values = record.saved[section].values
            for key in keys:
                if values is None:
                    raise click.ClickException(unreadable_message(section))
                if key not in values:
                    raise click.ClickException(
                        f"{name} has no {ENTRY[section]} {quoted(key)}, so nothing was removed: "
                        f"see 'aioleader state {name}'"
                    )

    def applied(self, record: Record) -> Record:
        saved = {section: self._rest(section, each) for section, each in record.saved.items()}
        return attrs.evolve(record, saved=saved)

    def _rest(self, section: Section, saved: Saved) -> Saved:
        """An emptied annotation stays, as a holder adopts only one with a higher number."""
        values, clears = saved.values, section in self.cleared
        if values is None:
            return saved.changed([]) if clears else saved
        removed = [key for key in values if clears or key in self.keys[section]]
        return saved.changed((key, None) for key in removed) if removed else saved

    def describe(self) -> str:
        parts = [f"all {section.contents}" for section in self.cleared]
        for section, keys in self.keys.items():
            parts += [f"the {ENTRY[section]} {quoted(key)}" for key in keys]
        return " and ".join(parts)


@click.command()
@click.argument("name")
@click.option("--remove", metavar="KEY", multiple=True, help="Remove this checkpoint.")
@click.option(
    "--remove-schedule",
    metavar="SCHEDULE",
    multiple=True,
    help="Remove this schedule's mark, so that it starts from now.",
)
@click.option(
    "--clear",
    type=click.Choice([*(section.contents for section in Section), "all"]),
    multiple=True,
    help="Remove all of these, even if they cannot be read.",
)
@output_option("table")
@where_options
def state_command(
    name: str,
    *,
    where: Where,
    remove: tuple[str, ...],
    remove_schedule: tuple[str, ...],
    clear: tuple[str, ...],
    output: str,
) -> None:
    """Show or remove checkpoints and schedules' marks.

    They are kept in the Lease NAME, which for a shard is SHARDS.checkpoint-SHARD-of-COUNT. A
    running leader takes a removal over, but may save the same key again.
    """
    removal = _Removal(
        {Section.STATE: remove, Section.SCHEDULES: remove_schedule},
        [section for section in Section if section.contents in clear or "all" in clear],
    )
    record = asyncio.run(_state(where, name, removal))
    if removal and output != "json":
        click.echo(f"Removed {removal.describe()} from {name}.")
    else:
        show_state(name, record, as_json=output == "json")


async def _state(where: Where, name: str, removal: _Removal) -> Record:
    """The Lease, after any removal."""
    backend = where.choose().backend
    async with open_leases(backend, where.namespace, name) as directory:
        record = await read_lease(directory, name)
        if record is None:
            await _refuse_shards(backend, where.namespace, name)
            raise no_such_lease(directory, name)
        shards, kind = shards_and_kind(name, record) or ("", None)
        if kind in (LeaseKind.TABLE, LeaseKind.SEAT):
            await _refuse_shards(backend, where.namespace, shards)
        if removal.applied(record) == record:
            removal.check(name, record)
            return record
        async with provider_of(backend).open_lease(name, where.namespace) as store:
            return await _remove(store, name, record, removal)


async def _refuse_shards(backend: Backend, namespace: str | None, name: str) -> None:
    if shards := await find_shards(backend, namespace, name):
        raise click.ClickException(
            f"the shards {name} keep their checkpoints in one Lease for each shard: for shard 0, "
            f"run 'aioleader state {name}.checkpoint-0-of-{shards.count or 'COUNT'}'"
        )


async def _remove(store: Store, name: str, record: Record, removal: _Removal) -> Record:
    edit = Edit(store, "removal", f"aioleader state {name}")
    seen = record

    def change(latest: Record) -> Record | None:
        nonlocal seen
        before, seen = seen, latest
        if edit.may_have_arrived and latest.saved != before.saved:
            return None  # A second removal would take what the holder has saved since the first.
        removal.check(name, latest)
        return removal.applied(latest)

    if written := await edit.apply(record, change):
        return written
    if not edit.may_have_arrived:
        raise click.ClickException(f"the Lease {name} was deleted meanwhile, with all that it held")
    if removal.applied(seen) != seen:
        raise edit.unsure("its reply was lost, and the Lease has changed since")
    return seen
