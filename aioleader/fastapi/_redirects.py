"""Redirects from the leader to its own address, which a client outside the cluster cannot use."""

import re

import httpx
from starlette.types import Scope


def for_client(location: bytes, scope: Scope, leader: httpx.URL) -> bytes:
    """`location` with the leader's address replaced by the one that the client used."""
    if (path := _path_on_leader(location, leader)) is None:
        return location
    host = dict(scope["headers"]).get(b"host")
    if host and _asks_for_https(location, leader) and scope.get("scheme") != "https":
        # Without its scheme, this redirect would bring the client back over http for ever.
        return b"https://" + bytes(host).removesuffix(b":80") + path
    return path


def ignores_scheme(location: bytes, scope: Scope, leader: httpx.URL, target: bytes) -> bool:
    """Whether a client that used https for `target` is told to use https for `target`."""
    return (
        scope.get("scheme") == "https"
        and _asks_for_https(location, leader)
        and _path_on_leader(location, leader) == target
    )


def _asks_for_https(location: bytes, leader: httpx.URL) -> bool:
    return leader.scheme == "http" and location.startswith(b"https://")


def _path_on_leader(location: bytes, leader: httpx.URL) -> bytes | None:
    base = re.escape(leader.netloc + leader.raw_path.rstrip(b"/"))
    if match := re.match(rb"(?i:https?:)?//" + base + rb"(?=[/?#]|$)", location):
        return b"/" + location[match.end() :].lstrip(b"/\\\t")  # "//x" would name a host.
    return None
