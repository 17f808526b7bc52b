"""Whose code is starting a task, a thread or a process: the application's, or a library's?

A connection pool that a job happens to open starts workers that serve the whole process. If they
were cancelled with the term, the pool would break. So a task is work only if the application asked
for it. A library is a package that is installed, unless it has shown itself to be the application
by making an election or by defining a job.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any


class Caller(Enum):
    APPLICATION = auto()
    LIBRARY = auto()
    PLUMBING = auto()
    """asyncio or aioleader on its own account, as for a DNS look-up."""
    GO_BETWEEN = auto()
    """Code that starts things for whoever called it, so its caller decides."""
    LOOP = auto()
    """The event loop itself, so there is no caller."""
    APPLICATION_UNDER_SHIELD = auto()


_KNOWN = {
    "asyncio": Caller.PLUMBING,
    "asyncio.events": Caller.LOOP,
    "asyncio.runners": Caller.LOOP,  # uvloop has no frame between this and a callback.
    "asyncio.subprocess": Caller.GO_BETWEEN,
    "asyncio.taskgroups": Caller.GO_BETWEEN,
    "asyncio.tasks": Caller.GO_BETWEEN,
    "asyncio.threads": Caller.GO_BETWEEN,
    "aioleader": Caller.PLUMBING,
    # These await what a job returns, which may be a bare `asyncio.to_thread(...)`.
    "aioleader._runtime.jobs": Caller.APPLICATION,
    "aioleader._runtime.work.scope": Caller.APPLICATION,
    "aioleader.testing._process": Caller.LOOP,  # It stands between a task and its coroutine.
    "anyio": Caller.GO_BETWEEN,
    "anyio.to_process": Caller.PLUMBING,  # Its worker processes are kept for later calls.
    # Tracers, which wrap asyncio's functions.
    "ddtrace.contrib.internal.asyncio": Caller.GO_BETWEEN,
    "opentelemetry.instrumentation.asyncio": Caller.GO_BETWEEN,
    "wrapt": Caller.GO_BETWEEN,
    # These start tasks only to run a request's own code, such as the generator of a stream.
    "fastapi": Caller.APPLICATION,
    "sse_starlette": Caller.APPLICATION,
    "starlette": Caller.APPLICATION,
    "__main__": Caller.APPLICATION,
}
"""By module. Each entry also covers the modules below it."""

_application_packages: set[str] = set()
_by_module: dict[object, Caller] = {}


def note_calling_application() -> None:
    """The code that is calling aioleader belongs to the application."""
    frame = inspect.currentframe()
    while frame and _package(frame.f_globals) in ("aioleader", "contextlib"):
        frame = frame.f_back
    if frame:
        _note_package(_package(frame.f_globals))


def note_application_function(function: Any) -> None:
    """`function` is a job or a route, so it belongs to the application."""
    while isinstance(function, functools.partial):
        function = function.func
    _note_package(str(getattr(function, "__module__", "")).partition(".")[0])


def _note_package(package: str) -> None:
    if package not in _application_packages:
        _application_packages.add(package)
        _by_module.clear()


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__package__") or namespace.get("__name__")).partition(".")[0]


def caller_of(frame: FrameType | None) -> Caller:
    """Who is behind the call that `frame` is making. The answer is never a go-between."""
    is_shielded = False
    while frame:
        caller = _by_module.get(frame.f_globals.get("__name__")) or _judge(frame.f_globals)
        if caller is Caller.APPLICATION:
            return Caller.APPLICATION_UNDER_SHIELD if is_shielded else caller
        function = frame.f_code.co_name
        if caller is Caller.GO_BETWEEN:
            if function == "wait_for":
                # Only Python 3.11 gives `wait_for` a task of its own, which ends with the call.
                # It is part of its caller's task, whoever that caller is.
                return Caller.APPLICATION
            is_shielded = is_shielded or function == "shield"
        elif function not in ("create_task", "run_in_executor"):  # Else it wraps the loop's own.
            return caller
        frame = frame.f_back
    return Caller.LOOP


def is_applications(coroutine: object) -> bool:
    """For a task whose starter is unknown: whether its own code could be the application's."""
    frame: FrameType | None = getattr(coroutine, "cr_frame", None)
    return frame is None or _judge(frame.f_globals) in (Caller.APPLICATION, Caller.GO_BETWEEN)


def _judge(namespace: Mapping[str, Any]) -> Caller:
    module = namespace.get("__name__")
    if (caller := _by_module.get(module)) is None:
        caller = _by_module[module] = _judge_module(str(module), namespace.get("__file__"))
    return caller


def _judge_module(module: str, file: object) -> Caller:
    parts = module.split(".")
    for length in range(len(parts), 0, -1):
        if known := _KNOWN.get(".".join(parts[:length])):
            return known
    if parts[0] in _application_packages or not isinstance(file, str):
        return Caller.APPLICATION
    return Caller.LIBRARY if _is_installed(parts, Path(file)) else Caller.APPLICATION


def _is_installed(module: list[str], file: Path) -> bool:
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    if module[0] in sys.stdlib_module_names and file.is_relative_to(Path(inspect.__file__).parent):
        return True
    depth = len(module) - (file.stem != "__init__")
    return depth < len(file.parents) and module[0] in _installed_in(file.parents[depth])


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The packages that `pip install --target` has put in a folder, as for a Lambda or a PEX."""
    return {
        line.partition(b",")[0].partition(b"/")[0].removesuffix(b".py").decode(errors="replace")
        for record in folder.glob("*.dist-info/RECORD")
        for line in record.read_bytes().splitlines()
    }
