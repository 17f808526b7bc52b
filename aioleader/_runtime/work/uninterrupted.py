"""`Term.uninterrupted()`: blocks that delay the cancel of a voluntary stop, such as a shutdown."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import attrs

from aioleader._aio import Notifier
from aioleader._runtime.work.context import blocks_around
from aioleader._runtime.work.pieces import Piece, Stage
from aioleader._runtime.work.stopping import POLL_INTERVAL, Stopper


@attrs.define(eq=False)
class _Block:
    pieces: list[Piece]
    """The tasks, jobs and blocks whose cancel would interrupt this block. The list is emptied when
    the block closes. A task that was started inside still refers to the block through its context,
    and would otherwise keep all of these in memory."""
    gives_way: Callable[[], bool] | None
    """Polled during a stop. Once it returns True, the block no longer delays the stop."""


class UninterruptedBlocks:
    """The `uninterrupted()` blocks in one `Work`."""

    __slots__ = ("_open", "_stopper")

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper
        self._open: dict[_Block, None] = {}  # An empty dict is a third of the size of an empty set.

    @property
    def cover_caller(self) -> bool:
        """Whether the caller is inside an open `uninterrupted()` block. This is thread-safe."""
        return any(block in self._open for block in blocks_around.get())

    def extend_to(self, piece: Piece) -> None:
        """Let the `uninterrupted()` blocks around the caller also protect `piece`, a nested block
        of work that the caller is entering."""
        for block in self._open.keys() & blocks_around.get():
            block.pieces.append(piece)
            piece.holds += 1

    def end(self, among: Iterable[Piece]) -> None:
        """Close the `uninterrupted()` blocks that these tasks opened, without cancelling them."""
        pieces = set(among)
        for block in [each for each in self._open if each.pieces[0] in pieces]:
            self._close(block)

    def ask_to_give_way(self) -> None:
        """During a stop, cancel each `uninterrupted()` block once its `gives_way` returns True.

        HTTP handlers use this: a stop waits for one, unless its response turns out to be a stream.
        """
        optional = [block for block in self._open if block.gives_way]
        for block in optional:
            if block.gives_way and block.gives_way():
                pieces = block.pieces
                self._close(block)
                self._stopper.interrupt_if_due(reversed(pieces))
        if optional:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self.ask_to_give_way)

    def _close(self, block: _Block) -> None:
        if block in self._open:
            del self._open[block]
            pieces, block.pieces = block.pieces, []
            for piece in pieces:
                piece.holds -= 1
                if not piece.holds and piece.holds_ended:
                    piece.holds_ended.notify()

    async def wait_for_siblings(self, pieces: list[Piece]) -> None:
        """During a stop, wait for the `uninterrupted()` blocks of all tasks that `pieces` (the
        caller and the tasks above it) have started.

        Two tasks of one task group may each be in a block. If the first to finish raised at once,
        the group would cancel the other in the middle of its block.
        """
        while held := next(filter(_delays_a_stop, reversed(pieces)), None):
            held.holds_ended = held.holds_ended or Notifier()
            await held.holds_ended.wait()
        await asyncio.sleep(0)  # The cancel that the blocks delayed is raised here.

    @asynccontextmanager
    async def block(
        self, pieces: list[Piece], *, ends_in_cancel: bool, gives_way: Callable[[], bool] | None
    ) -> AsyncIterator[None]:
        """Keep a voluntary stop, such as a shutdown, from cancelling `pieces` until the body ends.

        Args:
            pieces: The task or block that the caller runs in, followed by those that started it.
            ends_in_cancel: Raise a delayed cancel on leaving the block. Without this, the cancel
                arrives at the first await after the block.
            gives_way: Polled during a stop. Once it returns True, the protection ends early.
        """
        block, outside = _Block(pieces, gives_way), blocks_around.get()
        self._open[block] = None
        for piece in pieces:
            piece.holds += 1
        blocks_around.set((*(each for each in outside if each.pieces), block))
        try:
            yield
        finally:
            blocks_around.set(outside)
            stopped = block in self._open and any(map(_delays_a_stop, pieces))
            self._close(block)
            if stopped:
                self._stopper.interrupt_if_due(reversed(pieces))
        if stopped and ends_in_cancel and not self.cover_caller:
            await self.wait_for_siblings(pieces)


def _delays_a_stop(piece: Piece) -> bool:
    return bool(piece.holds) and piece.stage is not Stage.RUNNING
