"""An install into an empty environment, away from the checkout."""

import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest

from tests.cli.timeline import assert_whole_story
from tests.support.paths import CHECKOUT

pytestmark = pytest.mark.timeout(400)

PIP = [sys.executable, "-m", "pip"]


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """In place of the suite's own: pip needs the user's settings, and the demo reads none."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def sources(tmp_path):
    """A copy of the checkout as it is now, whether or not that is committed."""
    by_name = shutil.ignore_patterns(".*", "__pycache__", "site", "dist")

    def ignored(folder, names):
        # Environments and temporary folders may lie anywhere in the checkout, under any name.
        paths = (Path(folder, name) for name in names)
        return by_name(folder, names) | {
            path.name
            for path in paths
            if (path / "pyvenv.cfg").exists() or path in tmp_path.parents
        }

    return shutil.copytree(CHECKOUT, tmp_path / "sources", ignore=ignored)


def call(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_an_install_from_a_git_url_has_only_the_package_and_runs_the_demo(
    sources, tmp_path, monkeypatch
):
    """pip builds the wheel on the way. nox runs all the other tests on an installed wheel too."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", "init", cwd=sources)
    call("git", "add", ".", cwd=sources)
    call("git", *author, "commit", "--message", "Everything", cwd=sources)
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    url = f"git+{sources.as_uri()}"
    call(*PIP, "--python", folder / "bin/python", "install", "--no-compile", url)
    shutil.rmtree(sources)

    (record,) = folder.glob("lib/*/site-packages/aioleader-*.dist-info")
    files = {str(file) for file in metadata.Distribution.at(record).files}
    assert "aioleader/py.typed" in files
    assert {file for file in files if not file.startswith("aioleader")} == {
        "../../../bin/aioleader"
    }

    demo = call(folder / "bin/aioleader", "demo", cwd=folder)
    assert_whole_story(demo.stdout)
    assert demo.stderr == ""
