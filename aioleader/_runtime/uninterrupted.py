"""`Term.uninterrupted()`: blocks that hold back the cancel of a voluntary stop."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import attrs

from aioleader._aio import Notifier


@attrs.define(eq=False)
class _Block:
    """One `uninterrupted()` block."""

    pieces: set[object]
    """The jobs and blocks whose cancel would interrupt it."""


_enclosing: contextvars.ContextVar[tuple[_Block, ...]] = contextvars.ContextVar(
    "aioleader_uninterrupted", default=()
)


class UninterruptedBlocks:
    """The `uninterrupted()` blocks in one `Work`."""

    def __init__(self) -> None:
        self._open: set[_Block] = set()
        self._held_back: dict[object, Callable[[], None]] = {}  # Each piece's cancel.
        self._delivered = Notifier()

    @property
    def cover_caller(self) -> bool:
        """Whether the caller is inside a block that still holds. Any thread may ask."""
        return any(block in self._open for block in _enclosing.get())

    def extend_to(self, piece: object) -> None:
        """`piece` begins where the caller is, so a cancel of it would interrupt the same blocks."""
        for block in self._open.intersection(_enclosing.get()):
            block.pieces.add(piece)

    def hold_back(self, piece: object, cancel: Callable[[], None]) -> bool:
        """Keep `cancel` for later, and say so, if it would interrupt a block."""
        if held := self._is_held(piece):
            self._held_back[piece] = cancel
        return held

    def _is_held(self, piece: object) -> bool:
        return any(piece in block.pieces for block in self._open)

    def end(self, *, deliver: bool) -> None:
        """No open block holds any longer. Without `deliver`, the caller cancels everything."""
        self._open.clear()
        if not deliver:
            self._held_back.clear()
        self._deliver()

    def _deliver(self) -> None:
        for piece in [each for each in self._held_back if not self._is_held(each)]:
            self._held_back.pop(piece)()
        self._delivered.notify()

    @asynccontextmanager
    async def block(self, pieces: Iterable[object], *, ends_in_cancel: bool) -> AsyncIterator[None]:
        """Without `ends_in_cancel`, the cancel arrives at the first await after the block."""
        block, outside = _Block(set(pieces)), _enclosing.get()
        self._open.add(block)
        _enclosing.set((*outside, block))
        try:
            yield
        finally:
            _enclosing.set(outside)
            stopped = not block.pieces.isdisjoint(self._held_back)
            self._open.discard(block)
            if stopped:
                self._deliver()
        if stopped and ends_in_cancel and not self.cover_caller:
            # Wait for the blocks of sibling tasks. If this task went on and raised at its next
            # entry, a task group would cancel them in the middle.
            await self._delivered.until(lambda: block.pieces.isdisjoint(self._held_back))
            await asyncio.sleep(0)  # The cancel arrives here.
