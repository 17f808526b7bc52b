"""Tells other threads of a SIGTERM whose Python handler has not run yet.

Python runs signal handlers only in the main thread. If the kernel gives the signal to another
thread, or gives it just before a blocking call begins, nothing interrupts that call. The main
thread of a sync program may then sleep until Kubernetes kills it. But Python does write each
signal's number to the descriptor that `signal.set_wakeup_fd` names, which any thread can read.
"""

import os
import signal
from contextlib import suppress

_pipe: list[int] = []
"""The reading and the writing end. They are never closed, since other code that replaces the
descriptor may put ours back later."""


def install() -> None:
    """Call this in the main thread. It does nothing if other code has set a descriptor."""
    if os.name != "posix":
        return
    if not _pipe:
        ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        _pipe.extend(ends)
    _replace(-1, _pipe[1])


def remove() -> None:
    """Call this in the main thread. It leaves the descriptor of other code in place."""
    if _pipe:
        _replace(_pipe[1], -1)


def forget_after_fork() -> None:
    """Stop sharing the pipe, or the parent would take this child's SIGTERM for its own."""
    remove()
    _pipe.clear()


def take_sigterm() -> bool:
    """Whether a SIGTERM has arrived since the last call, from whichever thread."""
    with suppress(BlockingIOError):
        return bool(_pipe) and signal.SIGTERM in os.read(_pipe[0], 1 << 16)
    return False


def _replace(old: int, new: int) -> None:
    # The only way to learn the current descriptor is to replace it.
    if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != old:
        signal.set_wakeup_fd(found, warn_on_full_buffer=False)
