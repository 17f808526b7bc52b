"""The order and the timing in which the pieces of some work are stopped.

Tasks are cancelled with `Task.cancel()`, as `asyncio.timeout` does it. An anyio cancel scope would
cancel every later await too, and so cut `finally: await flush()` short.
"""

import asyncio
from collections.abc import Iterable

from aioleader._runtime.work.pieces import Piece, Stage

LOOK_EVERY = 0.1
"""How often forced work is cancelled again, and other work is asked whether its turn has come."""
TIME_TO_PASS_ON = 0.01
"""After a loss or the grace, how long a parent has to pass its cancel on before we step in."""


class Stopper:
    def __init__(self) -> None:
        self._waiting: dict[Piece, None] = {}
        """The pieces that have yet to be interrupted, in the order in which they started."""
        self._timer: asyncio.TimerHandle | None = None

    def stop(self, pieces: Iterable[Piece]) -> None:
        """Interrupt each in its turn. A piece that is stopping already is left as it is."""
        running = [piece for piece in pieces if piece.stage is Stage.RUNNING]
        for piece in running:
            piece.begin_stop(lost=False)
        self._advance(running, Stage.STOPPING)

    def cancel(self, pieces: list[Piece]) -> None:
        """After a loss: interrupt all within moments, also those that are cleaning up."""
        for piece in pieces:
            piece.begin_stop(lost=True)
            piece.is_cleanup = False
        self._advance(pieces, Stage.STOPPING)
        self._stop_waiting_for_parents(pieces)

    def end_grace(self, pieces: list[Piece]) -> None:
        """Send what a voluntary stop has held back or left out, and kill child processes."""
        for piece in pieces:
            piece.end_grace()
        self._advance([piece for piece in pieces if piece.stage is Stage.FORCED], Stage.FORCED)
        self.review(pieces)
        self._stop_waiting_for_parents([piece for piece in pieces if not piece.is_cleanup])

    def force(self, pieces: list[Piece]) -> None:
        self._advance(pieces, Stage.FORCED)

    def add(self, piece: Piece, stage: Stage) -> None:
        """`piece` has started while the work around it is at `stage`."""
        parent = piece.parent
        piece.is_cleanup = bool(parent and (parent.is_cleanup or parent.is_cancelled))
        piece.stage = stage if stage is Stage.FORCED else Stage.STOPPING
        self._waiting[piece] = None
        self._look_later()

    def forget(self, piece: Piece) -> None:
        self._waiting.pop(piece, None)
        if self._timer and not self._waiting:
            self._timer.cancel()
            self._timer = None

    def review(self, pieces: Iterable[Piece]) -> None:
        """Interrupt those whose turn has come."""
        for piece in list(pieces):
            if piece in self._waiting and piece.is_due():
                if piece.stage is not Stage.FORCED:
                    self.forget(piece)
                piece.interrupt()

    def _advance(self, pieces: list[Piece], stage: Stage) -> None:
        for piece in pieces:
            if not piece.ended:
                piece.stage = max(piece.stage, stage)
                self._waiting[piece] = None
        self.review(pieces)
        self._look_later()

    def _look_later(self) -> None:
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._timer = None
        for piece in self._waiting:
            piece.look_again()
        self.review(self._waiting)
        self._look_later()

    def _stop_waiting_for_parents(self, pieces: list[Piece]) -> None:
        """One generation is cancelled in each turn of the loop. A task group in the generation
        before has then passed its own cancel on, so its tasks do not get a second one."""
        loop = asyncio.get_running_loop()

        def next_generation(left: list[Piece]) -> None:
            waiting = {piece: None for piece in left if piece in self._waiting}
            generation = [piece for piece in waiting if piece.parent not in waiting]
            for piece in generation:
                piece.stage = max(piece.stage, Stage.OVERDUE)
                del waiting[piece]
            self.review(generation)
            if waiting:
                loop.call_soon(next_generation, list(waiting))

        if any(piece in self._waiting for piece in pieces):
            loop.call_later(TIME_TO_PASS_ON, next_generation, pieces)
