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
from aioleader._kube.request_queue import RequestQueue, Slot

if TYPE_CHECKING:
    from kubernetes_asyncio.client.rest import RESTClientObject

    from aioleader._kube.transport import HttpConnection, Response

T = TypeVar("T")

PAGE_SIZE = 100
MOST_PAGES = 500
LIST_SIZE_LIMIT = 64 * 2**20
LARGE_LIST_SIZE_LIMIT = 256 * 2**20  # Room for 4,096 shards with 16 KiB of checkpoints each.
"""For all the pages of a list together. One page of large objects may exceed `SIZE_LIMIT`."""

WATCH_OPEN_TIMEOUT = 10.0


class Client:
    """Requests with a `Need` wait for their turn, and share one pool of connections. Watches,
    Events and the rest have another pool, so that they never hold up a renewal."""

    _rest_client: "RESTClientObject"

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
        # Watches that are opening. A thousand handshakes at once would starve renewals of CPU.
        self._opening = anyio.Semaphore(8, fast_acquire=True)

    async def prepare(self) -> None:
        """Load kubernetes_asyncio, which takes a good part of a second. Requests do it too."""
        if self._prepared:
            return
        async with self._preparing:
            if self._prepared:
                return
            try:
                await import_off_loop("aioleader._kube.transport")
                from aioleader._kube.transport import build_rest_client

                self._rest_client = await off_loop(build_rest_client, self.target)
            except OSError as error:  # Such as too many open files, which may pass.
                raise BackendError(f"cannot load the Kubernetes client: {error}") from None
            self._prepared = True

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

        One with a `need` may wait in our own queue for `timeout`, and then has `timeout` for its
        answer. `fresh` asks for a connection that no request has used.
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
        # With this the server gives up too, which leaves less room for a late commit.
        query = {**(query or {}), "timeout": f"{timeout:.3f}s"}
        slot = Slot(need, timeout, is_write=method != "GET") if need else None
        pool = self._lease_pool if slot else self._other_pool
        try:
            if slot:
                await self._queue.wait_for_turn(slot)
            with move_on_after(timeout):
                return await self._exchange(
                    pool, method, path, query, headers, body, consume, fresh=fresh
                )
        finally:
            if slot:
                self._queue.finish(slot, answered=answered)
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
                # The last watch may have ended because its connection, and the idle ones, died.
                return await self._exchange(
                    self._other_pool, "GET", path, query, headers, None, consume, fresh=True
                )
        finally:
            if opening:
                self._opening.release()
        raise BackendError(f"the watch on {self.target.server} went silent")

    def _connect(self, tls: ssl.SSLContext) -> "HttpConnection":
        from aioleader._kube.transport import HttpConnection

        return HttpConnection(self._rest_client, tls)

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
        from aioleader._kube import transport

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
        except transport.ERRORS as error:
            explained = transport.explain(error, self.target.server)
        raise explained  # Out here, it has no context in which credentials could show.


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
