"""Redirects from another replica to its own address, which outside clients cannot reach."""

import re

from starlette.types import Scope

from aioleader.fastapi._connection import Address


def for_client(location: bytes, scope: Scope, peer: Address) -> bytes:
    """`location` with the other replica's address replaced by the one that the client used."""
    if (path := _path_on_peer(location, peer)) is None:
        return location
    host = dict(scope["headers"]).get(b"host")
    if host and _asks_for_https(location, peer) and scope.get("scheme") != "https":
        # A redirect to https must keep its scheme, or the client would come back over http.
        return b"https://" + bytes(host).removesuffix(b":80") + path
    return path


def ignores_scheme(location: bytes, scope: Scope, peer: Address, target: bytes) -> bool:
    """Whether `location` redirects an https request for `target` to itself, so the client loops."""
    return (
        scope.get("scheme") == "https"
        and _asks_for_https(location, peer)
        and _path_on_peer(location, peer) == target
    )


def _asks_for_https(location: bytes, peer: Address) -> bool:
    return peer.scheme == "http" and location.startswith(b"https://")


def _path_on_peer(location: bytes, peer: Address) -> bytes | None:
    base = re.escape(peer.netloc + peer.base_path)
    if match := re.match(rb"(?i:https?:)?//" + base + rb"(?=[/?#]|$)", location):
        return b"/" + location[match.end() :].lstrip(b"/\\\t")  # "//x" would name a host.
    return None
