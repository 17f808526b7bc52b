"""Which part of the API server turned a request down, and what would mend that.

The status does not tell: a missing right, an admission policy and a full quota can each be a 403,
and only the first is mended by a Role. The server's message does tell, so it is read here.
"""

import re

from aioleader._core.rights import (
    HEARTBEAT,
    SHARDS,
    rbac_command_line,
    rights_that_allow,
    service_account,
)

# How the server opens a denial: the resource, and the object's name if the request had one.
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
        "Mend that admission webhook, or have it exempt this request"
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
        # Only at the start, since a policy's own text follows and may say anything.
        if re.match(f"(?:{_FORBIDDEN})?{opening}", message):
            return remedy
    return None


def rights_remedy(message: str) -> str | None:
    """The remedy if the server says that a right is missing."""
    if re.fullmatch(_FORBIDDEN, message):
        # An update that creates the Lease needs both rights, and Kubernetes 1.29 names only one.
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
    # A heartbeat's Roles have a place of their own, so its --namespace is only the account's.
    command = rbac_command_line(right, user, None if right.feature == HEARTBEAT else namespace)
    # Others list Leases too, such as `aioleader status`, and need less than shards do.
    purpose = " for shards" if right.feature == SHARDS else ""
    remedy = f"Grant that right; `{command}` prints the Role{purpose}"
    for other in others:
        remedy += f" (or, if that is the feature in use, with --{other.feature} as its last flag)"
    return remedy if service_account(user) else f"{remedy}, which you must bind to that user"
