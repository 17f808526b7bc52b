"""Which tasks, thread calls and processes ("pieces") of a `Work` run, and who started whom.

At the top are jobs and blocks, and below each piece are the tasks, thread calls and child processes
that it started. When a parent ends before its children do:

    the parent                        its children
    a task ends, or a block is left   go on, as children of the piece above
    a job or a run returns            go on until the term ends
    a job, a run or a block fails     are stopped, and the next try waits for that

A failed piece stays in the tree until its last child has ended, so that one can wait for it.
"""

import asyncio
from collections.abc import Callable

from aioleader._runtime.work.pieces import Piece, Stage
from aioleader._runtime.work.stopping import Stopper

STACKS_SHOWN = 20


class Tree:
    """The tasks, thread calls and processes ("pieces") of one `Work`, by who started whom.

    Args:
        on_change: Called when the first piece starts, and when the last one ends.
        on_leftovers: Gets each piece that has failed while its children still run.
    """

    __slots__ = ("_on_change", "_on_leftovers", "running", "stage", "stopper")

    def __init__(
        self, on_change: Callable[[], None], on_leftovers: Callable[[Piece], None]
    ) -> None:
        self.running: dict[Piece, None] = {}
        """Every running task, thread call and process, each after the one that started it."""
        self.stage = Stage.RUNNING
        """How far the stop of the whole work has come. What starts during a stop is stopped too."""
        self.stopper = Stopper()
        self._on_change, self._on_leftovers = on_change, on_leftovers

    def add(self, piece: Piece, parent: Piece | None) -> None:
        self.running[piece] = None
        if parent:
            piece.parent = parent
            if parent.children is None:
                parent.children = {}
            parent.children[piece] = None
        if self.stage or (parent and parent.stage):
            self.stopper.add(piece, max(self.stage, parent.stage) if parent else self.stage)
        if len(self.running) == 1:
            self._on_change()

    def move(self, piece: Piece, parent: Piece | None) -> None:
        former, piece.parent = piece.parent, parent
        if parent and parent.children is not None:  # As an ancestor, it has children already.
            parent.children[piece] = None
        if former and former.children:
            del former.children[piece]
            if former.ended and not former.children:
                self._remove(former)

    def end(self, piece: Piece, *, failed: bool = False) -> None:
        """Remove a task, thread call or process that has ended. What it started passes to its
        parent, or is stopped if `failed`."""
        if piece.ended:
            return
        del self.running[piece]
        if piece.stage:
            self.stopper.forget(piece)
        children = list(piece.children) if piece.children else ()
        if not failed:
            for child in children:
                self.move(child, piece.parent)
        piece.ended = True
        if piece.children:
            self._on_leftovers(piece)
        else:
            self._remove(piece)
        if children:
            self.stopper.interrupt_if_due(children)
        if not self.running:
            self._on_change()

    def _remove(self, piece: Piece) -> None:
        self.move(piece, None)
        for callback in piece.on_gone:
            callback()


def when_gone(piece: Piece, callback: Callable[[], object]) -> None:
    """Call `callback` once `piece` has ended, and so has all that it started."""
    if piece.is_in_tree:
        piece.on_gone += (callback,)
    else:
        callback()


async def until_gone(piece: Piece) -> None:
    gone = asyncio.Event()
    when_gone(piece, gone.set)
    await gone.wait()


def descendants(piece: Piece) -> list[Piece]:
    """All that `piece` started, directly or not, and that still runs. Parents come first."""
    found = list(piece.children or ())
    for each in found:
        found.extend(each.children or ())
    return [each for each in found if not each.ended]


def stacks(pieces: list[Piece]) -> str:
    """The stack traces of these tasks and threads, for the log. Each distinct one is shown once."""
    shown = list(dict.fromkeys(piece.stack() for piece in pieces[:STACKS_SHOWN]))
    if len(pieces) > STACKS_SHOWN:
        shown.append(f"  (and {len(pieces) - STACKS_SHOWN} more)")
    return "\n".join(shown)
