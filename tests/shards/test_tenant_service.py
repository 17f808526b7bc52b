"""`tenant_service.py` as three uvicorn processes on a real API server."""

import signal
import sys
import time
from collections import defaultdict
from itertools import pairwise

import httpx
import pytest

from tests.support.paths import CHECKOUT, IMPORT_ROOT
from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until

WORKING = [f"tenant-{number}" for number in range(9)]


class Service:
    def __init__(self, spawn, kubeconfig):
        self._spawn = spawn
        self.env = {"KUBECONFIG": kubeconfig, "AIOLEADER_BACKEND": "kubernetes"}
        self.urls, self.everyone = {}, []

    def start(self, count):
        port = free_port()
        url, tenants = f"http://{HOST}:{port}", " ".join([*WORKING, "broken"])
        command = ["uvicorn", "tests.shards.tenant_service:app", "--host", HOST, "--port", port]
        env = self.env | {"TENANTS": tenants, "COUNT": count, "URL": url}
        process = self._spawn([sys.executable, "-m", *command], cwd=IMPORT_ROOT, env=env)
        process.wait_for("Uvicorn running", 90)
        self.urls[process] = url
        self.everyone.append(process)

    def stop_oldest(self, number):
        process = next(iter(self.urls))
        process.signal(number)
        process.wait(60)
        del self.urls[process]
        return process

    def roll_out(self, count):
        for _ in range(3):
            self.start(count)
            self.stop_oldest(signal.SIGTERM)

    def done(self, kind, since=0.0):
        """For each tenant, the (token, number, process) of each item or sync, in order."""
        done = defaultdict(list)
        for process in self.everyone:
            for line in process.find(f"^{kind} ", after=since):
                _, tenant, number, token = line.text.split()
                done[tenant].append((int(token), int(number), process))
        return {tenant: sorted(each, key=lambda it: it[:2]) for tenant, each in done.items()}

    def wait_until_all_work(self):
        """Each tenant's feed runs, and each replica's route reaches the term that runs it."""
        since = time.monotonic()

        def all_work():
            items = self.done("item", since)
            return set(items) == set(WORKING) and all(
                client.post(f"{url}/tenants/{tenant}/token").json() == items[tenant][-1][0]
                for tenant in WORKING
                for url in self.urls.values()
            )

        with httpx.Client(trust_env=False, timeout=30) as client:
            wait_until(all_work, 90)

    def status(self):
        return self._spawn([sys.executable, "-m", "aioleader", "status", "tenants"], env=self.env)


def test_the_service_has_fewer_than_forty_lines():
    assert len((CHECKOUT / "tests/shards/tenant_service.py").read_text().splitlines()) < 40


@pytest.mark.timeout(400)
def test_each_tenant_goes_on_through_a_rollout_a_kill_and_two_changes_of_count(spawn, kubeconfig):
    service = Service(spawn, kubeconfig)
    for _ in range(3):
        service.start(8)
    service.wait_until_all_work()
    service.roll_out(8)
    service.wait_until_all_work()
    killed = service.stop_oldest(signal.SIGKILL)
    service.start(8)
    service.wait_until_all_work()
    for count in 16, 5:
        service.roll_out(count)
        service.wait_until_all_work()

    def names_the_broken_tenant():
        status = service.status()
        return status.wait() == 0 and "has 1 failing: key 'broken'" in status.stdout and status

    assert "5 shards, 3 members" in wait_until(names_the_broken_tenant, 60).stdout
    for kind in "item", "sync":
        done = service.done(kind)
        assert set(done) >= set(WORKING)
        for tenant, each in done.items():
            for (_, before, process), (_, after, _) in pairwise(each):
                steps = {1, 0} if process is killed else {1}  # Only the kill may repeat one.
                assert after - before in steps, (kind, tenant, each)
