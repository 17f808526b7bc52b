"""A credential plugin runs only if the user's kuberc allows it, by the rules of kubectl 1.35."""

import json
import os
import shutil

import pytest

from aioleader import ConfigurationError
from aioleader._core.errors import BackendError

HEAD = "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\n"
DENY_ALL = f"{HEAD}credentialPluginPolicy: DenyAll\n"
FORBIDDEN = "credentialPluginPolicy in .*kuberc does not allow the credential plugin"


def allowlist(*entries):
    return f"{HEAD}credentialPluginPolicy: Allowlist\ncredentialPluginAllowlist: {list(entries)}\n"


@pytest.fixture
def kuberc(tmp_path):
    path = tmp_path / "home/.kube/kuberc"
    path.parent.mkdir(parents=True)
    return path


@pytest.fixture
def log_in(find, write_kubeconfig, write_plugin, monkeypatch, tmp_path, unused_authority):
    """`log_in(command)` gives the credentials of a user with that plugin, which is on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("SSL_CERT_FILE", str(unused_authority))  # The machine's are slow to load.
    user = write_plugin("""echo ran >> runs; echo '{"status": {"token": "abc"}}'""")

    def log_in(command="plugin"):
        return find(write_kubeconfig({"exec": user["exec"] | {"command": command}})).credentials

    return log_in


async def assert_runs(credentials):
    assert (await credentials.current()).authorization == "Bearer abc"


@pytest.mark.parametrize(
    "text",
    [
        "",
        f"{HEAD}aliases: [{{name: g, command: get}}]\n",
        f"{HEAD}credentialPluginPolicy: ''\n",
        f"---\n{HEAD}credentialPluginPolicy: AllowAll\n---\n",
        allowlist({"name": "not-installed"}, {"name": "plugin"}),
        allowlist({"command": "plugin"}),
    ],
)
async def test_a_plugin_that_is_allowed_runs(log_in, kuberc, text):
    kuberc.write_text(text)
    await assert_runs(log_in())


@pytest.mark.parametrize(
    "content",
    [
        DENY_ALL.encode(),
        DENY_ALL.replace("\n", "\r\n").encode("utf-8-sig"),
        DENY_ALL.encode("utf-16"),
        json.dumps({"kind": "Preference", "credentialPluginPolicy": "DenyAll"}).encode(),
        f"apiVersion: kubectl.config.k8s.io/v9\nkind: Preference\n---\n{DENY_ALL}".encode(),
        allowlist({"name": "sh"}).encode(),
        allowlist().encode(),
    ],
)
async def test_a_plugin_that_is_forbidden_is_refused_at_the_start(log_in, kuberc, content):
    kuberc.write_bytes(content)
    with pytest.raises(ConfigurationError, match=FORBIDDEN):
        log_in()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEAD}credentialPluginPolicy: denyall", "'denyall'; set it to AllowAll, DenyAll or"),
        (f"{HEAD}credentialPluginPolicy: [DenyAll]", "must be a string"),
        (f"{HEAD}credentialPluginAllowlist: [{{name: plugin}}]", "set credentialPluginPolicy to"),
        (f"{DENY_ALL}aliases: [", "not a kuberc in valid YAML"),
        (allowlist("plugin"), "must be a mapping"),
        (allowlist({"name": "plugin"}, {}), "must give one program"),
        (allowlist({"name": "plugin", "command": "sh"}), "must give one program"),
        (allowlist({"name": "./plugin"}), "must give one program"),
        ("---\n" * 250_000, "over 32 MiB in memory"),
    ],
    ids=lambda value: value[-30:],
)
async def test_a_kuberc_that_is_not_understood_allows_nothing(log_in, kuberc, text, message):
    kuberc.write_text(text)
    with pytest.raises(ConfigurationError, match=f"{message}.*KUBERC=off"):
        log_in()


async def test_the_allowlist_compares_paths_and_follows_no_link(log_in, kuberc, tmp_path):
    (tmp_path / "other/inner").mkdir(parents=True)
    shutil.copy(tmp_path / "plugin", tmp_path / "other/plugin")
    (tmp_path / "alias").symlink_to("plugin")
    (tmp_path / "link").symlink_to("other/inner")
    for listed in ("plugin", str(tmp_path / "plugin")):
        kuberc.write_text(allowlist({"name": listed}))
        for command in ("plugin", "./plugin", "other/../plugin", str(tmp_path / "plugin")):
            await assert_runs(log_in(command))
        for command in ("other/plugin", "alias", "link/../plugin"):
            with pytest.raises(ConfigurationError, match=FORBIDDEN):
                log_in(command)


@pytest.mark.parametrize(
    ("name", "value"), [("KUBERC", "off"), ("KUBERC", " off\n"), ("KUBECTL_KUBERC", "False\n")]
)
async def test_a_variable_turns_the_kuberc_off(log_in, kuberc, monkeypatch, name, value):
    kuberc.write_text(DENY_ALL)
    monkeypatch.setenv(name, value)
    await assert_runs(log_in())


async def test_the_kuberc_variable_names_another_file_which_must_exist(
    log_in, monkeypatch, tmp_path
):
    monkeypatch.setenv("KUBECTL_KUBERC", "0")  # Only the word false turns it off.
    monkeypatch.setenv("KUBERC", f"{tmp_path}/kuberc\n")
    with pytest.raises(ConfigurationError, match=r"cannot read .*kuberc: No such file"):
        log_in()
    (tmp_path / "kuberc").write_text(DENY_ALL)
    with pytest.raises(ConfigurationError, match=FORBIDDEN):
        log_in()


async def test_a_policy_that_is_set_after_the_start_stops_the_next_run(log_in, kuberc, tmp_path):
    credentials = log_in()
    kuberc.write_text(DENY_ALL)
    with pytest.raises(BackendError, match=FORBIDDEN):
        await credentials.current()
    assert not (tmp_path / "runs").exists()


async def test_a_user_with_no_plugin_needs_no_kuberc(find, write_kubeconfig, kuberc):
    kuberc.write_text("[")
    await assert_runs(find(write_kubeconfig({"token": "abc"})).credentials)
