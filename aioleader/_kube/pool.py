"""Connections to one server that are kept between requests."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aioleader._aio import Tasks

if TYPE_CHECKING:
    from aioleader._kube.transport import HttpConnection

SURPLUS_SECONDS = 5.0
"""How long a connection may be idle while the pool has more than it wants."""

ENOUGH_IDLE = 16
"""With this many idle connections, opening a new one closes the oldest idle one."""


class ConnectionPool:
    """Lends each connection to one request at a time. It makes no request wait.

    Args:
        connect: Makes a connection with the given TLS settings.
        wanted: Gives the number of connections that are worth keeping.
        most: No idle connection is kept beyond this number of connections in all.
    """

    def __init__(
        self,
        connect: Callable[[ssl.SSLContext], "HttpConnection"],
        tasks: Tasks,
        wanted: Callable[[], int],
        most: int,
    ) -> None:
        self._connect, self._tasks, self._wanted, self._most = connect, tasks, wanted, most
        self._now = asyncio.get_running_loop().time
        # The idle connections, each with the time of its last answer, oldest first. The newest is
        # lent first: it is the least likely to have died, and any surplus then stays idle.
        self._idle: deque[tuple[float, HttpConnection]] = deque()
        self._closing: dict[HttpConnection, asyncio.Task[None]] = {}
        self._lent = 0
        self._closed = False

    @contextmanager
    def lend(self, tls: ssl.SSLContext, *, fresh: bool) -> Iterator["HttpConnection"]:
        """Lend a connection for one request. With `fresh`, it is one that was never used before."""
        connection, lent_at = self._take(tls, fresh), self._now()
        self._lent += 1
        self._close_surplus()
        try:
            yield connection
        finally:
            self._lent -= 1
            if connection.answered and not self._closed:
                self._idle.append((self._now(), connection))
            else:
                self._close(connection)
                # This request got no answer. Whatever broke its connection, such as a dropped NAT
                # table, may have broken all that have been idle since it was sent.
                while self._idle and self._idle[0][0] <= lent_at:
                    self._close_oldest()

    def close(self) -> None:
        self._closed = True
        for connection, task in list(self._closing.items()):
            if task.cancelling():  # `asyncio.run` cancels every task at exit, perhaps unstarted.
                self._close(connection)
        while self._idle:
            self._close_oldest()

    def _take(self, tls: ssl.SSLContext, fresh: bool) -> "HttpConnection":
        while self._idle and not fresh:
            _, connection = self._idle.pop()
            if connection.tls is tls:
                return connection
            self._close(connection)  # Its certificates have been replaced.
        idle = len(self._idle)
        if idle >= ENOUGH_IDLE or (idle and idle + self._lent >= self._most):
            self._close_oldest()
        return self._connect(tls)

    def _close_surplus(self) -> None:
        while self._idle and len(self._idle) + self._lent > self._wanted():
            if self._now() - self._idle[0][0] <= SURPLUS_SECONDS:
                return
            self._close_oldest()

    def _close_oldest(self) -> None:
        self._close(self._idle.popleft()[1])

    def _close(self, connection: "HttpConnection") -> None:
        def on_done(task: "asyncio.Task[None]") -> None:
            if not task.cancelled():
                self._closing.pop(connection, None)

        self._closing[connection] = task = self._tasks.spawn(connection.aclose())
        task.add_done_callback(on_done)
