"""The checks of `aioleader doctor` on Kubernetes. A review is a question, and stores nothing."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import attrs

from aioleader._cli.doctor.findings import Finding, Verdict, lease_finding, round_trip
from aioleader._cli.leases import TIMEOUT
from aioleader._cli.rights import ACCOUNT_USER, Right, rights
from aioleader._core.record import Json
from aioleader._core.timing import Timing

if TYPE_CHECKING:
    from aioleader._kube.connection import OpenCluster

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_MAY_I = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


@attrs.define
class ClusterDoctor:
    _connection: "OpenCluster"
    _name: str
    _features: Mapping[str, bool]
    _user: str = ""

    async def examine(self, timing: Timing, *, namespace_given: bool) -> AsyncIterator[Finding]:
        target, namespace = self._connection.client.target, self._connection.namespace
        source = "--namespace" if namespace_given else target.namespace_source
        yield Finding("cluster", f"{target.server} ({target.source})")
        yield Finding("namespace", f"{namespace} ({source})")
        async for finding in self._meet():
            yield finding
        needed = rights(self._name, namespace, **self._features)
        for right in needed:
            yield await self._check(right)
        if not await self._denied(attrs.evolve(needed[0], verbs=("get",))):
            with self._connection.lease(self._name, needed[0].namespace) as store:
                read = partial(store.read, timeout=TIMEOUT)
                yield lease_finding(await read())
                yield await round_trip(read, timing)

    async def _meet(self) -> AsyncIterator[Finding]:
        request = partial(self._connection.client.request, timeout=TIMEOUT, expect=(403, 404))
        version = (await request("GET", "/version")).body.get("gitVersion", "of some version")
        review = await request("POST", _WHO_AM_I, body={"kind": "SelfSubjectReview"})
        if review.status < 300:
            self._user = str(_status(review.body).get("userInfo", {}).get("username", ""))
        yield Finding("server", f"Kubernetes {version} answers {self._user or 'this user'}")
        namespace = self._connection.namespace
        if (await request("GET", f"/api/v1/namespaces/{namespace}")).missing == "namespaces":
            remedy = f"kubectl create namespace {namespace}"
            yield Finding("namespace", f"{namespace} does not exist", Verdict.FAIL, remedy)

    async def _check(self, right: Right) -> Finding:
        subject = "/".join(filter(None, (right.resource, right.name)))
        subject += f" in {right.namespace}" if right.namespace else ""
        denied = await self._denied(right)
        if not denied:
            return Finding("rights", f"may {', '.join(right.verbs)} {subject}")
        detail, verdict = f"may not {', '.join(denied)} {subject}", Verdict.FAIL
        if right.feature == "lease" and denied == ["watch"]:
            detail, verdict = f"{detail}, so followers poll and hand over slower", Verdict.WARN
        return Finding("rights", detail, verdict, f"{self._rbac(right)} | kubectl apply -f -")

    async def _denied(self, right: Right) -> list[str]:
        about = attrs.asdict(right, filter=attrs.filters.exclude("feature", "verbs"))
        denied = []
        for verb in right.verbs:
            review = {"spec": {"resourceAttributes": {**about, "verb": verb}}}
            reply = await self._connection.client.request(
                "POST", _MAY_I, body=review, timeout=TIMEOUT
            )
            if _status(reply.body).get("allowed") is not True:
                denied.append(verb)
        return denied

    def _rbac(self, right: Right) -> str:
        namespace, user = self._connection.namespace, self._user
        account = user.removeprefix(ACCOUNT_USER) if user.startswith(ACCOUNT_USER) else "SA"
        words = [
            right.name,
            f"--namespace {namespace}",
            f"--service-account {account.removeprefix(f'{namespace}:')}",
            None if right.feature == "lease" else f"--{right.feature}",
        ]
        return " ".join(["aioleader rbac", *filter(None, words)])


def _status(review: Json) -> Json:
    status = review.get("status")
    return status if isinstance(status, dict) else {}
