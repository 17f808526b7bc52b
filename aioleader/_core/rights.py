"""The rights that each feature needs on a cluster, and the flag that asks for them.

`aioleader rbac` grants what `RIGHTS` lists, `aioleader doctor` checks it, and the error for a 403
looks up its remedy there. So a new feature needs only its rows in `RIGHTS` and its line in `FLAGS`.
"""

import re
from collections.abc import Collection, Iterator

import attrs

from aioleader._core.lock_names import is_lock_lease
from aioleader._core.names import check_name
from aioleader._core.shards.names import check_own_lease_name, check_shards_name, split_lease_name

ACCOUNT_USER = "system:serviceaccount:"
"""What the API server puts before a ServiceAccount's NAMESPACE:NAME."""

LEASE = "lease"
"""An election on one Lease. It is the only feature with no flag in `aioleader rbac`."""
HEARTBEAT = "heartbeat"
FAST_FAILOVER = "fast-failover"
SHARDS = "shards"
KEYS = "keys"

FLAGS = {
    "events": "Also for Events on the Lease.",
    "pod-label": "Also for LeaderLabel.",
    FAST_FAILOVER: "Also for fast failover, which reads pods.",
    HEARTBEAT: "For NodeHeartbeat. NAME is then the node's.",
    SHARDS: "For Shards, which need all of the namespace's Leases. NAME is then theirs.",
    KEYS: "For leader(key=...), which may use and delete any of the namespace's Leases.",
}
"""The help text of each feature's flag in `aioleader rbac`. The flag is `--` and the feature."""

# In `RIGHTS` these stand for what the user gives. No real name or namespace has capitals.
_NAME, _NAMESPACE = "NAME", "NS"
_LEASES = "coordination.k8s.io"


@attrs.frozen
class Right:
    """Some verbs on one resource, or on the one object `name`. No `namespace` is cluster-wide."""

    feature: str
    verbs: tuple[str, ...]
    group: str
    resource: str
    name: str | None
    namespace: str | None


RIGHTS = (
    Right(HEARTBEAT, ("get", "create", "update"), _LEASES, "leases", _NAME, "kube-node-lease"),
    Right(HEARTBEAT, ("get",), "", "nodes", _NAME, None),
    Right(LEASE, ("get", "watch", "create", "update"), _LEASES, "leases", _NAME, _NAMESPACE),
    # A Role cannot name Leases by their prefix, and replicas list and watch them all at once.
    Right(
        SHARDS, ("get", "list", "watch", "create", "update"), _LEASES, "leases", None, _NAMESPACE
    ),
    # The Lease of a key is named by a hash, so a Role cannot name these either.
    Right(
        KEYS, ("get", "watch", "create", "update", "delete"), _LEASES, "leases", None, _NAMESPACE
    ),
    Right("events", ("create",), "", "events", None, _NAMESPACE),
    Right(FAST_FAILOVER, ("get", "watch"), "", "pods", None, _NAMESPACE),
    Right("pod-label", ("list", "watch", "patch"), "", "pods", None, _NAMESPACE),
)


def needed_rights(name: str | None, namespace: str, features: Collection[str]) -> list[Right]:
    """The rights that `features` need, and those for an election on the Lease `name`.

    The election's rights are left out if `features` say that `name` is the name of a node, a set of
    shards or a keyed lock.
    """
    if name is not None and HEARTBEAT in features:
        check_name(name, "node name")
    elif name is not None and SHARDS in features:
        check_shards_name(name)
    elif name is not None and KEYS in features:
        check_own_lease_name(name)
    elif name is not None:
        check_own_lease_name(name)
        features = {LEASE, *features}
    return [_filled_in(right, name, namespace) for right in RIGHTS if right.feature in features]


def rights_that_allow(
    verb: str, resource: str, name: str | None, namespace: str | None
) -> Iterator[Right]:
    """For the error of a refused request: the right of each feature that may have sent it."""
    # Work out from the Lease's name which feature sent the request. `Shards` and keyed locks use
    # many Leases, so a Role for this one Lease would only make their next request fail instead.
    if name is None or split_lease_name(name):
        user = SHARDS
    else:
        user = KEYS if is_lock_lease(name) else LEASE
    for row in RIGHTS:
        if row.feature in {LEASE, SHARDS, KEYS} - {user}:
            continue
        right = _filled_in(row, name, namespace)
        names_its_object = row.name or row.feature == FAST_FAILOVER  # It reads one pod, by name.
        in_scope = right.namespace == namespace and (name or not names_its_object)
        if verb in right.verbs and resource == right.resource and in_scope:
            yield right


def _filled_in(right: Right, name: str | None, namespace: str | None) -> Right:
    return attrs.evolve(
        right,
        name=name if right.name == _NAME else right.name,
        namespace=namespace if right.namespace == _NAMESPACE else right.namespace,
    )


def service_account(user: str) -> tuple[str, str] | None:
    """The namespace and name of the ServiceAccount that `user` is, if it is one."""
    found = re.fullmatch(rf"{ACCOUNT_USER}([a-z0-9-]+):([a-z0-9.-]+)", user)
    return (found[1], found[2]) if found else None


def rbac_command_line(right: Right, user: str, namespace: str | None) -> str:
    """The command that prints the Role for `right`, bound to `user` if that is a ServiceAccount.

    Without a `namespace` for the command's `--namespace`, it takes the account's own.
    """
    account_namespace, account = service_account(user) or (namespace, "SA")
    namespace = namespace or account_namespace
    if account_namespace != namespace:
        account = f"{account_namespace}:{account}"
    words = [
        "aioleader rbac",
        right.name,
        f"--namespace {namespace or _NAMESPACE}",
        f"--service-account {account}",
        f"--{right.feature}" if right.feature in FLAGS else None,
    ]
    return " ".join(filter(None, words))
