"""The arguments of `aioleader schedule`."""

import asyncio
from datetime import datetime

import click

from aioleader._cli.options import Where, duration_option, parse_key, where_options
from aioleader._core.names import check_name, quoted
from aioleader._core.shards.keys import Key


def parse_due(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter(
            f"{quoted(text)} is no time: write it like 2026-03-01T02:30+01:00 or 2026-03-01T01:30Z."
        ) from None


@click.command()
@click.argument("action", type=click.Choice(["trigger", "pause", "resume", "cancel"]))
@click.argument("name")
@click.argument("schedule")
@click.option(
    "--due",
    metavar="TIME",
    callback=parse_due,
    help="For trigger: the past time to make up a run for, with its zone. Default: now.",
)
@click.option("--key", callback=parse_key, help="For shards: the key to trigger or cancel.")
@click.option(
    "--shard",
    type=click.IntRange(min=0),
    metavar="NUMBER",
    help="For shards without keys: the shard to trigger or cancel.",
)
@duration_option("--timeout", "How long to wait until it is recorded. Default: a lease duration.")
@where_options
def schedule_command(
    action: str,
    name: str,
    schedule: str,
    *,
    due: datetime | None,
    key: Key | None,
    shard: int | None,
    timeout: float | None,
    where: Where,
) -> None:
    """Trigger, pause, resume or cancel a schedule.

    SCHEDULE is a schedule of the election or the set of shards NAME. The exit status is 0 once the
    leader has recorded the action, which then survives a crash. In a set of shards, a pause applies
    to every shard and key.
    """
    if due and action != "trigger":
        raise click.UsageError("--due is only for trigger.")
    if key and shard is not None:
        raise click.UsageError("Give --key or --shard, and not both.")
    unit = shard if key is None else key
    if unit is not None and action in ("pause", "resume"):
        raise click.UsageError("A pause is for all shards and keys: leave out --key and --shard.")
    # This loads the code of schedules, which would slow the start of every other command.
    from aioleader._cli.schedule.send import send

    click.echo(asyncio.run(send(where, action, check_name(name), schedule, unit, due, timeout)))
