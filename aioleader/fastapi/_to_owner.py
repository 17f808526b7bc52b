"""Forwarding a request to the replica that owns its key.

Keys move between replicas all the time, so a request is sent again until an owner takes it. That
is done only if it is certain that the request has not run:

- The connection could not be opened.
- The other replica's middleware or its `require_owner` refused it, and said so in `ACCEPTED`.
- The connection broke before any of the body was sent. uvicorn closes its idle connections when it
  shuts down, and under load a request often crosses that close. So each request is sent with
  `Expect: 100-continue` and a body, if only an empty chunked one, and the owner's middleware does
  not call the application before that body begins.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from typing import Any

import anyio
from starlette.convertors import Convertor
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.timing import backoff
from aioleader.fastapi._checks import check_shards
from aioleader.fastapi._forward import Forwarder, Holder, forwardable_path, listed_paths
from aioleader.fastapi._headers import ACCEPTED, RETRYABLE, forwarded_as
from aioleader.fastapi._peer import NOT_RENEWING, REFUSED, Failure, Peer
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._replay import OUTCOME, Outcome, RecordedRequest, starting_with
from aioleader.shards._shards import Shards, replica_of

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.25
"""The seconds between two tries while the owner stays the same. A new owner is tried at once."""

_NO_OWNER = Failure("the key has no owner")


class ForwardToOwner(Forwarder):
    """ASGI middleware that passes each request on to the `address` of the owner of its key.

    While the key has no owner that takes the request, as during a move, the request waits for up to
    a `retry_period`, and is then answered 503. This middleware also makes the shards
    [move as soon as the server gets SIGTERM](fastapi.md#handing-over-at-sigterm).

    Args:
        paths: Patterns as for a route, each with the parameter `{key}`. Each covers all below it
            too, and if several cover a request, the longest gives the key. Give `{key}` the route's
            converter, as in `{key:int}`, so that `007` and `7` are one key. An annotation such as
            `customer: int` is not a converter.
    """

    def __init__(self, app: ASGIApp, *, shards: Shards, paths: Iterable[str]) -> None:
        check_shards(shards, "ForwardToOwner")
        super().__init__(app, shards)
        self._replica = replica_of(shards)
        self._patterns = _compile(paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = self._key_in(scope)
        if scope["type"] == "lifespan":
            await self._serve_lifespan(scope, receive, send)
        elif scope["type"] == "http" and forwarded_as(scope):
            await self._receive_forwarded(key, scope, receive, send)
        elif key is None or (scope["type"] == "websocket" and self._owns(key)):
            await self._app(scope, receive, send)
        elif refusal := await self._route(key, scope, receive, send):
            await self._refusing(refusal, self._owner(key), scope)(scope, receive, send)

    def _key_in(self, scope: Scope) -> str | None:
        """The key in the request's path, if `paths` covers it. We match as Starlette's router does,
        so we find the same key as the route, however the client has percent-encoded it."""
        if (path := forwardable_path(scope)) is not None:
            for pattern, convertor in self._patterns:
                if match := pattern.match(path):
                    return str(convertor.convert(match["key"]))
        return None

    async def _route(self, key: str, scope: Scope, receive: Receive, send: Send) -> Refusal | None:
        """Serve the request here or on the key's owner, retrying while the key moves. Return the
        refusal to answer with, if one is needed."""
        if scope["type"] == "websocket":
            return Refusal.NOT_OWNER
        await self._wait_while_starting()
        request, period = RecordedRequest(receive), self._replica.options.timing.retry_period
        tries, deadline = 0, inf
        while True:
            owner, is_ours = self._owner(key), self._owns(key)
            peer: Peer | None = None
            failure: Failure | None = _NO_OWNER
            if is_ours:
                failure = await self._serve_here(key, scope, request.from_start(), send)
            elif owner:
                if (peer := self._peer(owner)) is None:
                    return Refusal.NO_ADDRESS
                failure = await peer.forward(scope, request.from_start(), send, retryable=True)
            if failure is None:
                return None

            tries += 1
            deadline = min(deadline, anyio.current_time() + period)
            time_left = deadline - anyio.current_time()
            # A replica that has just started cannot tell a living owner from a dead one until it
            # sees a renewal, and that can take a little more than one retry period.
            if failure is NOT_RENEWING and any(self._renewals_of(owner)):
                time_left += period
            if failure.may_have_run or not request.can_replay or time_left <= 0:
                if peer:
                    peer.warn(failure)
                if failure.may_have_run:
                    return Refusal.UNREACHABLE
                return Refusal.NOT_OWNER if failure is REFUSED else Refusal.NO_OWNER
            with anyio.move_on_after(min(time_left, backoff(tries, FIRST_PAUSE, LONGEST_PAUSE))):
                while (self._owner(key), self._owns(key)) == (owner, is_ours):
                    await self._replica.changed.wait()

    async def _serve_here(
        self, key: str, scope: Scope, receive: Receive, send: Send
    ) -> Failure | None:
        """Run the HTTP request in this replica's application. If the key moves to another replica
        while the body is being read, `require_owner` refuses the request. We then send the client
        nothing and return `REFUSED`, so that the caller can try the new owner."""
        outcome, original = Outcome(scope, key), dict(scope)

        async def send_unless_refused(message: Message) -> None:
            if not outcome.refused:
                await send(message)

        scope[OUTCOME] = outcome
        await self._app(scope, receive, send_unless_refused)
        if not outcome.refused:
            return None
        scope.clear()  # Undo the router's changes, such as a mount's `root_path`, before a retry.
        scope.update(original)
        return REFUSED

    async def _receive_forwarded(
        self, key: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Serve or refuse a request that another replica has forwarded. It makes no second hop."""
        # An application with two sets of shards has two `ForwardToOwner` middlewares. Only the
        # outer one adds the `ACCEPTED` header.
        if forwarded_as(scope) == RETRYABLE and OUTCOME not in scope:
            scope[OUTCOME] = Outcome(scope)
            send = _saying_if_accepted(send, scope[OUTCOME])
        outcome = scope.get(OUTCOME)
        # If the outcome has a key, the request has been let in already, and its handler may have
        # run. This is then a sub-request, whose refusal must not get that request sent again.
        if outcome is None or outcome.key is not None or not outcome.belongs_to(scope):
            outcome = Outcome(scope)
        if key is not None and not self._owns(key):
            outcome.refused = True
            await self._refusing(Refusal.NOT_OWNER, self._owner(key), scope)(scope, receive, send)
            return
        outcome.key = key
        if forwarded_as(scope) == RETRYABLE:
            # Until the body begins, the sender may give up and send the request elsewhere.
            first = await receive()
            while first.get("more_body") and not first.get("body"):
                first = await receive()
            if first["type"] == "http.disconnect":
                return
            receive = starting_with(first, receive)
        await self._serve_forwarded(scope, receive, send)

    def _owns(self, key: str) -> bool:
        return self._replica.term_for(key) is not None

    def _owner(self, key: str) -> Holder | None:
        if self._owns(key):
            return Holder(self._replica.identity, self._replica.options.address)
        found = self._replica.seat_for(key)
        return Holder.of(found[1]) if found else None

    def _seat_of(self, holder: Holder | None) -> tuple[int, Record] | None:
        driver = self._replica.driver
        held = driver.machine.overview.seats.held if driver and driver.is_live else {}
        return next((each for each in held.items() if Holder.of(each[1]) == holder), None)

    def _has_seen_leases(self) -> bool:
        driver = self._replica.driver
        return driver is not None and driver.machine.overview.listed_at > -inf

    def _is_replaced(self, holder: Holder) -> bool:
        return self._seat_of(holder) is None

    def _is_renewing(self, holder: Holder) -> bool:
        return self._renewals_of(holder)[0]

    def _renewals_of(self, holder: Holder | None) -> tuple[bool, bool]:
        """Return whether we recently saw the replica `holder` renew its Lease, and whether its next
        renewal is not yet overdue."""
        driver, found = self._replica.driver, self._seat_of(holder)
        if driver is None or found is None:
            return False, False
        (seat, record), overview, now = found, driver.machine.overview, driver.clock.instant()
        period, polling = driver.options.timing.retry_period, not overview.watch_is_live
        renewals = overview.seats.views[seat].renewals
        trusted_until = renewals.trusted_until(record, now, period, polling, strict=True)
        return now.time < trusted_until, now.time < renewals.next_due_by(period, polling)


def _saying_if_accepted(send: Send, outcome: Outcome) -> Send:
    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [each for each in message.get("headers", ()) if each[0].lower() != ACCEPTED]
            answer = b"no" if outcome.refused else b"yes"
            message = {**message, "headers": [*headers, (ACCEPTED, answer)]}
        await send(message)

    return send_with_header


def _compile(paths: Iterable[str]) -> list[tuple[re.Pattern[str], Convertor[Any]]]:
    """For each pattern, the regex that covers it and all below it, and its key's converter.

    Deeper patterns come first, or `/tenants/{key}` would hide `/tenants/by-id/{key}`.
    """
    # Starlette raises one of these for a repeated parameter or an unknown converter.
    with suppress(ValueError, AssertionError, KeyError):
        listed = [path.rstrip("/") for path in listed_paths(paths)]
        listed.sort(key=lambda path: -path.count("/"))
        compiled = [compile_path(path) for path in listed]
        has_keys = all("key" in convertors for *_, convertors in compiled)
        if listed and has_keys and not set("".join(listed)) & set("*?"):
            return [(_and_below(regex), convertors["key"]) for regex, _, convertors in compiled]
    raise ConfigurationError(
        f"paths={quoted(paths)} must be a list of paths that start with '/' and have the parameter "
        "{key}, such as ['/tenants/{key}']. Each covers all below it, so leave out '*'"
    )


def _and_below(regex: re.Pattern[str]) -> re.Pattern[str]:
    """Extend a route's regex to match all paths below it, by accepting a slash where it would end.

    Appending `{name:path}` to the route would miss paths with a line break in them, which a route's
    plain `{name}` does match.
    """
    return re.compile(re.sub(r"(\$|\\Z)$", r"(?:\1|/)", regex.pattern))
