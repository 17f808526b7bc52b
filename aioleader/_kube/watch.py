"""A Kubernetes watch that reconnects by itself."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping

import anyio

from aioleader._aio import Tasks
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._core.timing import backoff
from aioleader._kube.client import Client
from aioleader._kube.replies import Reply, failure
from aioleader._log import log

LONGEST_PAUSE = 45.0
"""The longest back-off. With an attempt's own time, a failed watch is retried within a minute."""

UNCHECKED_WATCH_SECONDS = 40
"""After how long the server is asked to end a watch. A quiet watch looks just like one whose
connection has died, until that end fails to come. With up to 20% of jitter, and the client's
timeout for opening it, a dead watch is noticed in under a minute."""

CHECKED_WATCH_SECONDS = 2400
"""After how long the server is asked to end a watch whose caller notices by itself that it is dead.
An election notices, because it stops hearing of renewals."""

PASSING_REFUSALS = 5
"""How many 403s in a row a watch that once worked may get before it counts as forbidden. A server
that is starting answers 403 until it has read the Roles. Five tries take about 15 s."""


async def _from_current_state() -> str:
    """Return the resourceVersion "0", with which a watch begins with an ADDED for each object.

    A Lease's own version may be too old to watch from, and a watch with no version waits for etcd.
    """
    return "0"


class Watch:
    """Follows the objects under `path` until `close`, and reconnects with back-off.

    Args:
        on_event: Gets each event's type (ADDED, MODIFIED or DELETED) and object.
        on_state: Gets `None` whenever a connection opens, and the error whenever one fails.
        start: Gives the version to watch from, before each connection. It may list first.
        seconds: The least time after which a connection is replaced as a matter of course.
    """

    def __init__(
        self,
        client: Client,
        tasks: Tasks,
        path: str,
        *,
        on_event: Callable[[str, Json], None],
        on_state: Callable[[BackendError | None], None],
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        start: Callable[[], Awaitable[str]] = _from_current_state,
        seconds: int = UNCHECKED_WATCH_SECONDS,
    ) -> None:
        self.error: BackendError | None = None
        self.failures = 0
        """How many connections in a row have failed to open."""
        self.refusals = 0
        """How many connections in a row were answered with 403."""
        self.closed = False
        self._client, self._tasks, self._path = client, tasks, path
        self._query, self._headers, self._start = query or {}, headers, start
        self._on_event, self._on_state, self._seconds = on_event, on_state, seconds
        self._now = asyncio.get_running_loop().time
        self._alive_at = self._now()
        self._has_opened = False
        # The resourceVersion of the last BOOKMARK event: the server has sent every change up to it.
        self._bookmark = 0
        self._task = tasks.spawn(self._run())

    @property
    def forbidden(self) -> bool:
        """Whether the Role lacks `watch`. If the watch has worked before, a few 403s do not count,
        because a server that is restarting refuses everyone."""
        return self.refusals > (PASSING_REFUSALS if self._has_opened else 0)

    def close(self) -> None:
        self.closed = True
        self._task.cancel()

    def restart(self, silent_for: float) -> None:
        """Replace the connection, unless it sent something in the last `silent_for` seconds."""
        if self._now() - self._alive_at >= silent_for:
            self._alive_at = self._now()
            self._task.cancel()
            self._task = self._tasks.spawn(self._run())

    async def _run(self) -> None:
        quick_ends = 0
        while True:
            began = self._now()
            error = await self._connect()
            # Back off also if the watch ends at once with no error, as behind a broken proxy.
            quick_ends = 1 if self._now() - began > 5 else quick_ends + 1
            pause = backoff(quick_ends, first=0.05, longest=5.0) * random.uniform(0.5, 1)
            if error:
                self._set_state(error)
                pause = max(pause, min(error.retry_after, LONGEST_PAUSE))
            if self.refusals:
                pause = max(pause, backoff(self.refusals, first=0.5, longest=LONGEST_PAUSE))
            await anyio.sleep(pause)

    async def _connect(self) -> BackendError | None:
        try:
            version = await self._start()
            query = {**self._query, "resourceVersion": version}
            if version != "0":  # From version 0, some servers fail when asked for bookmarks.
                # The version of an object that rarely changes soon becomes too old to resume from,
                # so resume from the last bookmark if that is later.
                if self._bookmark > int(version):
                    query["resourceVersion"] = str(self._bookmark)
                query["allowWatchBookmarks"] = "true"
            seconds = random.randint(self._seconds, self._seconds * 6 // 5)
            await self._client.stream(
                self._path, query, self._headers, seconds, self._on_open, self._on_line
            )
        except BackendError as error:
            return error.with_traceback(None)
        except Exception as error:
            log.exception("the watch on %s met an unexpected error", self._path)
            return BackendError(f"unexpected {type(error).__name__}; see the log")
        return None

    def _on_open(self) -> None:
        self._has_opened = True
        self._set_state(None)

    def _set_state(self, error: BackendError | None) -> None:
        self.error = error
        self.failures = self.failures + 1 if error else 0
        if error:
            self._bookmark = 0
        self.refusals = self.refusals + 1 if error and error.status == 403 else 0
        self._on_state(error)

    def _on_line(self, event: Json) -> None:
        self._alive_at = self._now()
        kind, subject = event.get("type"), event.get("object")
        if not isinstance(subject, dict):
            raise BackendError(f"the watch on {self._path} sent a line that is no event")
        if kind == "ERROR":
            code = subject.get("code")
            raise failure(
                Reply(code if isinstance(code, int) else 500, subject), "WATCH", self._path
            )
        if kind == "BOOKMARK":  # It has only a version, so it must not be decoded as a Lease.
            metadata = subject.get("metadata")
            version = str(metadata.get("resourceVersion")) if isinstance(metadata, dict) else ""
            self._bookmark = int(version) if version.isdecimal() else 0
        elif kind in ("ADDED", "MODIFIED", "DELETED"):
            self._on_event(kind, subject)
