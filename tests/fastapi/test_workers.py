"""Servers with several workers, on a real API server."""

import os
import re
import signal
import sys
from datetime import UTC, datetime

import httpx
import pytest

from tests.support.paths import IMPORT_ROOT
from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until

SERVERS = {
    "uvicorn": "--workers 3 --host {host} --port {port}",
    "gunicorn": "--workers 3 --bind {host}:{port} --timeout 120 --preload"
    " --worker-class uvicorn.workers.UvicornWorker",
}


@pytest.mark.parametrize("server", SERVERS)
def test_three_workers_run_one_job_which_moves_on_sigterm(
    server, spawn, cluster, namespace, kubeconfig, tmp_path
):
    port = free_port()
    options = SERVERS[server].format(host=HOST, port=port).split()
    service = spawn(
        [sys.executable, "-m", server, "tests.fastapi.app:app", *options],
        cwd=IMPORT_ROOT,
        env={
            "KUBECONFIG": kubeconfig,
            "AIOLEADER_BACKEND": "kubernetes",
            "PROMETHEUS_MULTIPROC_DIR": tmp_path,
        },
    )

    def jobs():
        return [line.text.split()[1:] for line in service.find("^job ")]

    def identities():
        return {line.text.split()[2] for line in service.find("^joined")}

    def metrics():
        return httpx.get(f"http://{HOST}:{port}/metrics/", trust_env=False, timeout=30).text

    wait_until(lambda: len(identities()) == 3, 100)
    [[_, first]] = wait_until(jobs)
    assert 'leader_election_master_status{name="web"} 1.0' in metrics()

    os.kill(int(first), signal.SIGTERM)
    wait_until(lambda: len(jobs()) == 3)
    second = jobs()[2][1]
    assert jobs() == [["began", first], ["ended", first], ["began", second]]
    assert second != first
    assert 'leader_election_master_status{name="web"} 1.0' in metrics()
    assert 'aioleader_terms_begun_total{name="web"} 2.0' in metrics()
    assert 'aioleader_job_failures_total{job_name="job",name="web"} 0.0' in metrics()
    new_year = datetime(datetime.now(UTC).year + 1, 1, 1, tzinfo=UTC).timestamp()
    next_runs = re.findall(r"(?m)^aioleader_schedule_next_run\S+ (\S+)", metrics())
    assert [float(each) for each in next_runs] == [new_year]  # Not one for each worker, nor a sum.

    wait_until(lambda: len(identities()) == 4, 60)  # A worker that is starting may miss a signal.
    service.signal(signal.SIGTERM)
    service.wait(60)
    began, ended = jobs()[::2], jobs()[1::2]
    assert [["ended", pid] for _, pid in began] == ended
    assert cluster.holder(namespace, "web") is None
