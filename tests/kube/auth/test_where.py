"""Doubts about where the Lease lives are warnings or refusals, and never change the choice."""

import pytest
import trustme

from aioleader import ConfigurationError, Election
from aioleader._core.errors import message_with_flags
from aioleader.backends import KubernetesBackend
from aioleader.backends._kubernetes.cluster import connect
from aioleader.shards import Shards

CA = trustme.CA().cert_pem.bytes()


def warnings(target):
    return target.server_warnings + target.default_namespace.warnings


@pytest.mark.parametrize(
    ("for_backend", "for_lease", "warns"),
    [(None, None, True), ("shop", None, False), (None, "shop", False)],
)
async def test_a_context_that_disagrees_with_the_pod_is_logged_unless_a_namespace_is_given(
    write_kubeconfig, mount_service_account, caplog, for_backend, for_lease, warns
):
    mount_service_account(ca=CA, namespace="blue")
    options = {"context": None, "configuration": None, "metadata": {}, "event_host": None}
    path = write_kubeconfig(namespace="shop")
    async with connect(kubeconfig=path, namespace=for_backend, **options) as cluster:
        cluster.store(for_lease)
        cluster.store(for_lease)
        assert cluster.namespace == (for_backend or "blue")
    (warning,) = warnings(cluster.client.target)
    assert all(part in warning for part in ("'blue'", "'shop'", "namespace="))
    assert caplog.messages == [warning] * warns


@pytest.mark.parametrize("lost_its_variable", [False, True])
async def test_replicas_that_could_end_up_in_two_namespaces_must_name_one(
    cluster, namespace, kubeconfig, mount_service_account, monkeypatch, lost_its_variable
):
    """With this kubeconfig, a replica in the pod would use "blue", and one under cron would not."""
    mount_service_account(ca=CA, namespace="blue", host="127.0.0.1", port=cluster.port)
    if lost_its_variable:
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    for replica in (Election("work", backend=backend), Shards("work", 2, backend=backend)):
        with pytest.raises(ConfigurationError, match=r"'blue'.*the same namespace="):
            async with replica.running():
                pytest.fail("entered")
    for election in (
        Election("work", backend=backend, namespace=namespace),
        Election("work", backend=KubernetesBackend(namespace, kubeconfig=kubeconfig)),
    ):
        async with election.running(), election.lead():
            assert cluster.holder(namespace, "work") == election.identity


@pytest.mark.parametrize("named", [{}, {"namespace": "blue"}])
async def test_no_warning_is_logged_if_the_pod_and_the_kubeconfig_agree(
    find, write_kubeconfig, mount_service_account, monkeypatch, named
):
    assert warnings(find(write_kubeconfig(**named))) == ()
    mount_service_account(ca=CA, namespace="blue")
    monkeypatch.setenv("POD_NAMESPACE", "blue")
    assert warnings(find(write_kubeconfig(**named))) == warnings(find()) == ()


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("POD_NAMESPACE", "green", "POD_NAMESPACE says 'green'"),
        ("KUBECONFIG", "absent", "absent, which is missing, so the pod's own cluster is used"),
        ("KUBERNETES_SERVICE_PORT", "", "port 443 is assumed"),
    ],
)
async def test_a_pod_variable_that_may_lead_to_the_wrong_lease_is_named_in_a_warning(
    find, mount_service_account, monkeypatch, variable, value, warning
):
    mount_service_account(ca=CA, namespace="blue")
    monkeypatch.setenv(variable, value)
    target = find()
    assert target.namespace == "blue"
    assert [warning in each for each in warnings(target)] == [True]


async def test_a_pod_without_a_namespace_file_is_warned(find, mount_service_account):
    (mount_service_account(ca=CA) / "namespace").unlink()
    target = find()
    assert target.namespace == "default"
    assert ["namespace is missing or empty" in each for each in warnings(target)] == [True]


async def test_a_pod_that_lost_its_variables_is_told_so(
    find, write_kubeconfig, mount_service_account, monkeypatch
):
    mount_service_account(ca=CA, namespace="blue")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(ConfigurationError, match=r"pass kubeconfig=.*HOST is not set") as caught:
        find()
    assert "pass --kubeconfig," in message_with_flags(caught.value)
    write_kubeconfig(at="home/.kube/config")
    of_server, of_namespace = warnings(find())
    assert "and not the pod's own" in of_server
    assert "'default'" in of_namespace
    assert "'blue'" in of_namespace
