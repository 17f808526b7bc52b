"""Which API server to talk to, and as whom."""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from aioleader._aio import off_loop
from aioleader._core.errors import ConfigurationError, Option, OptionMessage
from aioleader._kube.auth import kubeconfig as kubeconfigs
from aioleader._kube.auth import proxy as proxies
from aioleader._kube.auth.credentials import Credentials, Issuer, Secret, header, token_file
from aioleader._kube.auth.files import read_text
from aioleader._kube.auth.tls import Pem, Tls

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@attrs.frozen(kw_only=True)
class Target:
    """An API server and the way to it. `source` and `namespace_source` are for people."""

    server: str
    source: str
    namespace: str
    namespace_source: str
    proxy: str | None = attrs.field(default=None, repr=False)
    proxy_headers: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    tls_server_name: str | None = None
    credentials: Credentials
    warnings: tuple[str, ...] = ()
    """What is doubtful about `namespace`. It does not concern a user who names the namespace."""


def locate(
    *, kubeconfig: str | os.PathLike[str] | None, context: str | None, configuration: object | None
) -> Target:
    """Find the target. Blocks on files, but sends no request and runs no plugin."""
    if configuration is not None:
        return _from_configuration(configuration)
    if kubeconfig is not None:
        return _from_kubeconfig([_absolute(kubeconfig)], context)
    listed = [_absolute(name) for name in os.getenv("KUBECONFIG", "").split(os.pathsep) if name]
    paths = listed or [_absolute("~/.kube/config")]
    present = [path for path in dict.fromkeys(paths) if not _is_absent(path)]
    if _pod_host() and not context and not (listed and present):
        return _from_pod()
    if not present:
        raise ConfigurationError(
            OptionMessage(
                f"found no kubeconfig at {', '.join(map(str, paths))}; set KUBECONFIG or pass ",
                Option("kubeconfig="),
                ", or run in a pod and name no context",
            )
        )
    return _from_kubeconfig(present, context)


def _pod_host() -> str:
    return os.environ.get("KUBERNETES_SERVICE_HOST", "")


def _absolute(name: str | os.PathLike[str]) -> Path:
    with suppress(RuntimeError):  # A container's user may have no home.
        name = Path(name).expanduser()
    return Path(name).absolute()


def _is_absent(path: Path) -> bool:
    """A file that is merely out of reach is not: skipping it could pick another cluster."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _from_pod() -> Target:
    host, port = _pod_host(), os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    if _is_absent(token := Path(SERVICE_ACCOUNT, "token")):
        raise ConfigurationError(
            f"this pod has no token at {token}; set automountServiceAccountToken: true in its spec"
        )
    namespace, namespace_source = _namespace()
    return Target(
        server=_server(url, "KUBERNETES_SERVICE_HOST with KUBERNETES_SERVICE_PORT"),
        source="the pod's service account",
        namespace=namespace,
        namespace_source=namespace_source,
        credentials=Credentials(Tls(Pem.at(token.with_name("ca.crt"))), *token_file(token)),
    )


def _from_kubeconfig(paths: list[Path], name: str | None) -> Target:
    context = kubeconfigs.load(paths, name)
    cluster = context.cluster
    server = _server(cluster.get("server", str), f"server of {cluster}")
    namespace, namespace_source = _namespace(context.section)
    if proxy_url := cluster.get("proxy-url", str):
        proxy: str | None = proxies.checked(proxy_url, f"proxy-url of {cluster}")
    else:
        proxy = proxies.from_environment(server)
    # Like kubectl, send no credentials in the clear.
    secure = server.startswith("https:")
    return Target(
        server=server,
        source=str(context.section),
        namespace=namespace,
        namespace_source=namespace_source,
        proxy=proxy,
        tls_server_name=cluster.get("tls-server-name", str) or None,
        credentials=kubeconfigs.credentials(context) if secure else Credentials(Tls()),
    )


def _from_configuration(configuration: Any) -> Target:
    if not inspect.iscoroutinefunction(getattr(configuration, "get_api_key_with_prefix", None)):
        raise ConfigurationError(
            "configuration must be a kubernetes_asyncio.client.Configuration, "
            f"not {type(configuration).__module__}.{type(configuration).__qualname__}"
        )
    authority = configuration.ssl_ca_cert if configuration.verify_ssl else None
    client = (configuration.cert_file, configuration.key_file) if configuration.cert_file else ()
    tls = Tls(
        Pem.at(_absolute(authority)) if authority else None,
        tuple(Pem.at(_absolute(name)) for name in client if name),
        verify=bool(configuration.verify_ssl),
    )
    issuer = Issuer("configuration.refresh_api_key_hook", lambda: _api_key(configuration))
    namespace, namespace_source = _namespace()
    proxy = configuration.proxy
    return Target(
        server=_server(str(configuration.host), "configuration.host"),
        source="the given Configuration",
        namespace=namespace,
        namespace_source=namespace_source,
        proxy=proxies.checked(str(proxy), "configuration.proxy") if proxy else None,
        proxy_headers=dict(configuration.proxy_headers or {}) or None,
        tls_server_name=configuration.tls_server_name or None,
        credentials=Credentials(tls, issuer=issuer),
    )


async def _api_key(configuration: Any) -> Secret:
    if hook := configuration.refresh_api_key_hook:
        is_async = inspect.iscoroutinefunction(hook)
        result = hook(configuration) if is_async else await off_loop(hook, configuration)
        if inspect.isawaitable(result):
            await result
    for name in ("BearerToken", "authorization"):
        if key := configuration.api_key.get(name):
            prefix = configuration.api_key_prefix.get(name)
            return Secret(header(f"{prefix} {key}" if prefix else key, "configuration.api_key", ""))
    return Secret()


def _server(text: str, origin: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        plain = not ("@" in text or url.query or url.fragment)
        if url.scheme in ("https", "http") and url.hostname and url.port != 0 and plain:
            return url.geturl().rstrip("/")
    raise ConfigurationError(
        f"{origin} must be a URL such as https://host:6443, with no user, password or query"
    )


def _namespace(context: kubeconfigs.Section | None = None) -> tuple[str, str]:
    file = Path(SERVICE_ACCOUNT, "namespace")
    if _pod_host() and not _is_absent(file) and (own := read_text(file).strip()):
        return own, "the pod's own"
    if context and (named := context.get("namespace", str)):
        return named, str(context)
    return "default", "the default"
