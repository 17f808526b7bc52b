"""Which backend an election uses when it is given a name, or nothing."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import cast

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import printable
from aioleader._environment import variable
from aioleader._log import log
from aioleader.backends._base import Backend, provider_of
from aioleader.backends._kubernetes import KubernetesBackend
from aioleader.backends._local import LocalBackend
from aioleader.backends._postgres import URL_SCHEME, PostgresBackend
from aioleader.backends._standalone import StandaloneBackend

BACKENDS: dict[str, Callable[[], Backend]] = {
    "kubernetes": KubernetesBackend,
    "local": LocalBackend,
    "postgres": PostgresBackend,
    "standalone": StandaloneBackend,
}
CHOICES = "'kubernetes', 'local', 'standalone', 'postgres' or a postgresql:// URL"

# On these, each replica has a disk of its own, so with the local backend each would lead.
_PLATFORMS = {
    "ECS_CONTAINER_METADATA_URI_V4": "Amazon ECS",
    "ECS_CONTAINER_METADATA_URI": "Amazon ECS",
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "AWS_EXECUTION_ENV": "an AWS service",
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "CLOUD_RUN_WORKER_POOL": "Cloud Run",
    "GAE_INSTANCE": "App Engine",
    "CONTAINER_APP_NAME": "Azure Container Apps",
    "WEBSITE_INSTANCE_ID": "Azure App Service",
    "NOMAD_ALLOC_ID": "Nomad",
    "DYNO": "Heroku",
    "FLY_APP_NAME": "Fly.io",
    "RENDER_INSTANCE_ID": "Render",
    "RAILWAY_REPLICA_ID": "Railway",
    "CF_INSTANCE_GUID": "Cloud Foundry",
    "MESOS_TASK_ID": "Mesos",
}

# The backends of the open `default_backend` blocks, the innermost last. This is no context
# variable, because a test client runs the application in a thread that would not inherit one.
_defaults: list[Backend] = []


@attrs.frozen
class ChosenBackend:
    """A backend, and the reason for using it, in words that `aioleader doctor` prints."""

    backend: Backend
    why: str
    is_fallback: bool = False
    """Whether this is the local backend only because nobody chose one, as on a developer's
    machine."""


@contextmanager
def default_backend(backend: Backend) -> Iterator[None]:
    """Until this `with` block ends, use `backend` wherever the `backend` option is a name or is
    left out, in any thread."""
    _defaults.append(backend)
    try:
        yield
    finally:
        # Blocks of different tasks may end in any order, so the last entry need not be this one.
        del _defaults[max(at for at, each in enumerate(_defaults) if each is backend)]


def check_backend(backend: object, source: str = "backend") -> Backend | str | None:
    if backend is None or isinstance(backend, Backend):
        return backend
    if isinstance(backend, str) and is_backend_name(backend):
        return backend
    if not isinstance(backend, str | type):
        shown = f"<{type(backend).__name__}>"
    elif isinstance(backend, str) and not re.fullmatch(r"[\w\s.-]{0,40}", backend):
        shown = "..."  # It may be a URL with a password.
    else:
        shown = repr(backend)
    raise ConfigurationError(
        f"{source}={shown} is not a backend: use {CHOICES}"
        + (", or an instance of a class from aioleader.backends" if source == "backend" else "")
    )


def is_backend_name(text: str) -> bool:
    """Whether `text` is one of the names in `BACKENDS`, or the URL of a PostgreSQL database."""
    return text in BACKENDS or bool(URL_SCHEME.match(text.strip()))


def choose_backend(backend: Backend | str | None) -> ChosenBackend:
    """Resolve the `backend` option against the environment as it is now."""
    if isinstance(backend, Backend):
        return ChosenBackend(backend, "it was asked for")
    if innermost := _defaults[-1:]:  # A slice, since another thread may empty the list.
        return ChosenBackend(innermost[0], "it was made the default")
    if backend is not None:
        return ChosenBackend(_named(backend), "it was asked for")
    if name := variable("AIOLEADER_BACKEND"):
        check_backend(name, "AIOLEADER_BACKEND")
        return ChosenBackend(_named(name), "AIOLEADER_BACKEND names it")
    from aioleader._kube.auth import pod  # Here, so that `import aioleader` loads none of _kube.

    if pod.service_host():
        return ChosenBackend(
            _named("kubernetes"), "KUBERNETES_SERVICE_HOST is set, so this is a pod"
        )
    if signs := pod.partial_signs():
        raise _no_default(signs, "Pass the pod's environment on to this process, or set")
    for name, platform in _PLATFORMS.items():
        if variable(name):
            raise _no_default(f"{name} shows that this runs on {platform}")
    from aioleader.backends._deployment import sign_of_deployment  # Keeps `import aioleader` fast.

    if sign := sign_of_deployment():
        raise _no_default(f"{sign}, so it counts as a deployed service")
    local = _named("local")
    _warn_of_local_default(provider_of(cast(LocalBackend, local)).path)
    why = "this is no pod or deployed service, and AIOLEADER_BACKEND is not set"
    return ChosenBackend(local, why, is_fallback=True)


def _no_default(sign: str, remedy: str = "Set") -> ConfigurationError:
    return ConfigurationError(
        f"{sign}. There is no default backend here, since replicas that each have a disk of their "
        f"own would all lead on the local one. {remedy} AIOLEADER_BACKEND to 'kubernetes', with a "
        "kubeconfig; to the postgresql:// URL of a database that all replicas share; to 'local', "
        "if they run on one machine and AIOLEADER_LOCAL_PATH names a file that they share; or to "
        "'standalone', if there is only ever one process"
    )


@cache
def _named(name: str) -> Backend:
    """Elections that name the same backend share one, and with it their connections."""
    return BACKENDS[name]() if name in BACKENDS else PostgresBackend(name)


@cache
def _warn_of_local_default(path: Path) -> None:
    log.warning(
        "this process uses the local backend, which elects one leader among the processes that use "
        "the file %s. Those of other users, containers and machines have their own files by "
        "default, and lead as well. Set AIOLEADER_BACKEND=local to confirm that, or "
        "AIOLEADER_BACKEND=kubernetes for a cluster.",
        printable(str(path)),
    )
