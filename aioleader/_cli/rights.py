"""The rights that each feature needs: what `rbac` grants is what `doctor` checks."""

import attrs
import click

from aioleader._cli.options import together
from aioleader._core.names import check_name

ACCOUNT_USER = "system:serviceaccount:"
"""What the API server puts before a ServiceAccount's NAMESPACE:NAME."""

_LEASES = "coordination.k8s.io"

feature_options = together(
    click.option("--events", is_flag=True, help="Also for Events on the Lease."),
    click.option("--pod-label", is_flag=True, help="Also for LeaderLabel."),
    click.option("--heartbeat", is_flag=True, help="For NodeHeartbeat. NAME is then the node's."),
)


@attrs.frozen
class Right:
    """Some verbs on one resource. Without a `namespace` it is cluster-wide."""

    feature: str
    verbs: tuple[str, ...]
    group: str
    resource: str
    name: str | None
    namespace: str | None


def rights(
    name: str | None, namespace: str, *, events: bool, pod_label: bool, heartbeat: bool
) -> list[Right]:
    needed = []
    if name is not None and heartbeat:
        check_name(name, "node name")
        verbs: tuple[str, ...] = ("get", "create", "update")
        needed.append(Right("heartbeat", verbs, _LEASES, "leases", name, "kube-node-lease"))
        needed.append(Right("heartbeat", ("get",), "", "nodes", name, None))
    elif name is not None:
        verbs = ("get", "watch", "create", "update")
        needed.append(Right("lease", verbs, _LEASES, "leases", check_name(name), namespace))
    if events:
        needed.append(Right("events", ("create",), "", "events", None, namespace))
    if pod_label:
        needed.append(Right("pod-label", ("list", "watch", "patch"), "", "pods", None, namespace))
    return needed
