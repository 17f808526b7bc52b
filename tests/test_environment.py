"""White space around the value of an environment variable never changes the result.

tests/kube/auth/test_white_space.py has the variables that lead to a cluster.
"""

import ast
import asyncio
import sys
import tempfile
from pathlib import Path

import pytest

from aioleader import ConfigurationError, Election, leader
from aioleader._cli.output import styled
from aioleader._environment import temporary_directory
from aioleader.backends import LocalBackend, StandaloneBackend
from aioleader.backends._choice import choose_backend
from tests.support.paths import CHECKOUT, IMPORT_ROOT

# These read variables as they are, by themselves or through the arguments of these names.
RAW_READERS = {
    *("environ", "environb", "getenv", "getenvb", "expanduser", "expandvars", "home", "which"),
    *("get_exec_path", "gettempdir", "getproxies", "proxy_bypass", "load_default_certs"),
    *("set_default_verify_paths", "envvar", "auto_envvar_prefix", "raw_variable"),
}
ALLOWED = {
    "_cli/run/guard.py": {"environ"},  # It only sets a variable.
    "_kube/auth/home.py": {"environ", "home"},  # It imitates what kubernetes_asyncio does.
    "_kube/auth/target.py": {"raw_variable"},  # It finds an earlier version's cluster.
    "_kube/auth/tls.py": {"load_default_certs"},  # It then loads the trimmed paths too.
    "backends/_postgres/settings.py": {"envvar", "raw_variable"},  # It trims libpq's variables.
    "backends/_local/__init__.py": {"expanduser", "raw_variable"},  # For an older version's file.
    "prometheus/_dead_workers.py": {"raw_variable"},  # It looks where prometheus_client writes.
}


def raw_readers_in(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.keyword(arg=name):
                names.add(name)
    return names & RAW_READERS


def test_the_package_reads_variables_only_through_one_module():
    package = CHECKOUT / "aioleader"
    found = {
        path.relative_to(package).as_posix(): readers
        for path in package.rglob("*.py")
        if path.name != "_environment.py" and (readers := raw_readers_in(path.read_text()))
    }
    assert found == ALLOWED, "Use the functions of aioleader/_environment.py."


@pytest.fixture(params=["{}\n", " \t{} \r\n"])
def pad(request):
    return request.param.format


def test_white_space_in_a_variable_does_not_change_the_backend(monkeypatch, pad):
    for name in ("AIOLEADER_BACKEND", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "DYNO"):
        monkeypatch.setenv(name, pad(""))
    assert choose_backend(None).is_fallback
    monkeypatch.setenv("AIOLEADER_BACKEND", pad("standalone"))
    assert type(choose_backend(None).backend) is StandaloneBackend


def test_the_identity_starts_with_the_pods_name(monkeypatch, pad):
    monkeypatch.setenv("POD_NAME", pad("web-0"))
    assert Election("work").identity.startswith("web-0_")


def test_colour_is_turned_off_by_the_same_values(monkeypatch, pad):
    monkeypatch.setenv("NO_COLOR", pad(""))
    monkeypatch.setenv("TERM", pad("xterm"))
    assert styled("text", "red") != "text"
    monkeypatch.setenv("TERM", pad("dumb"))
    assert styled("text", "red") == "text"


def test_temporary_files_go_to_the_same_directory(monkeypatch, pad, tmp_path):
    monkeypatch.setenv("TMPDIR", pad(tmp_path))
    assert Path(tempfile.mkdtemp(dir=temporary_directory())).parent == tmp_path
    monkeypatch.setenv("TMPDIR", pad(tmp_path / "absent"))
    assert temporary_directory() is None


def test_run_finds_its_command_on_the_path(spawn, tmp_path):
    (tmp_path / "greet").write_text("#!/bin/sh\necho hello\n")
    (tmp_path / "greet").chmod(0o755)
    command = [sys.executable, "-m", "aioleader", "run", "work", "--", "greet"]
    process = spawn(command, env={"PATH": f"{tmp_path}\n"}, cwd=IMPORT_ROOT)
    assert (process.wait(90), process.stdout) == (0, "hello\n")


@pytest.fixture(params=["AIOLEADER_LOCAL_PATH", "HOME", "path="])
def backend_at(request, monkeypatch):
    """`backend_at(text)` is a local backend whose file this text decides, in one of three ways."""

    def make(text):
        if request.param == "path=":
            return LocalBackend(text)
        monkeypatch.delenv("AIOLEADER_LOCAL_PATH", raising=False)
        monkeypatch.setenv(request.param, text)
        return LocalBackend()

    make.file_under = ".local/state/aioleader/leases.sqlite3" if request.param == "HOME" else ""
    return make


async def assert_is_held(backend):
    async def contend():
        async with leader("work", backend=backend, acquire_timeout=0):
            pytest.fail("both lead")

    with pytest.raises(TimeoutError):
        await asyncio.create_task(contend())  # In one task, the blocks would count as nested.


async def test_two_candidates_share_the_local_file(backend_at, pad, tmp_path):
    async with leader("work", backend=backend_at(str(tmp_path / "leases"))):
        await assert_is_held(backend_at(pad(tmp_path / "leases")))
    assert [path.name for path in tmp_path.iterdir()] == ["leases"]


async def test_the_file_of_an_earlier_version_keeps_its_leader_and_checkpoints(
    backend_at, tmp_path
):
    clean = str(tmp_path / "leases")
    earlier = Path(f"{clean}\n", backend_at.file_under)
    earlier.parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "way in").symlink_to(earlier)  # Today's code would trim the name itself.
    async with leader("work", backend=LocalBackend(tmp_path / "way in")) as term:
        await term.save("cursor", 7)
        await assert_is_held(backend_at(f"{clean}\n"))
    async with leader("work", backend=backend_at(clean)) as term:
        assert await term.load("cursor") == 7


async def test_two_files_that_differ_only_in_white_space_are_refused(monkeypatch, tmp_path):
    for name in ("leases", "leases\n"):
        (tmp_path / name).write_text(name)
    monkeypatch.setenv("AIOLEADER_LOCAL_PATH", f"{tmp_path}/leases\n")
    with pytest.raises(ConfigurationError, match=r"leases\\n', and .* could lead on both"):
        async with leader("work"):
            pytest.fail("entered")
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["leases", "leases\n"]


@pytest.mark.parametrize("value", ["leases", "./leases", "$HOME/leases", '"/data/leases"'])
async def test_a_local_path_that_depends_on_the_working_directory_is_refused(
    monkeypatch, tmp_path, value
):
    """The last two are what an env file gives, since no shell reads it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIOLEADER_LOCAL_PATH", value)
    with pytest.raises(ConfigurationError, match=r"relative path.*set it to an absolute"):
        async with leader("work"):
            pytest.fail("entered")
    assert not any(tmp_path.iterdir())
