"""What Kubernetes gives a process in a pod: environment variables, and a service account's files.

Either can be missing. `sudo`, cron and `env -i` drop the variables, and a pod's spec can turn the
files off. Replicas that then guess differently use different Leases, and all of them lead.
"""

import os
from pathlib import Path

from aioleader._environment import variable
from aioleader._kube.auth.files import is_absent, read_text

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def service_host() -> str:
    """The API server's address. Where it is set, the process counts as being in a pod."""
    return variable("KUBERNETES_SERVICE_HOST")


def service_port() -> str:
    return variable("KUBERNETES_SERVICE_PORT")


def partial_signs() -> str:
    """If this looks like a pod that has lost KUBERNETES_SERVICE_HOST, say why. Else return ""."""
    if service_host():
        return ""
    # `Path.exists` would raise if this user has no permission to read a parent directory.
    if any(os.access(SERVICE_ACCOUNT / name, os.F_OK) for name in ("token", "namespace")):
        sign = f"a service account is mounted at {SERVICE_ACCOUNT}"
    elif service_port():
        sign = "KUBERNETES_SERVICE_PORT is set"
    else:
        return ""
    return f"{sign}, as in a pod, but KUBERNETES_SERVICE_HOST is not set"


def namespace_file() -> Path:
    return SERVICE_ACCOUNT / "namespace"


def mounted_namespace() -> str:
    """The namespace in the service account's files. Empty if that file is missing or empty."""
    return "" if is_absent(namespace_file()) else read_text(namespace_file()).strip()
