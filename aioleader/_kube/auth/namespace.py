"""The namespace of the Leases when the user names none, and what is doubtful about that choice.

A doubt never changes the choice. During an upgrade, replicas of two releases that chose
differently would use two Leases, and both would lead. Where even replicas with the same kubeconfig
could choose differently, an election is refused until it is given a namespace.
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
    """The warning, if any, that is reason to refuse an election."""


def default_namespace(context: Section | None = None) -> DefaultNamespace:
    """The pod's own namespace, else that of the kubeconfig's `context`, else "default". Blocks."""
    own = pod.mounted_namespace() if pod.service_host() else ""
    named = ""
    if context and own:
        with suppress(ConfigurationError):  # A field that is not used need not be valid.
            named = context.get("namespace", str)
    elif context:
        named = context.get("namespace", str)
    name = own or named or "default"
    source = "the pod's own" if own else str(context) if named else "the default"

    doubts = []
    if named and named != name:  # A replica outside this pod's namespace would not use `name`.
        doubts.append(f"{context} says {named!r}")
    if signs := pod.partial_signs():  # Nor would one in this pod that has kept the variables.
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
