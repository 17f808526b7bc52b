"""Tables, times, colours and messages. Text that others wrote goes through `printable` first."""

import io
import json
import logging
import sys
from collections.abc import Sequence

import click

from aioleader._core.names import printable
from aioleader._environment import variable
from aioleader._log import log

LONGEST_MESSAGE = 2000

UNREADABLE = "<unreadable>"


def escape_unencodable_output() -> None:
    """Print what the locale cannot encode as escapes, as Python does on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def styled(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """Style `text`. `click.echo` takes the style off again unless it writes to a terminal."""
    if variable("NO_COLOR") or variable("TERM") == "dumb":
        return text
    return click.style(text, fg=colour, bold=bold or None, dim=dim or None)


def bold(*cells: str) -> list[str]:
    return [styled(cell, bold=True) for cell in cells]


class Table:
    """Aligned columns. Rows may come in batches, and a column widens when a later one needs it."""

    def __init__(self, *least_widths: int) -> None:
        self._widths = dict(enumerate(least_widths))

    def show(self, *rows: Sequence[str]) -> None:
        for row in rows:
            for column, cell in enumerate(row):
                self._widths[column] = max(self._widths.get(column, 0), _width(cell))
        for row in rows:
            cells = (cell + " " * (self._widths[i] - _width(cell)) for i, cell in enumerate(row))
            click.echo("   ".join(cells).rstrip())


def _width(cell: str) -> int:
    return len(click.unstyle(cell))


def format_seconds(seconds: float) -> str:
    """A measured time, to about three digits."""
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_age(seconds: float) -> str:
    """A length of time in its two largest units, as in 3m20s."""
    left = int(abs(seconds))
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def show_json(value: object, *, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2))


def show_error(problem: str, *remedy: str) -> None:
    lines = (printable(line, LONGEST_MESSAGE) for line in (problem, *remedy))
    click.echo(styled("error:", "red", bold=True) + " " + "\n".join(lines), err=True)


def show_logs() -> None:
    """Send the library's warnings to standard error, a line each."""
    log.addHandler(_OneLineHandler())
    log.setLevel(logging.WARNING)


class _OneLineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Any further lines are a stack trace. It would show only aioleader's code, so leave it out.
        text = record.getMessage().partition("\n")[0]
        if record.exc_info:
            text += f": {record.exc_info[1]!r}"
        colour = {logging.INFO: None, logging.WARNING: "yellow"}.get(record.levelno, "red")
        prefix = styled("aioleader:", colour, dim=colour is None)
        try:
            click.echo(f"{prefix} {printable(text, LONGEST_MESSAGE)}", err=True)
        except OSError:  # A closed pipe on standard error must not end the election.
            return


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
