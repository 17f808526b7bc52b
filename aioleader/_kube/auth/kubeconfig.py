"""Kubeconfig files, read and merged by kubectl's rules. Errors never quote a secret."""

import base64
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs
import yaml

from aioleader._core.errors import ConfigurationError
from aioleader._kube.auth.credentials import Credentials, Issuer, Secret, header, token_file
from aioleader._kube.auth.files import decode, read_text
from aioleader._kube.auth.plugin import Plugin
from aioleader._kube.auth.tls import Pem, Tls

T = TypeVar("T")

_KINDS = {str: "a string in quotes", bool: "true or false", list: "a list", dict: "a mapping"}
_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_REPLACEMENTS = {"gcp": "gke-gcloud-auth-plugin", "azure": "kubelogin", "oidc": "oidc-login"}


@attrs.frozen
class Section:
    """A mapping in a kubeconfig. It knows its file, against which its paths resolve."""

    label: str
    file: Path
    fields: dict[str, Any] = attrs.field(repr=False)

    def __str__(self) -> str:
        return f"{self.label} in {self.file}"

    def get(self, key: str, kind: type[T]) -> T:
        """Return a field, or the empty value of its kind."""
        value = self.fields.get(key)
        if value is None:
            return kind()
        if not isinstance(value, kind):
            raise ConfigurationError(f"{key} of {self} must be {_KINDS[kind]}")
        return value

    def items(self, key: str, kind: type[T]) -> list[T]:
        values = self.get(key, list)
        if not all(isinstance(value, kind) for value in values):
            raise ConfigurationError(f"each item in {key} of {self} must be {_KINDS[kind]}")
        return values

    def children(self, key: str) -> list["Section"]:
        return [Section(f"an item in {key}", self.file, item) for item in self.items(key, dict)]

    def pem(self, key: str) -> Pem | None:
        """Return the PEM that `key` names as a file, or `key`-data holds."""
        data, name = self.get(f"{key}-data", str), self.get(key, str)
        if not data:
            return Pem.at(self.file.parent / name) if name else None
        origin = f"{key}-data of {self}"
        with suppress(ValueError):
            return Pem(
                origin, decode(base64.b64decode("".join(data.split()), validate=True), origin)
            )
        raise ConfigurationError(f"{origin} must be PEM text, encoded as base64")


@attrs.frozen
class Context:
    """The chosen context, with the cluster and the user that it names."""

    section: Section
    cluster: Section
    user: Section


def load(paths: Sequence[Path], name: str | None) -> Context:
    """Merge the files and pick a context. The first file to define a name, or a default, wins."""
    files = [_parse(path) for path in paths]
    contexts, clusters, users = (_merge(files, kind) for kind in ("context", "cluster", "user"))
    where = ", ".join(map(str, paths))

    def pick(kind: str, entries: dict[str, Section], wanted: str, remedy: str) -> Section:
        if wanted in entries:
            return entries[wanted]
        problem = f"there is no {kind} {wanted!r}" if wanted else f"no {kind} is chosen"
        known = ", ".join(map(repr, sorted(entries))) or "none"
        raise ConfigurationError(f"{problem} in {where} (known: {known}); {remedy}")

    name = name or next(filter(None, (file.get("current-context", str) for file in files)), "")
    context = pick("context", contexts, name, "pass context= or run `kubectl config use-context`")
    cluster = pick("cluster", clusters, context.get("cluster", str), f"mend {context}")
    if user := context.get("user", str):
        return Context(context, cluster, pick("user", users, user, f"mend {context}"))
    return Context(context, cluster, Section("no user", context.file, {}))


def _parse(path: Path) -> Section:
    text, place = read_text(path), ""
    try:
        document = _document(text)
    except Exception as error:  # PyYAML raises many kinds, and most quote the text.
        mark = getattr(error, "problem_mark", None)
        document, place = False, f" (line {mark.line + 1})" if mark else ""
    if not isinstance(document, dict | None):
        raise ConfigurationError(
            f"{path} is not a kubeconfig in valid YAML or JSON{place}; mend it or fetch it again"
        )
    return Section("the top level", path, document or {})


def _document(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)  # JSON may be indented with tabs, which YAML forbids.
    return next(yaml.safe_load_all(text), None)


def _merge(files: Sequence[Section], kind: str) -> dict[str, Section]:
    merged: dict[str, Section] = {}
    for file in files:
        entries = {}
        for item in file.children(f"{kind}s"):
            name = item.get("name", str)
            if name in entries:
                raise ConfigurationError(f"{file.file} has two {kind}s named {name!r}; remove one")
            entries[name] = Section(f"{kind} {name!r}", file.file, item.get(kind, dict))
        merged = entries | merged
    return merged


def credentials(context: Context) -> Credentials:
    """Return the credentials of a context. As in kubectl, a plugin is the last resort."""
    cluster, user = context.cluster, context.user
    _refuse_unsupported(user)
    tls = _tls(cluster, user)
    if name := user.get("tokenFile", str):
        return Credentials(tls, *token_file(user.file.parent / name))
    if token := user.get("token", str):
        return Credentials(tls, Secret(header(token, str(user))))
    if username := user.get("username", str):
        pair = f"{username}:{user.get('password', str)}".encode()
        return Credentials(tls, Secret(f"Basic {base64.b64encode(pair).decode()}"))
    if (fields := user.get("exec", dict)) and not tls.client:
        plugin = _plugin(Section(f"exec of {user.label}", user.file, fields), cluster, tls)
        return Credentials(tls, issuer=Issuer(plugin.name, plugin.issue, costly=True))
    return Credentials(tls)


def _refuse_unsupported(user: Section) -> None:
    if provider := user.get("auth-provider", dict):
        plugin = _REPLACEMENTS.get(str(provider.get("name")), "your provider's")
        raise ConfigurationError(
            f"{user} has a legacy auth-provider; replace it with an exec plugin ({plugin})"
        )
    for key in ("as", "as-uid", "as-groups", "as-user-extra"):
        if user.fields.get(key):
            raise ConfigurationError(
                f"{user} impersonates through {key!r}, which aioleader does not support; "
                "use a context that has that identity's own credentials"
            )


def _tls(cluster: Section, user: Section) -> Tls:
    authority = cluster.pem("certificate-authority")
    insecure = cluster.get("insecure-skip-tls-verify", bool)
    if authority and insecure:
        raise ConfigurationError(
            f"{cluster} has both a certificate authority and insecure-skip-tls-verify; remove one"
        )
    certificate, key = user.pem("client-certificate"), user.pem("client-key")
    if certificate and not key:
        raise ConfigurationError(f"{user} has a client certificate but no key; add client-key")
    return Tls(authority, (certificate, key) if certificate and key else (), verify=not insecure)


def _plugin(section: Section, cluster: Section, tls: Tls) -> Plugin:
    version, command = section.get("apiVersion", str), section.get("command", str)
    if version not in _EXEC_VERSIONS:
        raise ConfigurationError(f"apiVersion of {section} must be {' or '.join(_EXEC_VERSIONS)}")
    if section.get("interactiveMode", str) == "Always":
        raise ConfigurationError(
            f"{section} needs a terminal, and gets none; set interactiveMode to IfAvailable"
        )
    found = shutil.which(section.file.parent / command if os.sep in command else command)
    if not found:
        hint = section.get("installHint", str).strip() or "install it, or mend the command or PATH"
        raise ConfigurationError(f"cannot find the program {command!r} for {section}; {hint}")
    spec: dict[str, object] = {"interactive": False}
    if section.get("provideClusterInfo", bool):
        spec["cluster"] = _cluster_info(cluster, tls)
    info = {"kind": "ExecCredential", "apiVersion": version, "spec": spec}
    env = {item.get("name", str): item.get("value", str) for item in section.children("env")}
    env["KUBERNETES_EXEC_INFO"] = json.dumps(info, default=str)
    argv = (str(Path(found).absolute()), *section.items("args", str))
    return Plugin(f"the credential plugin {command!r} ({section})", argv, env)


def _cluster_info(cluster: Section, tls: Tls) -> dict[str, object]:
    keys = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    info = {key: cluster.fields[key] for key in keys if cluster.fields.get(key)}
    if tls.authority:
        pem = tls.authority.read().text.encode()
        info["certificate-authority-data"] = base64.b64encode(pem).decode()
    for item in cluster.children("extensions"):
        if item.get("name", str) == "client.authentication.k8s.io/exec":
            info["config"] = item.fields.get("extension")
    return info
