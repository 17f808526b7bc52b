"""`aioleader rbac`: the Roles with the fewest rights that work, and their bindings."""

import re

import click
import yaml

from aioleader._cli.options import feature_options, output_option
from aioleader._cli.output import show_json
from aioleader._core.names import check_name, check_namespace
from aioleader._core.record import Json
from aioleader._core.rights import ACCOUNT_USER, HEARTBEAT, Right, needed_rights

_RBAC = "rbac.authorization.k8s.io"


class _Dumper(yaml.SafeDumper):
    """Also quotes names such as 1e3 and y, which kubectl would read as a number or a boolean."""


_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"[0-9]|[yn]$"), None)


@click.command()
@click.argument("name", required=False)
@click.option("-n", "--namespace", metavar="NS", required=True, help="The Lease's namespace.")
@click.option(
    "--service-account",
    metavar="SA",
    required=True,
    help="The account to bind. One in another namespace is NAMESPACE:NAME.",
)
@feature_options
@output_option("yaml")
def rbac_command(
    name: str | None, namespace: str, service_account: str, output: str, features: set[str]
) -> None:
    """Print the minimal Role, for kubectl apply -f -.

    It is limited to the Lease NAME, except for --shards and --keys. Each feature has a Role and a
    binding of its own, so applying one never takes away another. Only
    --heartbeat needs a NAME.
    """
    if name is None and (HEARTBEAT in features or not features):
        raise click.UsageError("Give the NAME of the Lease, or with --heartbeat that of the node.")
    check_namespace(namespace)
    account_namespace, colon, account = service_account.removeprefix(ACCOUNT_USER).rpartition(":")
    subject = {
        "kind": "ServiceAccount",
        "name": check_name(account, "ServiceAccount name"),
        "namespace": check_namespace(account_namespace) if colon else namespace,
    }
    objects = [
        each
        for right in needed_rights(name, namespace, features)
        for each in _role_and_binding(right, subject)
    ]
    if output == "json":
        show_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        click.echo(
            yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True), nl=False
        )


def _role_and_binding(right: Right, subject: dict[str, str]) -> tuple[Json, Json]:
    """The Role that grants `right`, and its binding to `subject`.

    Their names are joined with colons, which no Lease, namespace or account has in its name. So the
    objects for two different Leases or accounts never get the same name.
    """
    kind = "Role" if right.namespace else "ClusterRole"
    scope = {"namespace": right.namespace} if right.namespace else {}
    name = ":".join(filter(None, ("aioleader", right.feature, right.name)))
    rule = {"apiGroups": [right.group], "resources": [right.resource]}
    rule |= {"resourceNames": [right.name]} if right.name else {}
    role = {
        "apiVersion": f"{_RBAC}/v1",
        "kind": kind,
        "metadata": {"name": name, **scope},
        "rules": [{**rule, "verbs": list(right.verbs)}],
    }
    binding = {
        "apiVersion": f"{_RBAC}/v1",
        "kind": f"{kind}Binding",
        "metadata": {"name": f"{name}:{subject['namespace']}:{subject['name']}", **scope},
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
        "subjects": [dict(subject)],
    }
    return role, binding
