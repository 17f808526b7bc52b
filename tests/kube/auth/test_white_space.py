"""White space around a variable's value changes neither the cluster nor the way to it."""

import os
import ssl

import pytest
import trustme

from aioleader import ConfigurationError
from aioleader._core.errors import BackendError
from aioleader._kube.auth.tls import Tls
from aioleader.fastapi._authorities import Authorities
from tests.kube.auth.test_tls import serving, shake_hands

CA = trustme.CA(organization_name="a", organization_unit_name="b")
CA_FILE = "0e8355df.0"  # In a directory, OpenSSL finds it by this hash of its subject.


@pytest.fixture(params=["{}", "{}\n", " \t{} \r\n"])
def setenv(request, monkeypatch):
    return lambda name, value: monkeypatch.setenv(name, request.param.format(value))


async def test_each_entry_of_kubeconfig_is_found(find, write_kubeconfig, setenv, monkeypatch):
    first = write_kubeconfig(cluster={"server": "https://first.test"}, at="with space/first")
    second = write_kubeconfig(at="second")
    setenv("KUBECONFIG", first)
    assert find().server == "https://first.test"
    monkeypatch.setenv("KUBECONFIG", f"{os.environ['KUBECONFIG']}{os.pathsep} {second}")
    assert find().server == "https://first.test"


async def test_a_blank_kubeconfig_variable_leads_to_the_file_in_home(
    find, write_kubeconfig, setenv, tmp_path
):
    path = write_kubeconfig(at="other/.kube/config")
    setenv("KUBECONFIG", "")
    setenv("HOME", tmp_path / "other")
    assert find().source == f"context 'main' in {path}"


async def test_a_pod_finds_its_server(find, mount_service_account, setenv):
    mount_service_account(ca=CA.cert_pem.bytes(), namespace="blue")
    setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    setenv("KUBERNETES_SERVICE_PORT", 6443)
    setenv("POD_NAMESPACE", "blue")
    target = find()
    assert (target.server, target.default_namespace.warnings) == ("https://127.0.0.1:6443", ())


async def test_a_pod_does_not_leave_the_cluster_that_earlier_versions_use(
    find, write_kubeconfig, mount_service_account, monkeypatch
):
    account = mount_service_account(ca=CA.cert_pem.bytes())
    monkeypatch.setenv("KUBECONFIG", f"{write_kubeconfig()}\n")
    with pytest.raises(ConfigurationError, match=r"KUBECONFIG='.*\\n'.*pod's own cluster"):
        find()
    # In these two cases an earlier version could not start, so none of its replicas is running.
    assert find(context="main").server == "https://k.test"
    (account / "token").unlink()
    assert find().server == "https://k.test"


async def test_the_proxy_variables_apply(find, write_kubeconfig, setenv):
    path = write_kubeconfig()
    setenv("HTTPS_PROXY", "")
    assert find(path).proxy is None
    setenv("https_proxy", "proxy.test:3128")
    assert find(path).proxy == "http://proxy.test:3128"
    setenv("NO_PROXY", "")
    setenv("no_proxy", "k.test")
    assert find(path).proxy is None


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
async def test_a_private_authority_is_trusted(setenv, tmp_path, name):
    file = tmp_path / CA_FILE
    CA.cert_pem.write_to_path(file)
    setenv("SSL_CERT_FILE", file if name == "SSL_CERT_FILE" else "")
    setenv("SSL_CERT_DIR", tmp_path if name == "SSL_CERT_DIR" else "")
    for context in (Tls().context(), await Authorities().context()):
        assert shake_hands(context, serving(CA))[0]
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(context, serving(trustme.CA()))


async def test_a_plugin_is_found_on_the_path_and_a_secret_that_it_prints_is_hidden(
    find, write_kubeconfig, write_plugin, setenv, tmp_path
):
    user = write_plugin("echo cannot use $API_KEY >&2; exit 1", command="plugin")
    setenv("PATH", f"{os.defpath}{os.pathsep}{tmp_path}")
    setenv("API_KEY", "hunter-two")
    with pytest.raises(BackendError, match=r"saying 'cannot use \.\.\.") as caught:
        await find(write_kubeconfig(user)).credentials.current()
    assert "hunter" not in str(caught.value)
