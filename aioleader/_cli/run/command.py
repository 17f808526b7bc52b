"""The flags of `aioleader run`."""

import importlib
import logging
from typing import Any

import click

from aioleader._cli.options import Where, duration_option, timing_options, where_options
from aioleader._log import log


class _TakesCommand(click.Command):
    """Requires `--` before the command. Otherwise we would take the `-n` of `echo -n` as ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        command = args[end + 1 :]
        try:
            rest = super().parse_args(ctx, args[:end])
        except click.NoSuchOption:
            if command:
                raise
            rest = []
        if (rest or not command) and not ctx.resilient_parsing:
            ctx.fail("Put the command after --, as in: aioleader run billing -- ./bill --all")
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND [ARG]..."]


@click.command(cls=_TakesCommand, context_settings={"allow_extra_args": True})
@click.argument("name")
@click.option("--rejoin", is_flag=True, help="After a loss, campaign and run the command again.")
@click.option("--identity", help="This replica's name in the Lease. Default: a unique one.")
@click.option("--fast-failover", is_flag=True, help="Take over at once when the holder has died.")
@click.option("--rank", type=int, metavar="N", help="Who takes a free Lease first. 0 is the best.")
@duration_option("--preempt-after", "Ask a holder of a worse rank to resign after this long.")
@timing_options
@duration_option("--shutdown-grace", "The longest time from SIGTERM to SIGKILL.", "20s")
@click.option("-q", "--quiet", is_flag=True, help="Log only warnings and errors.")
@where_options
def run_command(
    name: str, command: list[str], where: Where, rejoin: bool, quiet: bool, **options: Any
) -> int:
    """Run a command only while leading.

    Waits for the Lease NAME, then runs COMMAND with AIOLEADER_TOKEN and AIOLEADER_IDENTITY set.
    On a loss its process group gets SIGTERM, then SIGKILL before the Lease expires.

    The exit status is the command's, or 75 if the term ended first.
    """
    _check_platform()
    # The supervisor needs POSIX modules. Importing it only here keeps other commands working on
    # Windows.
    from aioleader._cli.run.supervisor import supervise

    backend = where.choose().backend
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    return supervise(
        name, command, rejoin=rejoin, backend=backend, namespace=where.namespace, **options
    )


def _check_platform() -> None:
    try:
        importlib.import_module("termios")  # Every POSIX system has it, and Windows does not.
    except ImportError:
        raise click.ClickException(
            "'aioleader run' needs POSIX process groups and signals, which this system lacks: "
            "use Linux, macOS or WSL, or call aioleader.leader() from Python"
        ) from None
