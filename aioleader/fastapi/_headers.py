"""What becomes of headers on their way to the leader and back."""

from collections.abc import Iterable

import httpx
from starlette.types import Scope

Headers = list[tuple[bytes, bytes]]

FORWARDED = b"aioleader-forwarded"
"""Marks a request that has made its one hop."""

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
    chain = _values(received, b"x-forwarded-for")
    if client := scope.get("client"):
        chain.append(client[0].encode())
    added = {
        FORWARDED: b"1",
        b"x-forwarded-for": b", ".join(chain),
        b"x-forwarded-host": b", ".join(_values(received, b"host")),
        b"x-forwarded-proto": scope.get("scheme", "http").encode(),
    }
    kept = _end_to_end(received, b"host", b"expect", *added)
    return kept + [(name, value) for name, value in added.items() if value]


def to_client(received: Headers, leader: httpx.URL) -> Headers:
    """This replica's server adds a `Date` and a `Server` of its own."""
    return [
        (name, _relative(value, leader) if name == b"location" else value)
        for name, value in _end_to_end(received, b"date", b"server")
    ]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], *unwanted: bytes) -> Headers:
    headers = [(name.lower(), value) for name, value in headers]
    named = b",".join(_values(headers, b"connection")).lower().split(b",")
    dropped = {*_HOP_BY_HOP, *unwanted, *(name.strip() for name in named)}
    if _values(headers, b"transfer-encoding"):
        dropped.add(b"content-length")  # It did not frame this body, so it may be wrong.
    return [(name, value) for name, value in headers if name not in dropped]


def _values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name == wanted]


def _relative(location: bytes, leader: httpx.URL) -> bytes:
    """A redirect to the leader's own address is of no use to a client outside the cluster."""
    base = leader.netloc + leader.raw_path.rstrip(b"/") + b"/"
    for prefix in (b"http://" + base, b"https://" + base):
        if location.startswith(prefix):
            return b"/" + location.removeprefix(prefix).lstrip(b"/\\")  # "//x" names a host.
    return location
