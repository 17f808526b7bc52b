"""How the headers of a forwarded request, and of its response, are changed on the way."""

from collections.abc import Iterable

from starlette.types import Scope

from aioleader.fastapi import _redirects
from aioleader.fastapi._connection import Address

Headers = list[tuple[bytes, bytes]]

FORWARDED = b"aioleader-forwarded"
"""The header on a request that a replica has forwarded. Such a request is not forwarded again."""

RETRYABLE = b"retryable"
"""The value of `FORWARDED` with which the sender says that it may send the request elsewhere, if
it is refused or the connection breaks before its body has begun. Otherwise the value is "1"."""

ACCEPTED = b"aioleader-accepted"
"""The header on the response to a `RETRYABLE` request. "no" means that the request did not run."""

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


def forwarded_as(scope: Scope) -> bytes | None:
    """The value of `FORWARDED`, if another replica has forwarded this request."""
    return next((value for name, value in scope.get("headers", ()) if name == FORWARDED), None)


def for_request(scope: Scope, *, retryable: bool) -> Headers:
    """The headers to forward. They lack the client's `Host`, since a service mesh would route the
    request by it, and so to any replica."""
    received: Headers = scope["headers"]
    added = {
        FORWARDED: RETRYABLE if retryable else b"1",
        b"expect": b"100-continue" if retryable else b"",
        b"x-forwarded-for": b", ".join(_forwarded_for(scope)),
        b"via": _via(received, scope.get("http_version", "1.1")),
        b"x-forwarded-host": b", ".join(_values(received, b"host")),
        b"x-forwarded-proto": scope.get("scheme", "http").encode(),
    }
    if hops := forwards_left(scope):
        added[b"max-forwards"] = b"%d" % (hops - 1)
    kept = _end_to_end(received, b"host", *added)
    return kept + [(name, value) for name, value in added.items() if value]


def for_response(received: Headers, http_version: str, scope: Scope, peer: Address) -> Headers:
    """The headers to pass on to the client. This replica's server adds `Date` and `Server`."""
    kept = [
        (name, _redirects.for_client(value, scope, peer) if name in _LOCATIONS else value)
        for name, value in _end_to_end(received, b"date", b"server", b"via", ACCEPTED)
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

    If our server trusts its proxy, it has taken the client's address from `X-Forwarded-For`, so
    that address is in the header already. We drop the entries after it, because the next server
    believes the last entry. Otherwise a client could send its own address and then a false one, and
    be taken for the false one.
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
    """Add this hop to `Via` (RFC 9110, 7.6.3), under a pseudonym that hides the pod's name."""
    return b", ".join([*_values(received, b"via"), f"{http_version} aioleader".encode()])


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], *unwanted: bytes) -> Headers:
    """Drop `unwanted`, and the headers that apply to one connection only (RFC 9110, 7.6.1)."""
    headers = [(name.lower(), value) for name, value in headers]
    named = b",".join(_values(headers, b"connection")).lower().split(b",")
    dropped = {*_HOP_BY_HOP, *unwanted, *(name.strip() for name in named)}
    if _values(headers, b"transfer-encoding"):
        dropped.add(b"content-length")  # Chunked encoding overrides it, so it may be wrong.
    return [(name, value) for name, value in headers if name not in dropped]


def _values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == wanted]
