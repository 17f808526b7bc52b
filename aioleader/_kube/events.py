"""Kubernetes Events on Leases, in client-go's form. They are best effort, and delay nothing."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from math import inf

import anyio

from aioleader._aio import Tasks
from aioleader._core.errors import BackendError
from aioleader._core.record import Json, format_time
from aioleader._core.timing import backoff
from aioleader._kube.client import Client
from aioleader._log import LogLimiter, log

DELAY = 0.05  # Events wait this long, so that they do not slow the handover that they report.
FLUSH = 0.5  # Closing waits for unsent Events until the newest is this many seconds old.
BACKLOG = 2000
ATTEMPTS = 10
PASSING_403 = 10.0  # An API server that is starting answers 403 to all, for less than this long.
LONGEST_PAUSE = 10.0
LONGEST_RETRY_AFTER = 45.0
FORBIDDEN_PAUSE = 30.0  # After a 403, the Events of that namespace are dropped for this long.


class Events:
    def __init__(self, client: Client, host: str) -> None:
        self._client, self._host = client, host
        self._tasks = Tasks()
        self._queue: deque[tuple[str, Json]] = deque(maxlen=BACKLOG)
        self._sender: asyncio.Task[None] | None = None
        self._recorded_at = -FLUSH
        self._now = asyncio.get_running_loop().time
        self._forbidden_until: dict[str, float] = {}  # By namespace.
        # A namespace is in this set if the server accepted our most recent Event for that
        # namespace. A 403 there may be temporary, so it is retried.
        self._allowed: set[str] = set()
        self._failures: defaultdict[str, LogLimiter] = defaultdict(LogLimiter)  # By namespace.

    def record(self, namespace: str, name: str, uid: str, message: str) -> None:
        now = format_time(time.time())[:19] + "Z"
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "namespace": namespace}
        event = {
            "metadata": {"name": f"{name[:236].rstrip('.-')}.{time.time_ns():x}"},
            # `kubectl describe lease` shows only Events that carry the uid.
            "involvedObject": {**lease, "name": name, "uid": uid},
            "type": "Normal",
            "reason": "LeaderElection",
            "message": message,
            "source": {"component": name, "host": self._host},
            "reportingComponent": name,
            "reportingInstance": self._host,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        if not self._is_forbidden(namespace):
            self._queue.append((namespace, event))
            self._recorded_at = self._now()
            if self._sender is None or self._sender.done():
                self._sender = self._tasks.spawn(self._send_all())

    async def aclose(self) -> None:
        if self._sender and self._sender.cancelling():  # `asyncio.run` cancels it at exit.
            self._sender = self._tasks.spawn(self._send_all())
        left = self._recorded_at + FLUSH - self._now()
        await self._tasks.close(grace=max(left, 0))

    def _is_forbidden(self, namespace: str) -> bool:
        return self._now() < self._forbidden_until.get(namespace, -inf)

    async def _send_all(self) -> None:
        await anyio.sleep(DELAY)
        while self._queue:
            namespace, event = self._queue.popleft()
            if not self._is_forbidden(namespace):
                try:
                    await self._send(namespace, event)
                except asyncio.CancelledError:
                    self._queue.appendleft((namespace, event))  # `aclose` may try once more.
                    raise

    async def _send(self, namespace: str, event: Json) -> None:
        """Send one Event, with retries. If an outage ends a term, the first tries to send "stopped
        leading" fail too, and that is the Event that operators want most."""
        path = f"/api/v1/namespaces/{namespace}/events"
        refused_since = inf
        for attempt in range(1, ATTEMPTS + 1):
            try:
                # A 409 says that an earlier attempt arrived.
                await self._client.request("POST", path, body=event, timeout=5, expect=(409,))
            except BackendError as error:
                is_final = error.refused
                if error.status == 403:
                    # Many Roles leave Events out, so a 403 on the very first try is final. After an
                    # earlier success or outage, it may come from a server that is restarting.
                    refused_since = min(refused_since, self._now())
                    may_pass = attempt > 1 or namespace in self._allowed
                    is_final = not may_pass or self._now() >= refused_since + PASSING_403
                    if is_final:
                        self._forbidden_until[namespace] = self._now() + FORBIDDEN_PAUSE
                if is_final or attempt == ATTEMPTS:
                    self._allowed.discard(namespace)
                    level = logging.INFO if self._failures[namespace].allows() else logging.DEBUG
                    log.log(
                        level,
                        "recording no Events in Kubernetes (the election works without them): %s",
                        error,
                    )
                    return
                asked = min(error.retry_after, LONGEST_RETRY_AFTER)
                await anyio.sleep(max(backoff(attempt, 0.5, LONGEST_PAUSE), asked))
            else:
                self._allowed.add(namespace)
                if self._failures[namespace].reset():
                    log.info("recording Events again in the namespace %s", namespace)
                return
