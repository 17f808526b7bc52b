"""Ways to run the command line: as a process, or in this one where that shows as much."""

import sys

import attrs
import pytest

from aioleader._aio import log
from aioleader._cli import main
from tests.support.paths import IMPORT_ROOT

AIOLEADER = [sys.executable, "-m", "aioleader"]


@attrs.frozen
class Result:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def start(spawn):
    """`start(*arguments)` runs aioleader as a process."""
    return lambda *arguments, **options: spawn([*AIOLEADER, *arguments], cwd=IMPORT_ROOT, **options)


@pytest.fixture
def cli(monkeypatch, capsys):
    """`cli(*arguments)` runs aioleader here, which saves importing the Kubernetes client."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["aioleader", *map(str, arguments)])
        handlers, level = list(log.handlers), log.level
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as ended:
                main()
        finally:
            log.handlers[:] = handlers
            log.setLevel(level)
        return Result(ended.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setenv("AIOLEADER_BACKEND", "local")
