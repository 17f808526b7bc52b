"""What all commands share: flags, help and errors."""

import errno
import importlib.metadata
import subprocess
import sys

import pytest

from aioleader._cli import cli as group
from aioleader._cli.options import parse_duration
from tests.support.paths import IMPORT_ROOT


def test_help_imports_no_kubernetes_client():
    command = [sys.executable, "-X", "importtime", "-m", "aioleader", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=IMPORT_ROOT, check=True)
    assert result.stdout.startswith("Usage: aioleader run [OPTIONS] NAME -- COMMAND")
    assert "aioleader._cli.doctor" in result.stderr
    for module in ("kubernetes_asyncio", "aiohttp", "aioleader._kube"):
        assert module not in result.stderr


@pytest.mark.parametrize("command", group.commands)
def test_each_command_has_help(cli, command):
    result = cli(command, "-h")
    assert result.status == 0
    assert result.stdout.startswith(f"Usage: aioleader {command}")


def test_the_version_is_the_packages(cli):
    assert cli("--version").stdout == f"aioleader {importlib.metadata.version('aioleader')}\n"


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("aioleader statu", "status"),
        ("aioleader run job --rej", "--rejoin"),
        ("aioleader -n shop status --wa", "--watch"),
    ],
)
def test_the_shell_completes_commands_and_flags(cli, monkeypatch, words, offered):
    assert "_AIOLEADER_COMPLETE=zsh_complete" in cli("completion", "zsh").stdout
    monkeypatch.setenv("_AIOLEADER_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", words)
    monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
    assert cli().stdout == f"plain,{offered}\n"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("15s", 15), ("15", 15), ("500ms", 0.5), ("1m30s", 90), ("1.5h", 5400), ("0.1m", 6)],
)
def test_durations_are_written_as_in_go(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("nonsense", 2, "No such command"),
        ("-n prod nonsense", 2, "No such command"),
        ("completion", 2, "bash, zsh, fish"),
        ("run job", 2, "after --"),
        ("run job echo -n hi", 2, "after --"),
        ("run job sh -c true", 2, "after --"),
        ("run -- true", 2, "Missing argument 'NAME'"),
        ("run job --bogus -- true", 2, "No such option"),
        ("run My_App -- true", 1, "such as 'my-app'"),
        ("run job --lease-duration soon -- true", 2, "like 15s"),
        ("run job --lease-duration -5s -- true", 2, "like 15s"),
        ("run job --lease-duration 5s --renew-deadline 5s -- true", 1, "raise --lease-duration"),
        pytest.param(f"run job --lease-duration {'1' * 9999}x -- true", 2, "at most", id="long"),
        ("run job --identity= -- true", 1, "--identity"),
        ("status -n prod", 1, "pass --kubeconfig"),
        ("status --context prod", 1, "found no kubeconfig"),
        ("status --context=", 2, "is empty"),
        ("status -n Prod", 1, "not a valid namespace"),
        ("status --backend local --context prod", 2, "drop them, or --backend"),
        ("status --backend standalone", 1, "keeps no Leases"),
        ("resign job", 1, "no Lease 'job'"),
        ("demo --backend standalone", 2, "elects nobody"),
        ("rbac job", 2, "--namespace"),
        ("rbac -n ns --service-account sa", 2, "Give the NAME"),
        ("rbac job -n ns --service-account a:b:c", 1, "not a valid namespace"),
    ],
)
def test_an_error_is_a_line_or_two_with_its_remedy(cli, local, arguments, status, words):
    result = cli(*arguments.split())
    assert (result.status, result.stdout) == (status, "")
    assert result.stderr.startswith("error: ")
    assert words in result.stderr
    assert len(result.stderr.splitlines()) <= 2


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [(["job", "--identity", "a" * 5000], "or leave it out"), (["a" * 5000], "use 1 to 253")],
    ids=["identity", "name"],
)
def test_a_huge_value_does_not_push_the_remedy_out_of_its_error(cli, local, arguments, remedy):
    assert remedy in cli("run", *arguments, "--", "true").stderr


def test_padding_does_not_lift_the_limit_on_an_identity(cli, local):
    result = cli("run", "job", "--identity", "a" + " " * 1024, "--", "true")
    assert "cannot name a holder" in result.stderr


def test_a_users_own_text_is_not_taken_for_an_option(cli):
    result = cli("status", "--kubeconfig", "/no/my retry_period context=")
    assert "/no/my retry_period context=" in result.stderr


@pytest.mark.parametrize("flags", ["-n shop --backend=local", "--backend local -nshop"])
def test_shared_flags_may_come_before_the_command(cli, flags):
    result = cli(*flags.split(), "status")
    assert result.status == 0
    assert result.stderr.startswith("No Leases in namespace shop of ")
    assert cli(*flags.split(), "--help") == cli("--help")


def test_a_full_disk_is_not_called_a_bug(cli, monkeypatch):
    def write(value):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("aioleader._cli.status.command.show_json", write)
    result = cli("status", "--backend=local", "-o", "json")
    assert result.status == 1
    assert "No space left" in result.stderr
    assert "bug" not in result.stderr


def test_no_other_error_of_the_system_is_called_a_bug(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    result = cli("demo")
    assert result.status == 1
    assert str(tmp_path / "missing") in result.stderr
    assert "bug" not in result.stderr


def test_no_error_injects_terminal_codes(cli):
    result = cli("status", "--kubeconfig", "/no\x1b[2J\x07where")
    assert r"/no\x1b[2J\x07where" in result.stderr
    assert result.stderr.rstrip("\n").isprintable()


def test_a_bug_shows_no_traceback(cli, local, monkeypatch):
    monkeypatch.setattr("aioleader._cli.status.command.open_store", lambda *_: 1 / 0)
    result = cli("status")
    assert result.status == 1
    assert result.stderr.startswith("error: unexpected ZeroDivisionError")
