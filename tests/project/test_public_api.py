"""What is released stays: every public name, signature, flag and route is pinned in a file.

After adding to the API on purpose, run
`python -m tests.project.test_public_api > tests/project/public_api.txt`.
A line that this changes or removes may break somebody's program.
"""

import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import aioleader
from aioleader._cli import cli
from aioleader.fastapi import router

SPECIAL = {"__init__", "__aenter__", "__aexit__", "__call__"}
# These are handed to users, who never make one.
NOT_CONSTRUCTED = {"JobReport", "ScheduleControl", "ShardScheduleControl", "Term", "Upstream"}


def test_the_public_api_is_the_pinned_one():
    pinned = Path(__file__).with_name("public_api.txt").read_text()
    assert list(describe()) == pinned.splitlines()


def describe():
    names = sorted(each.name for each in pkgutil.iter_modules(aioleader.__path__))
    for path in ["aioleader", *(f"aioleader.{name}" for name in names if name[0] != "_")]:
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            yield from (class_lines if inspect.isclass(value) else function_lines)(
                f"{path}.{name}", value
            )
    for route in router(aioleader.Election("any")).routes:
        yield f"route {' '.join(sorted(route.methods))} {route.path}"
    for name, command in sorted(cli.commands.items()):
        for option in command.params:
            if not command.hidden and not getattr(option, "hidden", False):
                yield f"$ aioleader {name} {' '.join(option.opts + option.secondary_opts)}"


def class_lines(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("aioleader")]
    bases = [
        base.__name__
        for base in cls.__mro__[1:-1]
        if base.__module__ == "builtins" or base.__name__ in ("AioleaderError", "Backend")
    ]
    yield f"class {path}({', '.join(bases)})"
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in cls)
        return
    attributes = inspect.getdoc(cls).partition("Attributes:")[2]
    members = dict.fromkeys(re.findall(r"(?m)^    (\w+): ", attributes))
    for base in reversed(ours):
        members |= vars(base)
    if cls.__name__ in NOT_CONSTRUCTED:
        members.pop("__init__", None)
    for name, member in sorted(members.items()):
        if name[0] == "_" and name not in SPECIAL:
            continue
        if inspect.isfunction(member):
            yield from function_lines(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}"


def function_lines(path, function):
    """One line for each parameter, so that a new one changes no old line."""
    yield f"{'async ' * inspect.iscoroutinefunction(function)}def {path}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"place {place}"
            text = re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty)))
            yield f"    {text}  # {where}{' only' * (parameter.kind is parameter.POSITIONAL_ONLY)}"


if __name__ == "__main__":
    print("\n".join(describe()))
