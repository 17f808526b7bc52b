"""An error passes on what the server said, and offers a remedy only where it would work."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes_asyncio.client import Configuration

from aioleader._core.errors import ContentRejectedError
from aioleader._kube.replies import Reply, failure
from aioleader.backends import KubernetesBackend
from tests.support import binaries
from tests.support.admission import dead_webhook, denying_policy, denying_webhook, full_quota
from tests.support.front import reply
from tests.support.ports import HOST
from tests.support.waiting import eventually

PATH = "/apis/coordination.k8s.io/v1/namespaces/shop/leases/job"
FORBIDDEN = 'leases.coordination.k8s.io "job" is forbidden: '


def cannot(user, verb):
    return (
        f'User "{user}" cannot {verb} resource "leases" in API group "coordination.k8s.io" '
        'in the namespace "shop"'
    )


async def first_error(election):
    async with election.running():
        return await eventually(lambda: election.report().error)


@pytest.mark.parametrize("reason", ["Forbidden", "Invalid"])
async def test_a_policy_is_named_and_no_right_is_offered(
    cluster, namespace, account, candidate, reason
):
    # Even when the policy's own text reads like that of a missing right.
    with denying_policy(cluster, namespace, reason, FORBIDDEN + cannot(account.user, "update")):
        error = await first_error(candidate(account.backend()))
    assert f"ValidatingAdmissionPolicy '{namespace}'" in str(error)
    assert "No right is missing" in str(error)
    assert "aioleader rbac" not in str(error)
    assert error.refused


@pytest.mark.parametrize("status", [401, 403, 409, 500])
async def test_a_webhook_is_named_whatever_status_it_denies_with(
    cluster, namespace, account, candidate, status
):
    with denying_webhook(cluster, namespace, status):
        error = await first_error(candidate(account.backend()))
    assert '"denying.aioleader.test" denied the request: Leases are frozen' in str(error)
    assert str(error).endswith("meet that webhook's rule, or have it exempt this request")
    assert error.refused == (status != 500)


async def test_a_full_quota_is_no_missing_right(cluster, namespace, account, candidate):
    with full_quota(cluster, namespace):
        error = await first_error(candidate(account.backend()))
    assert "exceeded quota: full" in str(error)
    assert "Raise that ResourceQuota" in str(error)
    assert "Grant" not in str(error)


async def test_a_webhook_that_is_down_is_named_and_is_no_refusal(
    cluster, namespace, account, candidate
):
    with dead_webhook(cluster, namespace, "Fail"):
        error = await first_error(candidate(account.backend()))
    assert "dead.aioleader.test" in str(error)
    assert "Fix that admission webhook" in str(error)
    assert not error.refused


async def test_a_missing_right_to_create_still_comes_with_its_command(new_account, candidate):
    error = await first_error(candidate(new_account("get update watch").backend()))
    if binaries.kubernetes_version() <= (1, 29):  # It names neither the right nor the user.
        assert "`create` is missing. Grant that right; `aioleader rbac` prints" in str(error)
    else:
        assert "cannot create" in str(error)
        assert str(error).endswith("--service-account account-0` prints the Role")


async def test_a_request_without_credentials_is_not_told_to_get_a_role(
    cluster, tmp_path, candidate
):
    backend = KubernetesBackend(kubeconfig=cluster.kubeconfig(tmp_path / "config", user={}))
    error = await first_error(candidate(backend))
    assert "got no credentials" in str(error)
    assert "aioleader rbac" not in str(error)


async def test_a_gateways_own_403_is_passed_on(front, candidate):
    front.answers["GET"] = reply(403, "Your address is not on the list\n", "text/plain")
    error = await first_error(candidate(front.backend()))
    assert "403: Your address is not on the list. That is no API server's reply" in str(error)
    assert error.refused


@pytest.mark.parametrize(
    ("status", "message", "ending"),
    [
        (403, FORBIDDEN + "cannot set an ownerRef on a resource you can't delete: , <nil>", "too"),
        (403, FORBIDDEN + "cannot set blockOwnerDeletion if an ownerReference", "`finalizers`"),
        (403, FORBIDDEN, "`aioleader rbac` prints the Role"),
        (403, FORBIDDEN + "for a cause that is new to us", "new to us"),
        (403, FORBIDDEN + cannot("system:serviceaccount:shop:app", "delete"), "Grant that right"),
        (403, FORBIDDEN + cannot("alice", "get"), "which you must bind to that user"),
        (307, "", "does not follow a redirect: give the API server's own URL"),
    ],
)
def test_each_refusal_gets_the_remedy_that_fits_it(status, message, ending):
    error = failure(Reply(status, {"message": message}), "PUT", PATH)
    assert message in str(error)
    assert str(error).endswith(ending)
    assert error.refused


def test_only_a_reply_about_the_content_of_a_write_makes_a_save_give_up_at_once():
    errors = [failure(Reply(status, {}), "PUT", PATH) for status in range(300, 600)]
    assert [e.status for e in errors if isinstance(e, ContentRejectedError)] == [400, 413, 422]


@pytest.mark.parametrize(
    ("status", "content"),
    [(401, b"bad token s3cret"), (502, b"GET / HTTP/1.1\nAuthorization: Bearer s3cret")],
)
def test_a_reply_that_may_repeat_the_credentials_is_not_passed_on(status, content):
    assert "s3cret" not in str(failure(Reply.of(status, content), "GET", PATH))


@pytest.mark.parametrize("as_json", [False, True])
async def test_a_token_that_a_gateway_repeats_is_left_out(candidate, as_json):
    async def complain(request):
        text = f"no route for {request.headers['Authorization']}"
        return web.Response(status=403, text=json.dumps({"message": text}) if as_json else text)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", complain)
    async with TestServer(app, host=HOST) as server:
        configuration = Configuration(host=f"http://{HOST}:{server.port}")
        configuration.api_key["BearerToken"] = "Bearer s3cret"
        backend = KubernetesBackend("shop", configuration=configuration)
        error = await first_error(candidate(backend))
    assert "no route for Bearer [token]" in str(error)
