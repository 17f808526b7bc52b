"""Chooses the namespace of the Leases when the user names none, and warns if that may be wrong.

Replicas that choose different namespaces use different Leases, and all of them lead. So the order
of the choice must stay the same in every version, or a rolling update would have two leaders. If
even replicas with the same kubeconfig could choose differently, an election refuses to start until
it is given a namespace.
"""

from contextlib import suppress

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._environment import variable
from aioleader._kube.auth import pod
from aioleader._kube.auth.kubeconfig import Section


@attrs.frozen
class DefaultNamespace:
    name: str
    source: str
    warnings: tuple[str, ...]
    conflict: str | None = None
    """The first of `warnings`, if replicas with the same kubeconfig could choose different
    namespaces. An election then refuses to start until it is given a namespace."""


def default_namespace(context: Section | None = None) -> DefaultNamespace:
    """Choose the pod's own namespace, else that of the kubeconfig's `context`, else "default"."""
    own = pod.mounted_namespace() if pod.service_host() else ""
    named = ""
    if context and own:
        # The pod's namespace wins, so the context's may be invalid.
        with suppress(ConfigurationError):
            named = context.get("namespace", str)
    elif context:
        named = context.get("namespace", str)
    name = own or named or "default"
    source = "the pod's own" if own else str(context) if named else "the default"

    doubts = []
    # A replica with this kubeconfig that runs outside the pod would use the context's namespace.
    if named and named != name:
        doubts.append(f"{context} says {named!r}")
    # This process has lost the pod's variables, as under sudo. A replica that still has them would
    # use the pod's namespace.
    if signs := pod.partial_signs():
        with suppress(ConfigurationError):
            if (mounted := pod.mounted_namespace()) and mounted != name:
                doubts.append(f"{signs}; with it, the pod's own {mounted!r} would be used")
    has_conflict = bool(doubts)
    if pod.service_host() and not own:
        doubts.append(f"this is a pod whose {pod.namespace_file()} is missing or empty")
    # In a pod, client-go prefers this variable to the service account's file.
    preferred = variable("POD_NAMESPACE")
    if (pod.service_host() or signs) and preferred and preferred != name:
        doubts.append(f"POD_NAMESPACE says {preferred!r}")

    warnings = tuple(
        f"the Lease's default namespace is {name!r} ({source}), but {doubt}. Replicas that use "
        "different namespaces all lead: give every replica the same namespace= (or --namespace)"
        for doubt in doubts
    )
    return DefaultNamespace(name, source, warnings, warnings[0] if has_conflict else None)
