"""Which part of the API server turned a request down, and what would fix that.

A missing right, an admission policy and a full quota can each be a 403, and a Role fixes only the
first. Only the server's message tells them apart, so this module parses it.
"""

import re

from aioleader._core.rights import (
    HEARTBEAT,
    SHARDS,
    rbac_command_line,
    rights_that_allow,
    service_account,
)

# The start of a denial, such as `leases.coordination.k8s.io "my-job" is forbidden: `.
_FORBIDDEN = r'[a-z0-9.]+(?: "(?P<name>[a-z0-9.-]+)")? is forbidden: '

_MISSING_RIGHT = re.compile(
    _FORBIDDEN + r'User "(?P<user>.*?)" cannot (?P<verb>\w+) resource "(?P<resource>[\w/]+)" '
    r'in API group "[a-z0-9.]*"(?: in the namespace "(?P<namespace>[a-z0-9-]+)")?'
)

_ADMISSION_REMEDIES = {
    r"ValidatingAdmissionPolicy '": (
        "No right is missing: meet that admission policy, or have it exempt this request"
    ),
    r'admission webhook "': (
        "No right is missing: meet that webhook's rule, or have it exempt this request"
    ),
    r"Internal error occurred: failed calling webhook": (
        "Fix that admission webhook, or have it exempt this request"
    ),
    r"exceeded quota: ": "Raise that ResourceQuota, or delete objects that count against it",
    r"cannot set an ownerRef on a resource you can't delete": (
        "This cluster lets only those who may delete an object change its owners: "
        "grant `delete` on it too"
    ),
    r"cannot set blockOwnerDeletion ": (
        "Leave out blockOwnerDeletion, or grant `update` on the owner's `finalizers`"
    ),
}


def admission_remedy(message: str) -> str | None:
    """The remedy if admission control, which runs after the rights are checked, stopped a write."""
    for opening, remedy in _ADMISSION_REMEDIES.items():
        # Match only at the start, since the policy's own text follows and may say anything.
        if re.match(f"(?:{_FORBIDDEN})?{opening}", message):
            return remedy
    return None


def rights_remedy(message: str) -> str | None:
    """The remedy if the server says that a right is missing."""
    if re.fullmatch(_FORBIDDEN, message):
        # An update that creates the Lease needs the right to `create` too. If that is missing,
        # Kubernetes 1.29 answers "is forbidden: " and gives no reason.
        return (
            "An older server gives no reason if the right to `create` is missing. "
            "Grant that right; `aioleader rbac` prints the Role"
        )
    denied = _MISSING_RIGHT.match(message)
    if not denied:
        return None
    user, namespace = denied["user"], denied["namespace"]
    if user == "system:anonymous":
        return "The server got no credentials: check the kubeconfig's user, and that it uses https"
    rights = list(rights_that_allow(denied["verb"], denied["resource"], denied["name"], namespace))
    if not rights:
        return "Grant that right"
    right, *others = rights
    # For a heartbeat, `aioleader rbac` puts the Roles in a namespace of their own, and --namespace
    # names only the service account's. So the namespace in the denial must not be passed there.
    command = rbac_command_line(right, user, None if right.feature == HEARTBEAT else namespace)
    # Say that the Role is for shards. `aioleader status` lists Leases too, but needs fewer rights.
    purpose = " for shards" if right.feature == SHARDS else ""
    remedy = f"Grant that right; `{command}` prints the Role{purpose}"
    for other in others:
        remedy += f" (or, if that is the feature in use, with --{other.feature} as its last flag)"
    return remedy if service_account(user) else f"{remedy}, which you must bind to that user"
