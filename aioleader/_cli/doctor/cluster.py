"""The checks of `aioleader doctor` on Kubernetes. None of them stores anything."""

from collections.abc import AsyncIterator
from functools import partial

import attrs

from aioleader._cli.doctor.dry_run import check_write
from aioleader._cli.doctor.failover import examine_pod
from aioleader._cli.doctor.findings import (
    Finding,
    Verdict,
    lease_findings,
    sample_lease,
    with_detected_shards,
)
from aioleader._cli.retries import TIMEOUT, probing
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._core.rights import (
    FAST_FAILOVER,
    HEARTBEAT,
    KEYS,
    LEASE,
    SHARDS,
    Right,
    needed_rights,
    rbac_command_line,
    service_account,
)
from aioleader._core.timing import Timing
from aioleader._kube.replies import Reply
from aioleader.backends._kubernetes.cluster import OpenCluster

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_MAY_I = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


@attrs.define
class ClusterDoctor:
    _cluster: OpenCluster
    _name: str
    _features: set[str]
    _timing: Timing
    _user: str = ""
    """Our user name, according to the API server. It is empty if the server does not say."""

    async def examine(self, *, namespace_given: bool) -> AsyncIterator[Finding]:
        target, namespace = self._cluster.client.target, self._cluster.namespace
        source = "--namespace" if namespace_given else target.default_namespace.source
        yield Finding("cluster", f"{target.server} ({target.source})")
        for warning in target.server_warnings:
            yield Finding("cluster", warning, Verdict.WARN)
        yield Finding("namespace", f"{namespace} ({source})")
        # Doubts about the default namespace do not matter if -n was given, or with --heartbeat: a
        # node's heartbeat Lease is always in kube-node-lease.
        if not (namespace_given or HEARTBEAT in self._features):
            for warning in target.default_namespace.warnings:
                refused = warning == target.default_namespace.conflict
                yield Finding("namespace", warning, Verdict.FAIL if refused else Verdict.WARN)
        server = await self._check_server()
        yield server
        if server.verdict is Verdict.FAIL:
            return
        found = await self._ask_if_possible("GET", f"/api/v1/namespaces/{namespace}")
        no_namespace = found is not None and found.missing == "namespaces"
        if no_namespace:
            remedy = f"kubectl create namespace {namespace}"
            yield Finding("namespace", f"{namespace} does not exist", Verdict.FAIL, remedy)

        store = self._cluster.store(namespace)
        features = await with_detected_shards(store, self._name, self._features)
        needed = needed_rights(self._name, namespace, features)
        denied: dict[Right, list[str]] = {}
        try:
            for right in needed:
                denied[right] = await self._denied_verbs(right)
                yield self._rights_finding(right, denied[right])
        except BackendError as error:
            # An election works without access reviews, so their failure is only a warning.
            yield Finding("rights", f"not checked: {error}", Verdict.WARN)

        if on_pods := next((right for right in needed if right.feature == FAST_FAILOVER), None):
            may_read = "get" not in denied.get(on_pods, ())
            async for finding in examine_pod(self._cluster, may_read=may_read):
                yield finding

        # Skip each API request that is bound to fail for a cause that was reported above.
        on_lease = next(right for right in needed if right.resource == "leases")
        denied_on_lease = set(denied.get(on_lease, ()))
        if denied_on_lease & {"get", "list"}:
            return
        store, features = self._cluster.store(on_lease.namespace), {on_lease.feature}
        async for finding in lease_findings(store, self._name, self._timing, features):
            yield finding
        if not (no_namespace or denied_on_lease & {"create", "update"}):
            lease = sample_lease(self._name, features)
            yield await check_write(self._cluster.client, store, lease, self._timing)

    async def _ask(self, method: str, path: str, body: Json | None, *expect: int) -> Reply:
        request = self._cluster.client.request
        return await probing(
            partial(request, method, path, body=body, timeout=TIMEOUT, expect=expect)
        )

    async def _ask_if_possible(
        self, method: str, path: str, body: Json | None = None
    ) -> Reply | None:
        """Make an API request that only adds detail to the report. Return `None` if it fails."""
        try:
            return await self._ask(method, path, body, 404)
        except BackendError:
            return None

    async def _check_server(self) -> Finding:
        # Get the credentials first, so that a plugin's failure is not blamed on the network.
        try:
            await probing(self._cluster.client.target.credentials.current)
        except BackendError as error:
            return Finding("server", str(error), Verdict.FAIL)
        try:
            reply = await self._ask("GET", "/version", None, 403, 404)
        except BackendError as error:
            unreachable = error.status is None and not error.refused
            remedy = "Check the address, the network and any proxy." if unreachable else None
            return Finding("server", str(error), Verdict.FAIL, remedy)
        if review := await self._ask_if_possible("POST", _WHO_AM_I, {"kind": "SelfSubjectReview"}):
            self._user = str(_field(review.body, "status", "userInfo", "username") or "")
        version = reply.body.get("gitVersion", "of some version")
        return Finding("server", f"Kubernetes {version} answers {self._user or 'this user'}")

    async def _denied_verbs(self, right: Right) -> list[str]:
        about = attrs.asdict(right, filter=attrs.filters.exclude("feature", "verbs"))
        denied = []
        for verb in right.verbs:
            review = {"spec": {"resourceAttributes": {**about, "verb": verb}}}
            reply = await self._ask("POST", _MAY_I, review)
            if _field(reply.body, "status", "allowed") is not True:
                denied.append(verb)
        return denied

    def _rights_finding(self, right: Right, denied: list[str]) -> Finding:
        subject = "/".join(filter(None, (right.resource, right.name)))
        subject += f" in {right.namespace}" if right.namespace else ""
        if not denied:
            return Finding("rights", f"may {', '.join(right.verbs)} {subject}")
        detail, verdict = f"may not {', '.join(denied)} {subject}", Verdict.FAIL
        if right.feature in (LEASE, SHARDS, KEYS) and denied == ["watch"]:
            detail, verdict = f"{detail}, so followers poll and hand over slower", Verdict.WARN
        command = rbac_command_line(right, self._user, self._cluster.namespace)
        if self._user and not service_account(self._user):
            remedy = f"Bind the user {self._user} to the Role that `{command}` prints."
        else:
            remedy = f"{command} | kubectl apply -f -"
        return Finding("rights", detail, verdict, remedy)


def _field(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
