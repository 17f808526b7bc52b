"""The flags of `aioleader state`."""

import asyncio
import json
import os
from typing import IO, Any

import click

from aioleader._cli.options import Where, output_option, parse_key, where_options
from aioleader._cli.state.change import GROUPS, Change
from aioleader._core.names import quoted
from aioleader._core.saved import Section, check_key, copy_as_json
from aioleader._core.shards.keys import Key


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse one `--set KEY=JSON`. The errors never show the value, which may be a secret."""
    key, has_value, typed = text.partition("=")
    if not has_value:
        raise click.BadParameter("write it as KEY=JSON, such as cursor=4182.")
    key = check_key(key.strip())
    try:
        value = json.loads(os.fsencode(typed))  # Given bytes, json skips a byte order mark.
    except (ValueError, RecursionError):
        raise click.BadParameter(
            f"the value of {quoted(key)} is not JSON. A string needs double quotes that the shell "
            "leaves alone, as in 'cursor=\"abc\"'."
        ) from None
    if value is None:
        raise click.BadParameter(f"null cannot be saved: to remove {quoted(key)}, use --remove.")
    return key, copy_as_json(key, value)


@click.command()
@click.argument("name")
@click.option(
    "--key", callback=parse_key, help="Show or change what this key of the shards NAME has saved."
)
@click.option(
    "--shard",
    type=click.IntRange(min=0),
    metavar="NUMBER",
    help="Show or change what this shard has saved under the number of shards in use.",
)
@click.option(
    "--set",
    "settings",
    metavar="KEY=JSON",
    multiple=True,
    help="Set this checkpoint, and create the Lease if there is none.",
)
@click.option("--remove", metavar="KEY", multiple=True, help="Remove this checkpoint.")
@click.option(
    "--remove-schedule",
    metavar="SCHEDULE",
    multiple=True,
    help="Remove this schedule's record, so that it starts from now.",
)
@click.option(
    "--clear",
    type=click.Choice([*(section.contents for section in Section), "all", "requests", *GROUPS]),
    multiple=True,
    help="Remove all of these, even if they cannot be read. other-counts are the checkpoints that "
    "the shards NAME saved under a number of shards that is not in use. by-number are those of all "
    "shards, and by-key those of all keys. "
    "requests are the triggers, pauses, resumes and cancels that no leader has recorded.",
)
@click.option(
    "--backup",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="Write all that the election or the shards NAME have saved to this file.",
)
@click.option(
    "--restore",
    type=click.File("rb"),
    metavar="FILE",
    help="Put a backup back, in any cluster or backend. Stop the replicas first.",
)
@output_option("table")
@where_options
def state_command(
    name: str,
    *,
    where: Where,
    key: Key | None,
    shard: int | None,
    settings: tuple[str, ...],
    remove: tuple[str, ...],
    remove_schedule: tuple[str, ...],
    clear: tuple[str, ...],
    backup: str | None,
    restore: IO[bytes] | None,
    output: str,
) -> None:
    """Show, change or back up checkpoints and schedules' records.

    They are kept in the Lease NAME. If NAME is a set of shards, it lists the keys and shards
    that have any, and --key or --shard selects one. A running leader adopts the change, but may
    save the same checkpoint again.
    """
    change = Change(
        replaced={each: {} for each in Section if each.contents in clear or "all" in clear},
        removed={Section.STATE: remove, Section.SCHEDULES: remove_schedule},
        checkpoints=dict(map(parse_setting, settings)),
        key=key,
    )
    if key and shard is not None:
        raise click.UsageError("Give --key or --shard, and not both.")
    is_for_one = key is not None or shard is not None
    groups = [each for each in GROUPS if each in clear]
    whole = [backup is not None, restore is not None, "requests" in clear, *map(bool, groups)]
    if any(whole) and sum([*whole, bool(change), is_for_one, output == "json"]) > 1:
        raise click.UsageError(
            "--backup, --restore and --clear requests, other-counts, by-number and by-key each "
            "take a command of their own, with no other change, and no --key, --shard or -o."
        )
    # This loads the code of schedules, which would slow the start of every other command.
    from aioleader._cli.state import actions

    if backup is not None:
        actions.save_file(backup, asyncio.run(actions.back_up(where, name)))
    elif restore is not None:
        click.echo(asyncio.run(actions.restore_file(where, name, restore)))
    elif "requests" in clear:
        click.echo(asyncio.run(actions.clear_requests(where, name)))
    elif groups:
        click.echo(asyncio.run(actions.clear_group(where, name, groups[0])))
    else:
        asyncio.run(actions.change_or_show(where, name, shard, change, as_json=output == "json"))
