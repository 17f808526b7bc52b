"""What `sys.exit()` means in a scheduled run, and in a thread of any job.

Code that was written as a program, such as a click command, ends with `sys.exit`. asyncio lets a
`SystemExit` in any task end the event loop, so such a run would end each replica in turn. Here it
ends only that task or thread call: status 0 is a return, and any other an ordinary error.
"""

import asyncio
import itertools
import traceback
from collections.abc import Coroutine, Generator
from types import FrameType
from typing import Any

_OUR_SIGTERM = "aioleader._runtime.process.signals"


class ExitAsResult:
    """A `with` block that swallows `sys.exit(0)`, and turns any other status into `RuntimeError`.

    It is a class, because `contextmanager` sets an attribute on each exception that passes through
    it, and that fails for an exception that is a frozen dataclass.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, SystemExit) or _comes_from_a_signal(error):
            return False
        if error.code not in (0, None):
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
        return True


def _comes_from_a_signal(error: SystemExit) -> bool:
    """Whether a signal handler raised `error`. Such an exit is meant for the whole process.

    A handler runs inside whatever code the main thread is in, and gets that code's frame as an
    argument. So look in the traceback for a function that was given the frame of its own caller.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_globals.get("__name__") == _OUR_SIGTERM or any(
        _has_argument(inner, outer) for outer, inner in itertools.pairwise(frames)
    )


def _has_argument(frame: FrameType, wanted: object) -> bool:
    values = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
    return any(value is wanted for value in itertools.chain.from_iterable(values))


def with_exit_as_result(coroutine: Any) -> Any:
    """Apply `ExitAsResult` to a new task's coroutine. `create_task` refuses any other object."""
    return _Coroutine(coroutine) if asyncio.iscoroutine(coroutine) else coroutine


class _Coroutine(Coroutine[Any, Any, Any], Generator[Any, Any, Any]):
    """Runs each step of a coroutine inside `ExitAsResult`.

    An `async def` around the coroutine would hide its name and its stack, and would leave it
    unawaited if the task were cancelled before its first step.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.__wrapped__ = self._coroutine = coroutine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def send(self, value: object) -> Any:
        with ExitAsResult():
            return self._coroutine.send(value)
        raise StopIteration

    def throw(self, *error: Any) -> Any:
        with ExitAsResult():
            return self._coroutine.throw(*error)
        raise StopIteration

    def close(self) -> None:
        self._coroutine.close()
