"""The `aioleader` command. It imports the slow Kubernetes client only to make a request."""

import errno
import signal
import sys
from typing import NoReturn

import click

from aioleader._cli.completion import completion_command
from aioleader._cli.demo.command import demo_command
from aioleader._cli.doctor.command import doctor_command
from aioleader._cli.options import WHERE_FLAGS
from aioleader._cli.output import escape_unencodable_output, show_error, show_logs
from aioleader._cli.rbac import rbac_command
from aioleader._cli.resign.command import resign_command
from aioleader._cli.run.command import run_command
from aioleader._cli.schedule.command import schedule_command
from aioleader._cli.schema import schema_command
from aioleader._cli.state.command import state_command
from aioleader._cli.status.command import status_command
from aioleader._core.errors import (
    AioleaderError,
    BackendError,
    ConfigurationError,
    message_with_flags,
)

_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM, errno.EAGAIN)


class _Commands(click.Group):
    """Also takes `-n` and the other `WHERE_FLAGS` before the command's name, as kubectl does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = 0
        while at < len(args) and args[at].startswith(WHERE_FLAGS):
            at += 2 if args[at] in WHERE_FLAGS else 1
        flags, rest = args[:at], args[at:]
        if any(word in self.commands for word in rest):
            rest[1:1] = flags
        return super().parse_args(ctx, rest)


@click.group(
    cls=_Commands,
    commands=[
        completion_command,
        demo_command,
        doctor_command,
        rbac_command,
        resign_command,
        run_command,
        schema_command,
        schedule_command,
        state_command,
        status_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="aioleader", message="%(prog)s %(version)s")
def cli() -> None:
    """Leader election on Kubernetes Leases, for operators and for programs in any language."""
    show_logs()


def main() -> NoReturn:
    """Run the command line. Each command returns its exit status, or nothing for 0."""
    escape_unencodable_output()
    try:
        status = cli.main(prog_name="aioleader", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        status = 128 + signal.SIGINT
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        show_error(*_explain(error))
        status = error.exit_code if isinstance(error, click.ClickException) else 1
    sys.exit(status)


def _explain(error: Exception) -> list[str]:
    """The lines to print for an error: its message, and a remedy unless the message has one."""
    match error:
        case click.UsageError(ctx=click.Context(command_path=command)):
            return [error.format_message().replace("\n\t", " "), f"See '{command} --help'."]
        case click.ClickException():
            return [error.format_message()]
        case ConfigurationError():
            return [message_with_flags(error)]
        case BackendError(refused=False):
            return [str(error), "Try again, or look for the cause with 'aioleader doctor'."]
        case AioleaderError():
            return [str(error)]
        case OSError() if error.errno in _EXHAUSTED:
            return [str(error), "Free some of that resource, or raise its limit."]
        case OSError():
            return [str(error)]
    return [f"unexpected {error!r}", "This is a bug. PYTHONDEVMODE=1 shows its traceback."]
