"""Which proxy kubectl would use for a server."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from aioleader._core.errors import ConfigurationError
from aioleader._environment import variable


def check_proxy(proxy: str, origin: str) -> str:
    """Return the proxy's URL if it is usable. The error omits it, as it may hold a password."""
    with suppress(ValueError):
        url = urlsplit(proxy := proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return proxy
    raise ConfigurationError(f"{origin} must be an http:// or https:// proxy; SOCKS does not work")


def proxy_from_environment(server: str) -> str | None:
    """The proxy that HTTPS_PROXY or HTTP_PROXY names for `server`, unless it is exempt."""
    url = urlsplit(server)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    name = f"{url.scheme.upper()}_PROXY"
    exempt = ["localhost", "127.0.0.0/8", "::1", *_either_case("NO_PROXY").lower().split(",")]
    if not _either_case(name) or any(_covers(entry.strip(), host, port) for entry in exempt):
        return None
    return check_proxy(_either_case(name), name)


def _either_case(name: str) -> str:
    return variable(name) or variable(name.lower())


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY exempts this server."""
    if entry == "*":
        return True
    names = [name for name in (entry, entry.removesuffix(f":{port}")) if name]
    try:
        address = ip_address(host)
    except ValueError:
        # "example.com" covers itself and its subdomains; ".example.com" only the subdomains.
        return any(host == name or host.endswith("." + name.lstrip("*.")) for name in names)
    for name in names:
        with suppress(ValueError):
            return address in ip_network(name.strip("[]"), strict=False)
    return False
