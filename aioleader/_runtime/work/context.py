"""Which work the running code is inside. Tasks and threads inherit that with their context."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioleader._runtime.work.pieces import Piece
    from aioleader._runtime.work.scope import Work

Scopes = tuple[tuple["Work", "Piece"], ...]
"""For each `Work` that some code is inside, the innermost job, block or thread call around it."""

enclosing: ContextVar[Scopes] = ContextVar("aioleader_work", default=())
"""The jobs and blocks of leader work that the caller runs in, or that started it."""
adopting: ContextVar[Scopes] = ContextVar("aioleader_adopting", default=())
"""The jobs and blocks that own the tasks, threads and processes which the caller starts. It is the
same as `enclosing`, except that it is empty in a task that a library has started for itself."""
in_job: ContextVar[bool] = ContextVar("aioleader_in_job", default=False)
"""True in a job or a scheduled run. In their threads, `sys.exit` ends only that call."""
blocks_around: ContextVar[tuple[Any, ...]] = ContextVar("aioleader_uninterrupted", default=())
"""The `uninterrupted()` blocks that the caller is inside."""


def caller_is_work() -> bool:
    """Whether the caller is inside some term's job or block, or a task started by one."""
    return any(work.encloses_caller for work, _ in enclosing.get())


def caller_is_out_of_time() -> bool:
    """Whether the caller is work whose time for a cleanup is over."""
    return any(work.is_recancelling and work.encloses_caller for work, _ in enclosing.get())
