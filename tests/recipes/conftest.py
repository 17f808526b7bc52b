import sys

import pytest

from tests.support.loops import pytest_asyncio_loop_factories
from tests.support.manual import recipes

__all__ = ["pytest_asyncio_loop_factories"]


@pytest.fixture
def folder(tmp_path):
    """A folder with each recipe's file, as the manual prints it."""
    for name, code in recipes().items():
        (tmp_path / name).write_text(code)
    return tmp_path


@pytest.fixture
def python(spawn, folder):
    """`python(*arguments, **env)` runs in that folder, by default on the local backend."""

    def start(*arguments, **env):
        env = {"AIOLEADER_BACKEND": "local", **env}
        return spawn([sys.executable, *arguments], cwd=folder, env=env)

    return start
