"""The order and the timing in which the tasks, thread calls and processes of some work are stopped.

Tasks are cancelled with `Task.cancel()`, as `asyncio.timeout` does it. An anyio cancel scope would
cancel every later await too, and so cut `finally: await flush()` short.
"""

import asyncio
from collections.abc import Iterable

from aioleader._runtime.work.pieces import Piece, Stage

POLL_INTERVAL = 0.1
"""How often to check the tasks, thread calls and processes that are yet to be stopped. A task that
keeps ignoring its cancel gets another at each check."""
TIME_TO_PASS_ON = 0.01
"""Once the term is lost or `shutdown_grace` is over, a task has this many seconds to cancel the
tasks that it started. Then we cancel them."""


class Stopper:
    """Interrupts each task, thread call or process ("piece") of stopping work when its turn comes.

    `stop`, `finish_stop`, `cancel` and `start_recancelling` are the steps of `Work` that have the
    same names, for a list of pieces in which parents come before their children.
    """

    __slots__ = ("_timer", "_waiting")

    def __init__(self) -> None:
        self._waiting: dict[Piece, None] = {}
        """The tasks, thread calls and processes yet to be interrupted, oldest first."""
        self._timer: asyncio.TimerHandle | None = None

    def stop(self, pieces: Iterable[Piece]) -> None:
        """Interrupt each task, thread call or process once, normally after the task that started it
        has ended. Skip any that is already being stopped."""
        running = [piece for piece in pieces if piece.stage is Stage.RUNNING]
        for piece in running:
            piece.begin_stop(lost=False)
        self._advance(running, Stage.STOPPING)

    def finish_stop(self, pieces: list[Piece]) -> None:
        """`shutdown_grace` is over: send the cancels that `stop` delayed, and kill child processes.

        If cleanup code has started a task, we do not cancel that task until the one that started it
        has ended, because the cleanup may need it.
        """
        for piece in pieces:
            piece.finish_stop()
        to_kill = [piece for piece in pieces if piece.stage is Stage.RECANCELLING]
        self.start_recancelling(to_kill)
        self.interrupt_if_due(pieces)
        self._stop_waiting_for_parents([piece for piece in pieces if not piece.is_cleanup])

    def cancel(self, pieces: list[Piece]) -> None:
        """The term is lost: promptly interrupt every task, thread call and process, even those that
        are cleaning up."""
        for piece in pieces:
            piece.begin_stop(lost=True)
            piece.is_cleanup = False
        self._advance(pieces, Stage.STOPPING)
        self._stop_waiting_for_parents(pieces)

    def start_recancelling(self, pieces: list[Piece]) -> None:
        """Interrupt each task, thread call or process every `POLL_INTERVAL` until it has ended."""
        self._advance(pieces, Stage.RECANCELLING)

    def add(self, piece: Piece, stage: Stage) -> None:
        """Arrange to stop a task, thread call or process that started while its work was already
        being stopped. `stage` is how far that stop has come."""
        parent = piece.parent
        piece.is_cleanup = bool(parent and (parent.is_cleanup or parent.is_cancelled))
        piece.stage = stage if stage is Stage.RECANCELLING else Stage.STOPPING
        self._waiting[piece] = None
        self._poll_later()

    def forget(self, piece: Piece) -> None:
        self._waiting.pop(piece, None)
        if self._timer and not self._waiting:
            self._timer.cancel()
            self._timer = None

    def interrupt_if_due(self, pieces: Iterable[Piece]) -> None:
        """Interrupt those of `pieces` that are to be stopped and whose turn has come. Call this
        when that may have changed, as when the task that started them has ended."""
        for piece in list(pieces):
            if piece in self._waiting and piece.is_due():
                if piece.stage is not Stage.RECANCELLING:
                    self.forget(piece)
                piece.interrupt()

    def _advance(self, pieces: list[Piece], stage: Stage) -> None:
        for piece in pieces:
            if not piece.ended:
                piece.stage = max(piece.stage, stage)
                self._waiting[piece] = None
        self.interrupt_if_due(pieces)
        self._poll_later()

    def _poll_later(self) -> None:
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(POLL_INTERVAL, self._poll)

    def _poll(self) -> None:
        """Polling is needed because asyncio has no callback for a change in `Task.cancelling()`."""
        self._timer = None
        for piece in self._waiting:
            piece.poll()
        self.interrupt_if_due(self._waiting)
        self._poll_later()

    def _stop_waiting_for_parents(self, pieces: list[Piece]) -> None:
        """After `TIME_TO_PASS_ON`, interrupt `pieces` even if the tasks that started them run on.

        Each iteration of the event loop cancels one level of the tree. By the next iteration, a
        task group in that level has cancelled its own tasks. They then get no second cancel from
        us, which would interrupt their cleanup.
        """
        loop = asyncio.get_running_loop()

        def cancel_top_level(left: list[Piece]) -> None:
            waiting = {piece: None for piece in left if piece in self._waiting}
            top_level = [piece for piece in waiting if piece.parent not in waiting]
            for piece in top_level:
                piece.stage = max(piece.stage, Stage.OVERDUE)
                del waiting[piece]
            self.interrupt_if_due(top_level)
            if waiting:
                loop.call_soon(cancel_top_level, list(waiting))

        if any(piece in self._waiting for piece in pieces):
            loop.call_later(TIME_TO_PASS_ON, cancel_top_level, pieces)
