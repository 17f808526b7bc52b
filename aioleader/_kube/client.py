"""Requests to one API server, each bounded in time and size."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Container, Mapping
from typing import TYPE_CHECKING, TypeVar

import anyio

from aioleader._aio import Tasks, import_off_loop, move_on_after, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._core.store import Need
from aioleader._kube.auth.credentials import Grant
from aioleader._kube.auth.target import Target
from aioleader._kube.capacity import FEWEST_CONNECTIONS, Capacity, most_connections
from aioleader._kube.pool import ConnectionPool
from aioleader._kube.replies import SIZE_LIMIT, Reply, failure, parse, too_large
from aioleader._kube.request_queue import RequestQueue, Ticket

if TYPE_CHECKING:
    from aioleader._kube.transport import HttpConnection, Response

T = TypeVar("T")

PAGE_SIZE = 100
MOST_PAGES = 500
LIST_SIZE_LIMIT = 64 * 2**20
"""The limit on all the pages of a list together. One page may exceed `SIZE_LIMIT`."""
LARGE_LIST_SIZE_LIMIT = 256 * 2**20  # Room for 4,096 shards with 16 KiB of checkpoints each.

WATCH_OPEN_TIMEOUT = 10.0


class Client:
    """Requests for Leases, which carry a `Need`, go through a priority queue and share one pool of
    connections. Watches, Events and the rest have another pool, so they never delay a renewal."""

    def __init__(self, target: Target) -> None:
        self.target = target
        capacity = Capacity(most_connections())
        self._tasks = Tasks()
        self._queue = RequestQueue(capacity, target.server)
        self._lease_pool = ConnectionPool(
            self._connect, self._tasks, lambda: capacity.wanted, capacity.most
        )
        self._other_pool = ConnectionPool(
            self._connect, self._tasks, lambda: FEWEST_CONNECTIONS, capacity.most
        )
        self._prepared, self._preparing = False, asyncio.Lock()
        # Only a few watches open at once, as a thousand handshakes would starve renewals of CPU.
        self._opening = anyio.Semaphore(8, fast_acquire=True)

    async def prepare(self) -> None:
        """Import kubernetes_asyncio and aiohttp in a thread, as that takes most of a second.

        The first request calls this if nobody has done so before.
        """
        if self._prepared:
            return
        async with self._preparing:
            if self._prepared:
                return
            try:
                await import_off_loop("aioleader._kube.transport")
                from aioleader._kube import transport

                rest_client = await off_loop(transport.build_rest_client, self.target)
            except OSError as error:  # Such as too many open files, which may pass.
                raise BackendError(f"cannot load the Kubernetes client: {error}") from None
            self._transport, self._rest_client, self._prepared = transport, rest_client, True

    async def aclose(self) -> None:
        self._lease_pool.close()
        self._other_pool.close()
        await self._tasks.close(grace=1)

    async def request(
        self,
        method: str,
        path: str,
        *,
        timeout: float,
        query: Mapping[str, str] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        expect: Container[int] = (),
        need: Need | None = None,
        fresh: bool = False,
        read: Callable[["Response"], Awaitable[Reply]] | None = None,
    ) -> Reply:
        """Send one request. Raises `BackendError` unless its status is 2xx or in `expect`.

        A request with a `need` (its purpose and urgency) may wait in our own queue for `timeout`,
        and then has `timeout` for its answer. `fresh` asks for a connection that no request has
        used.
        """
        answered = False

        async def consume(response: "Response") -> Reply:
            nonlocal answered
            answered = True
            reply = await (read or _read)(response)
            expected = reply.status in expect and not reply.stopped_by_admission
            if (reply.status < 300 and reply.body) or expected:
                return reply
            raise failure(reply, method, path, response.headers.get("Retry-After", ""))

        await self.prepare()
        # Send our timeout to the server, so that it gives up when we do. A write is then less
        # likely to take effect after we have stopped waiting for it.
        query = {**(query or {}), "timeout": f"{timeout:.3f}s"}
        ticket = Ticket(need, timeout, is_write=method != "GET") if need else None
        pool = self._lease_pool if ticket else self._other_pool
        try:
            if ticket:
                await self._queue.wait(ticket)
            with move_on_after(timeout):
                return await self._exchange(
                    pool, method, path, query, headers, body, consume, fresh=fresh
                )
        finally:
            if ticket:
                self._queue.finish(ticket, answered=answered)
        raise BackendError(f"{self.target.server} did not answer within {timeout:g} s")

    async def list(
        self,
        path: str,
        *,
        timeout: float,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        large: bool = False,
    ) -> tuple[list[Json], str]:
        """Every object under `path`, and the version to watch from. `timeout` is for each page.

        A `large` list may take more bytes, and asks for all of its objects in one page.
        """
        bytes_left = LARGE_LIST_SIZE_LIMIT if large else LIST_SIZE_LIMIT
        too_long = BackendError(
            f"refused the list of {path}: it goes on past {MOST_PAGES} pages of {PAGE_SIZE} "
            f"objects, or past {bytes_left >> 20} MiB",
            refused=True,
        )

        async def read(response: "Response") -> Reply:
            nonlocal bytes_left
            content = await _read_bytes(response, bytes_left)
            if content is None:
                raise too_long
            bytes_left -= len(content)
            return _reply(response, content)

        items: list[Json] = []
        query = {**(query or {}), "limit": str(MOST_PAGES * PAGE_SIZE if large else PAGE_SIZE)}
        for _ in range(MOST_PAGES):
            page = await self.request(
                "GET", path, timeout=timeout, query=query, headers=headers, read=read
            )
            found, metadata = page.body.get("items") or [], page.body.get("metadata") or {}
            if not isinstance(found, list) or not isinstance(metadata, dict):
                raise BackendError(f"the reply from {path} is not a list")
            items += found
            if len(items) > MOST_PAGES * PAGE_SIZE:
                break
            if not metadata.get("continue"):
                return items, metadata.get("resourceVersion", "0")
            query["continue"] = metadata["continue"]
        raise too_long

    async def stream(
        self,
        path: str,
        query: Mapping[str, str],
        headers: Mapping[str, str] | None,
        seconds: int,
        on_open: Callable[[], None],
        on_line: Callable[[Json], None],
    ) -> None:
        """Run one watch request, until the server ends it after `seconds`."""
        opening = True

        async def consume(response: "Response") -> None:
            nonlocal opening
            opening = False
            self._opening.release()
            if response.status != 200:
                retry_after = response.headers.get("Retry-After", "")
                raise failure(await _read(response), "WATCH", path, retry_after)
            bound.deadline += seconds
            on_open()
            await _read_lines(response, on_line)

        await self.prepare()
        query = {**query, "watch": "1", "timeoutSeconds": str(seconds)}
        await self._opening.acquire()
        try:
            with move_on_after(WATCH_OPEN_TIMEOUT) as bound:
                # Use a new connection, as the idle ones may have died with the previous watch's
                # connection.
                return await self._exchange(
                    self._other_pool, "GET", path, query, headers, None, consume, fresh=True
                )
        finally:
            if opening:
                self._opening.release()
        raise BackendError(f"the watch on {self.target.server} went silent")

    def _connect(self, tls: ssl.SSLContext) -> "HttpConnection":
        connection: HttpConnection = self._transport.HttpConnection(self._rest_client, tls)
        return connection

    async def _exchange(
        self,
        pool: ConnectionPool,
        method: str,
        path: str,
        query: Mapping[str, str],
        headers: Mapping[str, str] | None,
        body: object,
        consume: Callable[["Response"], Awaitable[T]],
        *,
        fresh: bool,
    ) -> T:
        grant = await self.target.credentials.current()
        url = self.target.server + path
        try:
            with pool.lend(grant.tls, fresh=fresh) as connection:
                async with await connection.send(
                    method, url, query, _headers(grant, headers), body
                ) as got:
                    if got.status == 401:
                        self.target.credentials.rejected(grant)
                    return await consume(got)
        except self._transport.ERRORS as error:
            explained = self._transport.explain(error, self.target.server)
        # If raised inside `except`, our error would keep aiohttp's as its context, and aiohttp's
        # may show our credentials.
        raise explained


def _headers(grant: Grant, extra: Mapping[str, str] | None) -> dict[str, str]:
    headers = {"Accept": "application/json", "User-Agent": "aioleader", **(extra or {})}
    if grant.authorization:
        headers["Authorization"] = grant.authorization
    return headers


async def _read(response: "Response") -> Reply:
    content = await _read_bytes(response, SIZE_LIMIT)
    if content is None:
        raise too_large()
    return _reply(response, content)


def _reply(response: "Response", content: bytearray) -> Reply:
    authorization = response.request_info.headers.get("Authorization", "")
    return Reply.of(response.status, content, authorization, response.headers.get("Date", ""))


async def _read_bytes(response: "Response", limit: int) -> bytearray | None:
    """The body, or `None` as soon as it turns out to be longer than `limit`."""
    content = bytearray()
    while chunk := await response.content.readany():
        content += chunk
        if len(content) > limit:
            return None
    return content


async def _read_lines(response: "Response", on_line: Callable[[Json], None]) -> None:
    pending = bytearray()
    while chunk := await response.content.readany():
        pending += chunk
        *lines, pending = pending.split(b"\n") if b"\n" in chunk else [pending]
        if any(len(line) > SIZE_LIMIT for line in (*lines, pending)):
            raise too_large()
        for line in lines:
            if line.strip():
                on_line(parse(line))
