"""Environment variables. The rest of the package reads them only through this module.

A value that comes from a mounted file or a Secret often ends in a newline, and one from a file
saved on Windows in a carriage return. If that changed the result, two replicas could use different
files or clusters, and both lead. So white space around a value never counts. The standard library
reads HOME, PATH and TMPDIR as they are, which is why the functions that need those are here too.
"""

import os
from itertools import count, takewhile
from pathlib import Path


def variable(name: str) -> str:
    """The value without the white space around it. An unset variable is empty."""
    return raw_variable(name).strip()


def raw_variable(name: str) -> str:
    """The value with its white space. Use this only to find a file whose path other code has built
    from the same variable, such as prometheus_client or an earlier version of aioleader."""
    return os.environ.get(name, "")


def inherited_variables() -> dict[bytes, bytes]:
    """What a child process inherits on Linux. `os.environ` lacks what `os.putenv` or C code set."""
    import ctypes  # Few programs need it, and some builds of Python lack it.

    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    until_null = takewhile(bool, (entries[index] for index in count()))
    pairs = (entry.partition(b"=") for entry in until_null)
    return {name: value for name, _, value in pairs if name}


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Like `Path.expanduser`, with HOME stripped. Raises `RuntimeError` for a user with no home."""
    path = Path(path)
    if path.parts[:1] == ("~",) and os.name == "posix" and "HOME" in os.environ:
        return Path(variable("HOME") or "/", *path.parts[1:])
    return path.expanduser()


def find_program(command: str | Path, mode: int = os.F_OK | os.X_OK) -> str | None:
    """Like `shutil.which`, with the white space around PATH removed."""
    import shutil  # It loads three compression libraries, which would slow `import aioleader`.

    return shutil.which(command, mode, variable("PATH") if "PATH" in os.environ else None)


def temporary_directory() -> str | None:
    """The `dir=` for the functions of `tempfile`. With `None` they look for one themselves."""
    return variable("TMPDIR") if os.access(variable("TMPDIR"), os.W_OK) else None


def child_environment() -> dict[str, str]:
    """The environment for a program that we start. White space around PATH is trimmed, so that the
    program finds the same commands as `find_program`. All other values are passed on unchanged."""
    return {name: variable(name) if name == "PATH" else value for name, value in os.environ.items()}
