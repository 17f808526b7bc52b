"""`Term.uninterrupted()`: blocks that hold back the cancel of a voluntary stop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import attrs

from aioleader._aio import Notifier
from aioleader._runtime.work.context import blocks_around
from aioleader._runtime.work.pieces import Piece, Stage
from aioleader._runtime.work.stopping import LOOK_EVERY, Stopper


@attrs.define(eq=False)
class _Block:
    pieces: list[Piece]
    """The tasks, jobs and blocks whose cancel would interrupt it. Empty once it is closed, because
    a task that was started inside keeps the block alive."""
    gives_way: Callable[[], bool] | None
    """Asked during a stop. Once it says yes, the block holds no longer."""


class UninterruptedBlocks:
    """The `uninterrupted()` blocks in one `Work`."""

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper
        self._open: set[_Block] = set()
        self._waiting_for: dict[Piece, Notifier] = {}  # Until no block holds that piece.

    @property
    def cover_caller(self) -> bool:
        """Whether the caller is inside a block that still holds. Any thread may ask."""
        return any(block in self._open for block in blocks_around.get())

    def extend_to(self, piece: Piece) -> None:
        """`piece` begins where the caller is, so a cancel of it would interrupt the same blocks."""
        for block in self._open.intersection(blocks_around.get()):
            block.pieces.append(piece)
            piece.holds += 1

    def end(self, among: Iterable[Piece]) -> None:
        """The blocks in these pieces hold no longer. The caller sends the cancels."""
        pieces = set(among)
        for block in [each for each in self._open if each.pieces[0] in pieces]:
            self._close(block)

    def ask_to_give_way(self) -> None:
        """A stop has begun. Close each block that gives way, now or when it comes to do so."""
        optional = [block for block in self._open if block.gives_way]
        for block in optional:
            if block.gives_way and block.gives_way():
                pieces = block.pieces
                self._close(block)
                self._stopper.review(reversed(pieces))
        if optional:
            asyncio.get_running_loop().call_later(LOOK_EVERY, self.ask_to_give_way)

    def _close(self, block: _Block) -> None:
        if block in self._open:
            self._open.remove(block)
            pieces, block.pieces = block.pieces, []
            for piece in pieces:
                piece.holds -= 1
                if not piece.holds and piece in self._waiting_for:
                    self._waiting_for.pop(piece).notify()

    async def wait_for_siblings(self, pieces: list[Piece]) -> None:
        """During a stop, wait until the other blocks within `pieces` have ended, and take the
        cancel that they held back. If the caller raised first, a task group would cancel them."""
        while held := next(filter(_holds_back_a_stop, reversed(pieces)), None):
            await self._waiting_for.setdefault(held, Notifier()).wait()
        await asyncio.sleep(0)  # The cancel arrives here.

    @asynccontextmanager
    async def block(
        self, pieces: list[Piece], *, ends_in_cancel: bool, gives_way: Callable[[], bool] | None
    ) -> AsyncIterator[None]:
        """`pieces` are the caller's own and those above it. Without `ends_in_cancel`, a cancel
        that was held back arrives at the first await after the block."""
        block, outside = _Block(pieces, gives_way), blocks_around.get()
        self._open.add(block)
        for piece in pieces:
            piece.holds += 1
        blocks_around.set((*(each for each in outside if each.pieces), block))
        try:
            yield
        finally:
            blocks_around.set(outside)
            stopped = block in self._open and any(map(_holds_back_a_stop, pieces))
            self._close(block)
            if stopped:
                self._stopper.review(reversed(pieces))
        if stopped and ends_in_cancel and not self.cover_caller:
            await self.wait_for_siblings(pieces)


def _holds_back_a_stop(piece: Piece) -> bool:
    return bool(piece.holds) and piece.stage is not Stage.RUNNING
