"""Environment variables. The rest of the package reads them only through this module.

A value that comes from a mounted file or a Secret often ends in a newline, and one from a file
saved on Windows in a carriage return. If that changed the result, two replicas could use different
files or clusters, and both lead. So white space around a value never counts. The standard library
reads HOME, PATH and TMPDIR as they are, which is why the functions that need those are here too.
"""

import os
import shutil
from pathlib import Path


def variable(name: str) -> str:
    """The value without the white space around it. An unset variable is empty."""
    return raw_variable(name).strip()


def raw_variable(name: str) -> str:
    """The value as it is, only to find what other code made of it, such as an earlier version."""
    return os.environ.get(name, "")


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Like `Path.expanduser`, which raises `RuntimeError` for a user who has no home."""
    path = Path(path)
    if path.parts[:1] == ("~",) and os.name == "posix" and "HOME" in os.environ:
        return Path(variable("HOME") or "/", *path.parts[1:])
    return path.expanduser()


def find_program(command: str | Path, mode: int = os.F_OK | os.X_OK) -> str | None:
    """Like `shutil.which`."""
    return shutil.which(command, mode, variable("PATH") if "PATH" in os.environ else None)


def temporary_directory() -> str | None:
    """The `dir=` for the functions of `tempfile`. With `None` they look for one themselves."""
    return variable("TMPDIR") if os.access(variable("TMPDIR"), os.W_OK) else None


def child_environment() -> dict[str, str]:
    """The variables for a program that we start. They are its own business and stay as they are,
    except for PATH, on which it must find the programs that `find_program` found."""
    return {name: variable(name) if name == "PATH" else value for name, value in os.environ.items()}
