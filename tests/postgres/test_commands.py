"""The command line's tests that take processes and time, with PostgreSQL for the local file."""

import re
import signal

import pytest

from tests.cli import test_run
from tests.cli.conftest import cli, start
from tests.cli.test_run import run, successor

__all__ = ["cli", "run", "start", "successor"]

# The others need Kubernetes, or look at the local file itself.
_NOT_PORTABLE = re.compile("cut_off|pid_1|lasting_refusal|refused_before_campaigning")
globals().update(
    (name, test)
    for name, test in vars(test_run).items()
    if name.startswith("test_") and not _NOT_PORTABLE.search(name)
)


@pytest.fixture(autouse=True)
def on_postgres(postgres, monkeypatch):
    monkeypatch.setenv("AIOLEADER_BACKEND", postgres.url())
    monkeypatch.setattr(
        test_run, "delete_local_lease", lambda: postgres.sql("DELETE FROM aioleader.leases")
    )


def test_status_watches_a_holder_come_and_go(start, cli):
    assert "No Leases in" in cli("status").stderr
    watch = start("status", "--watch")
    holder = start("run", "job", "--identity=me", "--", "sleep", "600")
    watch.wait_for("job +held +me")
    assert cli("status", "--backend=postgres", "-n", "elsewhere").stdout == ""
    holder.signal(signal.SIGTERM)
    watch.wait_for("job +released")


@pytest.mark.parametrize("flags", [[], ["--shards"]], ids=["election", "shards"])
def test_the_demo_runs_and_leaves_no_lease(postgres, start, flags):
    demo = start("demo", *flags, "--backend", postgres.url())
    assert (demo.wait(180), demo.stderr) == (0, "")
    assert demo.find("SIGKILL")
    assert postgres.sql("SELECT name FROM aioleader.leases") == []
