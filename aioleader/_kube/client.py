"""Requests to one API server, each bounded in time and size."""

from collections.abc import Awaitable, Callable, Container, Mapping
from typing import TYPE_CHECKING, TypeVar

import anyio

from aioleader._aio import Tasks, import_off_loop
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._kube.auth.credentials import Grant
from aioleader._kube.auth.target import Target
from aioleader._kube.lanes import Lanes, Ticket
from aioleader._kube.replies import SIZE_LIMIT, Reply, failure, parse, too_large

if TYPE_CHECKING:
    from aioleader._kube.transport import Response

T = TypeVar("T")

PAGE_SIZE = 100
WATCH_OPEN_TIMEOUT = 10.0


class Client:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._tasks = Tasks()
        self._lanes = Lanes(target, self._tasks)
        # A thousand handshakes at once would starve the renewals of CPU.
        self._opening = anyio.Semaphore(8, fast_acquire=True)

    async def prepare(self) -> None:
        """Import kubernetes_asyncio, which takes a good part of a second. Requests do it too."""
        await import_off_loop("aioleader._kube.transport")

    async def aclose(self) -> None:
        self._lanes.retire_all()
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
        ticket: Ticket | None = None,
        fresh: bool = False,
    ) -> Reply:
        """Send one request. Raises `BackendError` unless its status is 2xx or in `expect`.

        Only requests with a `ticket` use the connections that renewals depend on; see `Lanes`.
        """

        async def consume(response: "Response") -> Reply:
            reply = await _read(response)
            expected = reply.status in expect and not reply.stopped_by_admission
            if (reply.status < 300 and reply.body) or expected:
                return reply
            raise failure(reply, method, path, response.headers.get("Retry-After", ""))

        await self.prepare()
        # With this the server gives up too, which leaves less room for a late commit.
        query = {**(query or {}), "timeout": f"{timeout:.3f}s"}
        try:
            with anyio.move_on_after(timeout):
                if ticket and not fresh:
                    await self._lanes.admit(ticket)
                return await self._exchange(
                    method, path, query, headers, body, consume, bool(ticket), fresh
                )
        finally:
            if ticket:
                self._lanes.dismiss(ticket)
        raise BackendError(f"{self.target.server} did not answer within {timeout:g} s")

    def held_up(self, ticket: Ticket) -> bool:
        return self._lanes.held_up(ticket)

    async def list(
        self,
        path: str,
        *,
        timeout: float,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[list[Json], str]:
        """Every object under `path`, and the version to watch from. `timeout` is for each page."""
        items: list[Json] = []
        query = {**(query or {}), "limit": str(PAGE_SIZE)}
        while True:
            page = await self.request("GET", path, timeout=timeout, query=query, headers=headers)
            items += page.body.get("items") or []
            metadata = page.body.get("metadata") or {}
            if not metadata.get("continue"):
                return items, metadata.get("resourceVersion", "0")
            query["continue"] = metadata["continue"]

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
            with anyio.move_on_after(WATCH_OPEN_TIMEOUT) as bound:
                return await self._exchange("GET", path, query, headers, None, consume)
        finally:
            if opening:
                self._opening.release()
        raise BackendError(f"the watch on {self.target.server} went silent")

    async def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        headers: Mapping[str, str] | None,
        body: object,
        consume: Callable[["Response"], Awaitable[T]],
        urgent: bool = False,
        fresh: bool = False,
    ) -> T:
        from aioleader._kube import transport

        grant = await self.target.credentials.current()
        url = self.target.server + path
        try:
            with self._lanes.use(grant.tls, urgent=urgent, fresh=fresh) as pool:
                async with await pool.send(
                    method, url, query, _headers(grant, headers), body
                ) as got:
                    self._lanes.answered(pool)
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
    content = bytearray()
    while chunk := await response.content.readany():
        content += chunk
        if len(content) > SIZE_LIMIT:
            raise too_large()
    authorization = response.request_info.headers.get("Authorization", "")
    return Reply.of(response.status, content, authorization)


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
