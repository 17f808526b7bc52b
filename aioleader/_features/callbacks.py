"""Checks on the functions that users hand us, made when they are handed over."""

import inspect
from collections.abc import Callable
from functools import partial

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._runtime.work.callers import note_application_function


def is_async(function: Callable[..., object]) -> bool:
    return any(inspect.iscoroutinefunction(each) for each in (function, type(function).__call__))


def check_callback(role: str, function: Callable[..., object], *arguments: str) -> None:
    """Raise if `function` cannot be called with `arguments`. Otherwise the mistake would only show
    at the first call, which may be at the next change of leader."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:
        pass  # Some built-in functions have no signature to inspect.
    except TypeError:
        raise ConfigurationError(
            f"{role} must be a function that can be called as f({', '.join(arguments)}), "
            f"which {quoted(function)} is not"
        ) from None


def is_blocking(job: Callable[..., object]) -> bool:
    """Whether `job` is a plain `def`. A lambda is assumed to return something to await."""
    while isinstance(job, partial):
        job = job.func
    inner = inspect.unwrap(job)
    return not (is_async(job) or is_async(inner) or getattr(inner, "__name__", "") == "<lambda>")


def check_job(job: Callable[..., object], *arguments: str) -> None:
    check_callback("a job", job, *arguments)
    if not is_async(job) and (inspect.isgeneratorfunction(job) or inspect.isasyncgenfunction(job)):
        raise ConfigurationError(
            f"the job {job!r} is a generator, so calling it would run none of its code: remove "
            "its 'yield'"
        )
    note_application_function(job)
