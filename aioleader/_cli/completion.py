"""`aioleader completion`: the script that gives a shell its completions."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    To use it in bash or zsh: source <(aioleader completion bash)
    """
    root = context.find_root().command
    click.echo(_SHELLS[shell](root, {}, "aioleader", "_AIOLEADER_COMPLETE").source())
