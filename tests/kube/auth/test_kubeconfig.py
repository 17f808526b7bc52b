import base64
import itertools
import json
import os
import subprocess
import sys
import traceback

import pytest
import trustme
import yaml
from kubernetes_asyncio.client import Configuration

from aioleader._core.errors import BackendError, ConfigurationError
from tests.support import binaries

CA = trustme.CA().cert_pem.bytes()
SECRET = "hunter2"


def encoded(data):
    return base64.b64encode(data).decode()


async def authorization(target):
    return (await target.credentials.current()).authorization


SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "trailing white space": lambda text: f"{text} \n\n".encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("as_json", [False, True])
async def test_files_read_the_same_however_they_were_saved(find, write_kubeconfig, save, as_json):
    path = write_kubeconfig(
        {"tokenFile": "token"}, {"certificate-authority": "../ca.pem"}, at="sub/k", namespace="ns"
    )
    text = path.read_text()
    path.write_bytes(save(json.dumps(yaml.safe_load(text), indent="\t") if as_json else text))
    path.with_name("token").write_bytes(save("abc\n"))
    path.parent.with_name("ca.pem").write_bytes(save("# Zürich\n" + CA.decode()))
    target = find(path)
    grant = await target.credentials.current()
    assert (target.server, target.namespace) == ("https://k.test", "ns")
    assert (grant.authorization, len(grant.tls.get_ca_certs())) == ("Bearer abc", 1)


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
async def test_a_client_certificate_loads_however_it_was_saved(find, write_kubeconfig, save):
    issued = trustme.CA().issue_cert("me")
    key = encoded(save(issued.private_key_pem.bytes().decode()))
    path = write_kubeconfig({"client-certificate": "cert", "client-key-data": key})
    path.with_name("cert").write_bytes(save(issued.cert_chain_pems[0].bytes().decode()))
    assert await authorization(find(path)) is None  # A key that does not load would raise.


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
async def test_a_kubeconfig_may_be_utf_16_but_a_token_file_is_refused_with_the_remedy(
    find, write_kubeconfig, encoding
):
    path = write_kubeconfig({"tokenFile": "token"})
    path.write_bytes(f"\N{BOM}{path.read_text()}".encode(encoding))
    path.with_name("token").write_bytes(f"\N{BOM}{SECRET}".encode(encoding))
    with pytest.raises(
        ConfigurationError, match=r"token is not text .* save it as UTF-8"
    ) as caught:
        find(path)
    assert_names_the_file_and_keeps_the_secret(caught.value, path)


async def test_json_that_is_not_yaml_opens(find, write_kubeconfig):
    path = write_kubeconfig({"token": "abc"}, note="\N{ROCKET}")
    path.write_text(json.dumps(yaml.safe_load(path.read_text())))
    assert await authorization(find(path)) == "Bearer abc"


async def test_unquoted_names_are_the_strings_that_kubectl_sees(find, tmp_path):
    names = ["2024-01-15", "2024-13-45", "2024-01-15T10:00:00Z", "1:30", "1:30.5", "=", "<<"]
    (path := tmp_path / "config").write_text(
        "shared: &shared {server: 'https://k.test', insecure-skip-tls-verify: y}\n"
        "clusters:\n- name:\tc\n  cluster: {<<: *shared}\ncontexts:\n"
        + "".join(f"- name: {name}\n  context: {{cluster: c}}\n" for name in names)
    )
    command = [binaries.find("kubectl"), "config", "view", "--output=json", "--kubeconfig", path]
    seen = [each["name"] for each in json.loads(subprocess.check_output(command))["contexts"]]
    assert sorted(seen) == sorted(names)
    assert {find(path, name).server for name in seen} == {"https://k.test"}


async def test_a_context_whose_user_is_absent_is_anonymous(find, write_kubeconfig, caplog):
    path = write_kubeconfig({"token": SECRET})
    path.write_text(path.read_text().replace("user: u\n", "user: gone\n"))
    assert await authorization(find(path)) is None
    assert "the user 'gone' of context 'main'" in caplog.text


def nested_aliases(template):
    """Nine levels, each of which holds the one before it nine times."""
    levels = [f"a{n}: &a{n} " + template % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 10)]
    user = "users: [{name: u, user: {auth-provider: {name: *a9}}}]"
    return "\n".join(["a0: &a0 {k: v}", *levels, user])


OVER_A_LIMIT = {
    "bytes": (lambda: "#" * (2**24 + 1), "over 16 MiB"),
    "values": (lambda: "- a\n" * 3_750_000, "over 32 MiB in memory"),
    "aliases": (lambda: nested_aliases("[%s]"), "with its aliases expanded"),
    "merges": (lambda: nested_aliases("{<<: [%s]}"), "with its aliases expanded"),
    "long aliases": (lambda: f"a: &a {'x' * 2**20}\nb: [{'*a,' * 32}]", "aliases expanded"),
    "json": (lambda: '["\\ud83d\\ude80",' + "[]," * 2**22 + "1]", "valid YAML"),
    "an alias of itself": (lambda: "a: &a [*a]", "valid YAML"),
    "block nesting": (lambda: "- " * 100_000, "nested too deeply"),
    "flow nesting": (lambda: "[" * 900 + "]" * 900, "nested too deeply"),
}


@pytest.mark.parametrize(("content", "message"), OVER_A_LIMIT.values(), ids=OVER_A_LIMIT)
async def test_a_file_over_a_limit_is_refused(find, tmp_path, content, message):
    (path := tmp_path / "config").write_text(content())
    with pytest.raises(ConfigurationError, match=message):
        find(path)
    path.unlink()


async def test_several_files_merge_as_in_kubectl(find, write_kubeconfig, monkeypatch, tmp_path):
    files = []
    for name, extra in [("a", {}), ("b", {"tls-server-name": "b"}), ("c", {})]:
        cluster = {"server": f"https://{name}.test", **extra}
        files.append(write_kubeconfig({"tokenFile": "token"}, cluster, at=f"{name}/config"))
        files[-1].with_name("token").write_text(name)
    a, b, c = (yaml.safe_load(file.read_text()) for file in files)
    a |= {"current-context": "", "clusters": None}
    b["contexts"][0]["context"]["namespace"] = "b"
    c["contexts"][0] |= {"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "c"}}
    c |= {"current-context": "c", "users": []}
    for file, document in zip(files, (a, b, c), strict=True):
        file.write_text(yaml.safe_dump(document))
    (tmp_path / "empty").touch()
    for order in itertools.permutations(files):
        paths = [tmp_path / "absent", tmp_path / "empty", "", *order, order[0]]
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
        command = [binaries.find("kubectl"), "config", "view", "--minify", "--output=json"]
        view = json.loads(subprocess.check_output(command))
        cluster, context = view["clusters"][0]["cluster"], view["contexts"][0]["context"]
        target = find()
        assert target.source.startswith(f"context '{view['current-context']}'")
        assert target.server == cluster["server"]
        assert target.tls_server_name == cluster.get("tls-server-name")
        assert target.namespace == context.get("namespace", "default")
        first_with_user = next(file for file in order if file != files[2])
        assert await authorization(target) == f"Bearer {first_with_user.parent.name}"


async def test_credentials_come_from_the_argument_then_kubeconfig_then_the_pod_then_home(
    find, write_kubeconfig, mount_service_account, monkeypatch, tmp_path
):
    home, listed, given = (write_kubeconfig(at=at) for at in ("home/.kube/config", "a", "b"))
    assert find().source == f"context 'main' in {home}"
    mount_service_account(ca=CA)
    assert find().source == "the pod's service account"
    assert find(context="main").source == f"context 'main' in {home}"
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    assert find().source == "the pod's service account"
    monkeypatch.setenv("KUBECONFIG", str(listed))
    assert find().source == f"context 'main' in {listed}"
    assert find(given).source == f"context 'main' in {given}"
    assert (
        find(given, configuration=Configuration("https://k.test")).source
        == "the given Configuration"
    )


async def test_a_named_file_or_context_never_falls_back_to_the_pod(
    find, mount_service_account, tmp_path
):
    mount_service_account(ca=CA)
    with pytest.raises(ConfigurationError, match=r"cannot read .*absent"):
        find(tmp_path / "absent")
    with pytest.raises(ConfigurationError, match="found no kubeconfig"):
        find(context="east")


async def test_the_namespace_is_the_pods_then_the_contexts_then_default(
    find, write_kubeconfig, mount_service_account
):
    assert find(write_kubeconfig()).namespace == "default"
    assert find(write_kubeconfig(namespace="team")).namespace == "team"
    mount_service_account(ca=CA, namespace="own\n")
    assert find(write_kubeconfig(namespace="team")).namespace == "own"


async def test_a_pod_reaches_an_ipv6_server_without_a_proxy(
    find, mount_service_account, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    mount_service_account(ca=CA, host="2001:db8::1")
    assert (find().server, find().proxy) == ("https://[2001:db8::1]:443", None)


async def test_a_pod_without_a_token_is_told_how_to_get_one(find, mount_service_account):
    (mount_service_account(ca=CA) / "token").unlink()
    with pytest.raises(ConfigurationError, match="automountServiceAccountToken"):
        find()


async def test_an_unknown_context_lists_the_known_ones(find, write_kubeconfig):
    with pytest.raises(ConfigurationError, match=r"no context 'east' in .*known: 'main'"):
        find(write_kubeconfig(), "east")


def assert_names_the_file_and_keeps_the_secret(error, path):
    assert str(path.parent) in str(error)
    while error:
        assert SECRET not in repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"users:\n- token: {SECRET}: x\n".encode(), r"valid YAML or JSON \(line 2\)"),
        (f"token: *{SECRET}".encode(), r"valid YAML or JSON \(line 1\)"),
        (f"token: !!int {SECRET}".encode(), "valid YAML"),
        (f"token: !!bool {SECRET}".encode(), "valid YAML"),
        (f'{{"token": "{SECRET}'.encode(), "valid YAML"),
        (SECRET.encode(), "not a kubeconfig"),
        (SECRET.encode() + b"\xff", "not text"),
        (b"[" * 900, "nested too deeply"),
        (b"[" * 5000, "nested too deeply|valid YAML"),  # Newer parsers have a limit of their own.
        (b"", "no context is chosen"),
        (f"users: {SECRET}".encode(), "users .* must be a list"),
        (f"users: [{SECRET}]".encode(), "must be a mapping"),
        (b"users: [{name: u}, {name: u}]", "two users named 'u'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_broken_file_is_named_and_not_quoted(find, tmp_path, content, message):
    (path := tmp_path / "config").write_bytes(content)
    with pytest.raises(ConfigurationError, match=message) as caught:
        find(path)
    assert_names_the_file_and_keeps_the_secret(caught.value, path)


EXEC = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "sh"}


@pytest.mark.parametrize(
    ("user", "cluster", "message"),
    [
        ({"token": f"{SECRET}\nmore"}, {}, "one line of ASCII"),
        ({"token": 123}, {}, "a string in quotes"),
        ({"tokenFile": "absent"}, {}, "cannot read"),
        ({"as": "root", "token": SECRET}, {}, "impersonates"),
        ({"as-groups": ["admins"]}, {}, "impersonates"),
        ({"auth-provider": {"name": "gcp"}}, {}, "gke-gcloud-auth-plugin"),
        ({"client-certificate-data": encoded(CA)}, {}, "no key"),
        ({"client-certificate-data": encoded(CA), "client-key-data": SECRET}, {}, "base64"),
        ({"client-certificate-data": encoded(CA), "client-key-data": encoded(CA)}, {}, "as PEM"),
        ({"exec": EXEC | {"command": "absent", "installHint": "brew it"}}, {}, "'absent'.*brew it"),
        ({"exec": EXEC | {"apiVersion": "v1alpha1"}}, {}, "apiVersion"),
        ({"exec": EXEC | {"interactiveMode": "Always"}}, {}, "terminal"),
        ({"exec": EXEC | {"args": [1]}}, {}, "each item in args"),
        ({}, {"certificate-authority-data": encoded(b"text")}, "no valid certificate"),
        ({}, {"certificate-authority": "ca", "insecure-skip-tls-verify": True}, "remove one"),
        ({}, {"insecure-skip-tls-verify": "false"}, "true or false"),
        ({}, {"server": f"https://me:{SECRET}@k.test"}, "no user, password"),
        ({}, {"server": "k.test:6443"}, "must be a URL"),
        ({}, {"server": "https://k.test:port"}, "must be a URL"),
        ({}, {"proxy-url": f"socks5://me:{SECRET}@proxy.test"}, "SOCKS"),
    ],
)
async def test_a_wrong_field_is_explained(find, write_kubeconfig, user, cluster, message):
    path = write_kubeconfig(user, cluster)
    with pytest.raises(ConfigurationError, match=message) as caught:
        find(path)
    assert_names_the_file_and_keeps_the_secret(caught.value, path)


async def test_a_user_and_password_become_basic_authentication(find, write_kubeconfig):
    target = find(write_kubeconfig({"username": "me", "password": "pw"}))
    assert await authorization(target) == "Basic bWU6cHc="


async def test_no_token_is_sent_over_plain_http(find, write_kubeconfig):
    target = find(write_kubeconfig({"token": SECRET}, {"server": "http://127.0.0.1:8001/"}))
    assert (target.server, await authorization(target)) == ("http://127.0.0.1:8001", None)


async def test_no_repr_shows_a_secret(find, write_kubeconfig):
    target = find(write_kubeconfig({"token": SECRET}, {"proxy-url": f"http://a:{SECRET}@p.test"}))
    assert SECRET in target.proxy
    assert SECRET not in repr([target, vars(target.credentials)])


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("api.k.test", "", True),
        ("localhost", "", False),
        ("127.0.0.2", "", False),
        ("[::1]", "", False),
        ("api.k.test", "*", False),
        ("api.k.test", "other, K.test", False),
        ("api.k.test", ".k.test", False),
        ("api.k.test", "*.k.test", False),
        ("k.test", ".k.test", True),
        ("ok.test", "k.test", True),
        ("k.test:6443", "k.test:6443", False),
        ("k.test:6443", "k.test:443", True),
        ("192.0.2.7", "k.test,192.0.2.0/24", False),
        ("192.0.2.7", "192.0.2.128/25,2.7,::/0", True),
        ("192.0.2.7", "192.0.2.7:443", False),
        ("[2001:db8::1]", "2001:db8::/32", False),
        ("[2001:db8::1]", "[2001:db8::1]:443", False),
    ],
)
async def test_proxy_variables_apply(find, write_kubeconfig, monkeypatch, host, no_proxy, proxied):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    cluster = {"server": f"https://{host}", "insecure-skip-tls-verify": True}
    expected = "http://proxy.test:3128" if proxied else None
    assert find(write_kubeconfig({}, cluster)).proxy == expected


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_configuration_is_honoured_with_its_hook(find, is_async):
    def hook(configuration):
        configuration.api_key["BearerToken"] = "fresh"

    async def async_hook(configuration):
        hook(configuration)

    configuration = Configuration("https://k.test/", api_key_prefix={"BearerToken": "Bearer"})
    configuration.refresh_api_key_hook = async_hook if is_async else hook
    configuration.verify_ssl, configuration.tls_server_name = False, "inner"
    configuration.proxy, configuration.proxy_headers = "http://p.test", {"A": "b"}
    target = find(configuration=configuration)
    grant = await target.credentials.current()
    assert (target.server, target.tls_server_name) == ("https://k.test", "inner")
    assert (target.proxy, target.proxy_headers) == ("http://p.test", {"A": "b"})
    assert (grant.authorization, grant.tls.check_hostname) == ("Bearer fresh", False)


async def test_a_hook_that_raises_is_named_and_not_quoted(find, caplog):
    configuration = Configuration("https://k.test")
    configuration.refresh_api_key_hook = lambda _: {}[SECRET]
    with pytest.raises(BackendError, match="refresh_api_key_hook raised KeyError") as caught:
        await authorization(find(configuration=configuration))
    assert (caught.value.__context__, SECRET in caplog.text) == (None, False)


async def test_another_kind_of_configuration_is_refused(find):
    with pytest.raises(ConfigurationError, match=r"not builtins\.dict"):
        find(configuration={})


def test_locating_imports_no_http_client(write_kubeconfig):
    program = (
        "import sys; from aioleader._kube.auth.target import locate;"
        "locate(kubeconfig=sys.argv[1], context=None, configuration=None);"
        "print({'aiohttp', 'kubernetes_asyncio'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, os.fspath(write_kubeconfig())]
    assert subprocess.check_output(command, text=True) == "set()\n"
