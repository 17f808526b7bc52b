"""Checks on the functions that users hand us, made when they are handed over."""

import inspect
from collections.abc import Callable

from aioleader._core.errors import ConfigurationError


def is_async(function: Callable[..., object]) -> bool:
    return any(inspect.iscoroutinefunction(each) for each in (function, type(function).__call__))


def check_callback(role: str, function: Callable[..., object], *arguments: str) -> None:
    """Refuse now what would only fail at the first change of leader."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:
        pass  # A built-in that keeps its signature to itself.
    except TypeError:
        raise ConfigurationError(
            f"{role} must be a function that can be called as f({', '.join(arguments)}), "
            f"which {function!r} is not"
        ) from None


def check_job(job: Callable[..., object], *arguments: str) -> None:
    check_callback("a job", job, *arguments)
    inner = inspect.unwrap(job)
    if (
        inspect.isfunction(inner)
        and inner.__name__ != "<lambda>"
        and not (is_async(job) or is_async(inner))
    ):
        raise ConfigurationError(
            f"the job {inner.__name__} must be an 'async def', or it would block the event loop: "
            "call sync code from an async job, with 'await term.to_thread(...)'"
        )
