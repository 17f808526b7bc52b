"""Finds the API server and the credentials: in a Configuration, a kubeconfig or the pod."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from aioleader._aio import off_loop
from aioleader._core.errors import ConfigurationError, Option, OptionMessage
from aioleader._core.names import quoted
from aioleader._environment import expand_home, raw_variable, variable
from aioleader._kube.auth import pod
from aioleader._kube.auth.credentials import Credentials
from aioleader._kube.auth.files import is_absent
from aioleader._kube.auth.kubeconfig import load
from aioleader._kube.auth.login import Issuer, Login, Secret, TokenFile, header
from aioleader._kube.auth.namespace import DefaultNamespace, default_namespace
from aioleader._kube.auth.proxy import check_proxy, proxy_from_environment
from aioleader._kube.auth.reread import KubeconfigRereader, read_present
from aioleader._kube.auth.tls import Pem, Tls
from aioleader._log import LogLimiter

setup_warnings = LogLimiter()
"""The whole process shares this limiter, because a loop around `leader()` opens the backend for
each term."""


@attrs.frozen(kw_only=True)
class Target:
    """An API server and how to connect to it. Only the content of `credentials` ever changes."""

    server: str
    source: str
    """Where the server and the credentials were found, for logs and `aioleader doctor`."""
    proxy: str | None = attrs.field(default=None, repr=False)
    proxy_headers: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    tls_server_name: str | None = None
    credentials: Credentials
    server_warnings: tuple[str, ...] = ()
    """Reasons why this may be the wrong server. They apply even if the user names a namespace."""
    default_namespace: DefaultNamespace

    @property
    def namespace(self) -> str:
        return self.default_namespace.name


def warn_once(warning: str) -> None:
    setup_warnings.warn(warning, "%s", warning)


def locate(
    *, kubeconfig: str | os.PathLike[str] | None, context: str | None, configuration: object | None
) -> Target:
    """Find the server and the credentials. This reads files, but sends no request and runs no
    plugin."""
    if configuration is not None:
        return _from_configuration(configuration)
    if kubeconfig is not None:
        return _from_kubeconfig([_absolute(kubeconfig)], context)
    entries = (entry.strip() for entry in variable("KUBECONFIG").split(os.pathsep))
    listed = [_absolute(entry) for entry in entries if entry]
    paths = list(dict.fromkeys(listed or [_absolute("~/.kube/config")]))
    where = ", ".join(map(str, paths))
    found = not all(map(is_absent, paths))
    if pod.service_host() and not context and not (listed and found):
        target = _from_pod()
        if listed:
            doubt = f"KUBECONFIG names {where}, which is missing, so the pod's own cluster is used"
            return _with_doubt(target, doubt, "fix or unset KUBECONFIG")
        return target
    if pod.service_host() and not context:
        _check_that_earlier_versions_agree()
    signs = "" if context else pod.partial_signs()
    if not found:
        remedy = "run in a pod and name no context"
        if signs:
            remedy = f"pass the pod's environment on to this process: {signs}"
        start = f"found no kubeconfig at {where}; set KUBECONFIG or pass "
        raise ConfigurationError(OptionMessage(start, Option("kubeconfig="), f", or {remedy}"))
    target = _from_kubeconfig(paths, context)
    if signs and not listed:
        doubt = f"{signs}, so the cluster of {where} is used and not the pod's own"
        return _with_doubt(target, doubt, "set that variable, or KUBECONFIG")
    return target


def _check_that_earlier_versions_agree() -> None:
    """Raise if an older aioleader would use another cluster. Older versions kept white space in
    KUBECONFIG as part of a file's name. In a pod, they then found no file and used the pod's own
    cluster. If we used the kubeconfig's cluster during a rolling update, each cluster would have a
    leader."""
    value = raw_variable("KUBECONFIG")
    as_written = [_absolute(entry) for entry in value.split(os.pathsep) if entry]
    if all(map(is_absent, as_written)) and not is_absent(pod.SERVICE_ACCOUNT / "token"):
        raise ConfigurationError(
            f"KUBECONFIG={quoted(value)} has white space around a file's name, so replicas of an "
            "earlier aioleader use the pod's own cluster and would lead beside this one: unset it "
            "to use that cluster too, or stop those replicas and remove the white space"
        )


def _with_doubt(target: Target, doubt: str, remedy: str) -> Target:
    warning = f"{doubt}. Replicas that use different clusters all lead: {remedy}"
    return attrs.evolve(target, server_warnings=(*target.server_warnings, warning))


def _absolute(name: str | os.PathLike[str]) -> Path:
    with suppress(RuntimeError):  # A container's user may have no home.
        name = expand_home(name)
    return Path(name).absolute()


def _from_pod() -> Target:
    host, port = pod.service_host(), pod.service_port() or "443"
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    token = TokenFile(pod.SERVICE_ACCOUNT / "token")
    if is_absent(token.path):
        raise ConfigurationError(
            f"this pod has no token at {token.path}; set automountServiceAccountToken: true in "
            "its spec"
        )
    tls = Tls(Pem.at(pod.SERVICE_ACCOUNT / "ca.crt"))
    warnings = []
    if not pod.service_port():
        warnings.append("KUBERNETES_SERVICE_PORT is not set in this pod, so port 443 is assumed")
    return Target(
        server=_server(url, "KUBERNETES_SERVICE_HOST with KUBERNETES_SERVICE_PORT"),
        source="the pod's service account",
        server_warnings=tuple(warnings),
        default_namespace=default_namespace(),
        credentials=Credentials(Login(tls, token.read(), token.issuer)),
    )


def _from_kubeconfig(paths: Sequence[Path], name: str | None) -> Target:
    contents = read_present(paths)
    context = load(contents, name)
    cluster = context.cluster
    server = _server(cluster.get("server", str), f"server of {cluster}")
    if proxy_url := cluster.get("proxy-url", str):
        proxy: str | None = check_proxy(proxy_url, f"proxy-url of {cluster}")
    else:
        proxy = proxy_from_environment(server)
    if server.startswith("https:"):
        rereader = KubeconfigRereader(paths, contents, context)
        credentials = Credentials(rereader.login, rereader.reread)
        if context.user_is_absent:
            user = context.section.get("user", str)
            warn_once(f"the user {user!r} of {context.section} is absent: requests are anonymous")
    else:
        credentials = Credentials(Login(Tls()))  # Like kubectl, send no credentials over http.
    return Target(
        server=server,
        source=str(context.section),
        default_namespace=default_namespace(context.section),
        proxy=proxy,
        tls_server_name=cluster.get("tls-server-name", str) or None,
        credentials=credentials,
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
    proxy = configuration.proxy
    return Target(
        server=_server(str(configuration.host), "configuration.host"),
        source="the given Configuration",
        default_namespace=default_namespace(),
        proxy=check_proxy(str(proxy), "configuration.proxy") if proxy else None,
        proxy_headers=dict(configuration.proxy_headers or {}) or None,
        tls_server_name=configuration.tls_server_name or None,
        credentials=Credentials(Login(tls, issuer=issuer)),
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
