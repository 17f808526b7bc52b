"""Whose code is starting a task, a thread or a process: the application's, or a library's?

A connection pool that a job happens to open starts workers that serve the whole process. If they
were cancelled with the term, the pool would break. So a task is work only if the application asked
for it.

An installed package counts as a library, unless it creates an election or defines a job. Then it is
the application, and so is every other package of its distribution, such as the several top-level
packages of a Django project.
"""

import functools
import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any


class Caller(Enum):
    APPLICATION = auto()
    LIBRARY = auto()
    INTERNAL = auto()
    """asyncio or aioleader, starting something for its own needs, such as a DNS look-up."""
    PROXY = auto()
    """Code such as `gather` that starts things for its caller, so the next frame up decides."""
    LOOP = auto()
    """The event loop itself, so there is no caller."""
    APPLICATION_UNDER_SHIELD = auto()
    """The application, through `asyncio.shield`."""


_KNOWN = {
    "asyncio": Caller.INTERNAL,
    "asyncio.events": Caller.LOOP,
    "asyncio.subprocess": Caller.PROXY,
    "asyncio.taskgroups": Caller.PROXY,
    "asyncio.tasks": Caller.PROXY,
    "asyncio.threads": Caller.PROXY,
    "aioleader": Caller.INTERNAL,
    # These await what a job returns, which may be a bare `asyncio.to_thread(...)`.
    "aioleader._features.jobs": Caller.APPLICATION,
    "aioleader._runtime.work.scope": Caller.APPLICATION,
    # These wrap a task's coroutine, so the frame that calls them is the event loop's.
    "aioleader._runtime.work.sys_exit": Caller.LOOP,
    "aioleader.testing._process": Caller.LOOP,
    "anyio": Caller.PROXY,
    "anyio.to_process": Caller.INTERNAL,  # Its worker processes are kept for later calls.
    # Tracers, which wrap asyncio's functions.
    "ddtrace.contrib.internal.asyncio": Caller.PROXY,
    "opentelemetry.instrumentation.asyncio": Caller.PROXY,
    "sentry_sdk.integrations.asyncio": Caller.PROXY,
    "wrapt": Caller.PROXY,
    # These start tasks only to run a request's own code, such as the generator of a stream.
    "fastapi": Caller.APPLICATION,
    "sse_starlette": Caller.APPLICATION,
    "starlette": Caller.APPLICATION,
    "__main__": Caller.APPLICATION,
}
"""The modules whose kind of caller is fixed. Each entry also covers its submodules."""

_RUNNING_A_LOOP = frozenset(["run_forever", "run_until_complete"])

_application_packages: set[str] = set()
_by_module: dict[object, Caller] = {}


def note_calling_application() -> None:
    """Record that the package which is calling aioleader is part of the application."""
    frame = inspect.currentframe()
    while frame and _package(frame.f_globals) in ("aioleader", "contextlib"):
        frame = frame.f_back
    if frame:
        _note_package(_package(frame.f_globals))


def note_application_function(function: Any) -> None:
    """Record that the package which defines this job or route is part of the application."""
    while isinstance(function, functools.partial):
        function = function.func
    _note_package(str(getattr(function, "__module__", "")).partition(".")[0])


def _note_package(package: str) -> None:
    if package in _application_packages:
        return
    _application_packages.add(package)
    if file := getattr(sys.modules.get(package), "__file__", None):
        _application_packages.update(_installed_with([package], Path(file)))
    _by_module.clear()


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__package__") or namespace.get("__name__")).partition(".")[0]


def caller_of(frame: FrameType | None) -> Caller:
    """Walk up the stack from `frame`, past helpers such as `gather`, to see who made the call."""
    is_shielded = False
    while frame:
        caller = _by_module.get(frame.f_globals.get("__name__")) or _classify(frame.f_globals)
        if caller is Caller.APPLICATION:
            return Caller.APPLICATION_UNDER_SHIELD if is_shielded else caller
        function = frame.f_code.co_name
        if caller is Caller.PROXY:
            if function == "wait_for":
                # Only Python 3.11 gives `wait_for` a task of its own, which ends with the call.
                # It is part of its caller's task, whoever that caller is.
                return Caller.APPLICATION
            is_shielded = is_shielded or function == "shield"
        elif function not in ("create_task", "run_in_executor"):
            # Functions with those two names are skipped, as they only wrap the loop's own methods.
            # uvloop has no Python frames, so the code that runs it seems to call every callback.
            runs_the_loop = not _RUNNING_A_LOOP.isdisjoint(frame.f_code.co_names)
            return Caller.LOOP if runs_the_loop else caller
        frame = frame.f_back
    return Caller.LOOP


def is_applications(coroutine: object) -> bool:
    """For a task whose starter is unknown: whether its own code could be the application's."""
    frame: FrameType | None = getattr(coroutine, "cr_frame", None)
    return frame is None or _classify(frame.f_globals) in (Caller.APPLICATION, Caller.PROXY)


def _classify(namespace: Mapping[str, Any]) -> Caller:
    module = namespace.get("__name__")
    if (caller := _by_module.get(module)) is None:
        caller = _by_module[module] = _classify_module(str(module), namespace.get("__file__"))
    return caller


def _classify_module(module: str, file: object) -> Caller:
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
    # `pip install --target` puts libraries beside the application, as for a Lambda.
    return bool(_installed_with(module, file))


def _installed_with(module: list[str], file: Path) -> set[str]:
    """The top-level packages and modules of the distribution that `module` is installed from."""
    depth = len(module) - (file.stem != "__init__")
    return _distribution_of(module[0], file.parents[depth]) if depth < len(file.parents) else set()


@functools.cache
def _distribution_of(package: str, folder: Path) -> set[str]:
    found: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError):  # Another user may have installed it, with a strict umask.
            paths = "\n" + record.read_text(encoding="utf-8", errors="replace")
            if f"\n{package}/" in paths or f"\n{package}.py," in paths:
                found.update(re.findall(r"\n(\w+)(?:/|\.py,)", paths))
    return found
