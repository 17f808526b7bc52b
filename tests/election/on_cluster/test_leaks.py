"""A process holds no more after 200 terms than before them."""

import json
import sys

import pytest

from tests.support.paths import IMPORT_ROOT


@pytest.mark.parametrize("style", ["resigning", "reopening"])
def test_tasks_sockets_and_memory_are_flat_after_200_terms(spawn, kubeconfig, style):
    command = [sys.executable, "-W", "error", "-m", "tests.election.on_cluster.churn", style]
    process = spawn(command, env={"KUBECONFIG": kubeconfig}, cwd=IMPORT_ROOT)
    assert process.wait(timeout=150) == 0
    before, after = json.loads(process.stdout)

    assert after["terms"] == 200
    assert "Warning" not in process.stderr
    # A request, a connection or a worker thread may come and go; one for each term would show.
    for kind in ("tasks", "threads", "files"):
        assert after[kind] <= before[kind] + 5, kind
    assert after["blocks"] - before["blocks"] < 5 * 200
