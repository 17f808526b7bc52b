"""What becomes of headers on their way to the leader and back."""

from collections.abc import Iterable

import httpx
from starlette.types import Scope

from aioleader.fastapi import _redirects

Headers = list[tuple[bytes, bytes]]

FORWARDED = b"aioleader-forwarded"
"""Marks a request that has made its one hop."""

_LOCATIONS = (b"location", b"content-location")

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}


def to_leader(scope: Scope) -> Headers:
    """The client's `Host` stays behind: a service mesh would route by it."""
    received: Headers = scope["headers"]
    added = {
        FORWARDED: b"1",
        b"x-forwarded-for": b", ".join(_forwarded_for(scope)),
        b"via": _via(received, scope.get("http_version", "1.1")),
        b"x-forwarded-host": b", ".join(_values(received, b"host")),
        b"x-forwarded-proto": scope.get("scheme", "http").encode(),
    }
    if hops := forwards_left(scope):
        added[b"max-forwards"] = b"%d" % (hops - 1)
    kept = _end_to_end(received, b"host", b"expect", *added)
    return kept + [(name, value) for name, value in added.items() if value]


def to_client(received: Headers, http_version: str, scope: Scope, leader: httpx.URL) -> Headers:
    """This replica's server adds a `Date` and a `Server` of its own."""
    kept = [
        (name, _redirects.for_client(value, scope, leader) if name in _LOCATIONS else value)
        for name, value in _end_to_end(received, b"date", b"server", b"via")
    ]
    return [*kept, (b"via", _via(received, http_version))]


def forwards_left(scope: Scope) -> int | None:
    """How often the request may still be forwarded, if it says so (RFC 9110, 7.6.2)."""
    if scope.get("method") not in ("OPTIONS", "TRACE"):
        return None
    value = b"".join(_values(scope["headers"], b"max-forwards")[:1])
    return int(value) if value.isdigit() and len(value) < 10 else None


def _forwarded_for(scope: Scope) -> list[bytes]:
    """The addresses that the request came through, ending with the client as seen here.

    A server that trusts its proxy has taken the client from this very header, so it is listed
    already. What follows it is dropped: the leader believes the end of the list, and a client
    that lists itself must not get to choose that.
    """
    listed = b",".join(_values(scope["headers"], b"x-forwarded-for")).split(b",")
    chain = [entry.strip() for entry in listed if entry.strip()]
    if not (client := scope.get("client")):
        return chain
    host, port = client
    spellings = {
        each.encode() for each in (host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}")
    }
    places = [place for place, entry in enumerate(chain) if entry in spellings]
    return [*chain[: max(places, default=len(chain))], host.encode()]


def _via(received: Headers, http_version: str) -> bytes:
    """RFC 9110, 7.6.3. It allows a pseudonym, which keeps the pod's name from the client."""
    return b", ".join([*_values(received, b"via"), f"{http_version} aioleader".encode()])


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], *unwanted: bytes) -> Headers:
    headers = [(name.lower(), value) for name, value in headers]
    named = b",".join(_values(headers, b"connection")).lower().split(b",")
    dropped = {*_HOP_BY_HOP, *unwanted, *(name.strip() for name in named)}
    if _values(headers, b"transfer-encoding"):
        dropped.add(b"content-length")  # It did not frame this body, so it may be wrong.
    return [(name, value) for name, value in headers if name not in dropped]


def _values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == wanted]
