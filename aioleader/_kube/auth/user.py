"""How the user of a kubeconfig's context logs in: by token, password, certificate or plugin."""

import base64
import json
import os
from pathlib import Path

from aioleader._core.errors import ConfigurationError
from aioleader._environment import find_program
from aioleader._kube.auth.kubeconfig import Context, Section
from aioleader._kube.auth.kuberc import check_plugin_policy
from aioleader._kube.auth.login import Login, Secret, TokenFile, header
from aioleader._kube.auth.plugin import Plugin
from aioleader._kube.auth.tls import Tls

_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_REPLACEMENTS = {"gcp": "gke-gcloud-auth-plugin", "azure": "kubelogin", "oidc": "oidc-login"}


def login_of(context: Context) -> Login:
    """Return how the context's user logs in. This blocks on files.

    As in kubectl, an exec plugin is used only if there is no token, password or certificate.
    kubectl refuses a user with both a token and a username, but here the token wins.
    """
    cluster, user = context.cluster, context.user
    _refuse_unsupported(user)
    tls = _tls(cluster, user)
    token = user.get("token", str)
    if name := user.get("tokenFile", str):
        file = TokenFile(user.file.parent / name)
        try:
            return Login(tls, file.read(), file.issuer)
        except ConfigurationError:
            if not token:
                raise
        # As in kubectl, the inline token is used until the file can be read.
        return Login(tls, Secret(header(token, str(user))), file.issuer)
    if token:
        return Login(tls, Secret(header(token, str(user))))
    if username := user.get("username", str):
        pair = f"{username}:{user.get('password', str)}".encode()
        return Login(tls, Secret(f"Basic {base64.b64encode(pair).decode()}"))
    if (fields := user.get("exec", dict)) and not tls.client:
        plugin = _plugin(Section(f"exec of {user.label}", user.file, fields), cluster, tls)
        return Login(tls, issuer=plugin.issuer)
    return Login(tls)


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
    found = find_program(section.file.parent / command if os.sep in command else command)
    if not found:
        hint = section.get("installHint", str).strip() or "install it, or fix the command or PATH"
        raise ConfigurationError(f"cannot find the program {command!r} for {section}; {hint}")
    spec: dict[str, object] = {"interactive": False}
    if section.get("provideClusterInfo", bool):
        spec["cluster"] = _cluster_info(cluster, tls)
    info = {"kind": "ExecCredential", "apiVersion": version, "spec": spec}
    env = {item.get("name", str): item.get("value", str) for item in section.children("env")}
    env["KUBERNETES_EXEC_INFO"] = json.dumps(info)
    argv = (str(Path(found).absolute()), *section.items("args", str))
    check_plugin_policy(argv[0])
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
