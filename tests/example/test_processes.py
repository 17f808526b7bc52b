"""examples/tenants as uvicorn processes: on Kubernetes with its manifest's rights, and on
PostgreSQL."""

import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from click.testing import CliRunner

from aioleader._cli.rbac import rbac_command
from tests.example import tenants
from tests.example.tenants import TENANTS
from tests.support.cluster import account_user
from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until


class Service:
    def __init__(self, spawn, client, database):
        self._spawn, self._client, self.database = spawn, client, database
        self.env = {"DATABASE_URL": database.url(), "LEASE_SECONDS": 9, "SYNC_SECONDS": 4}
        self.urls, self.everyone = {}, []

    def start(self, count, replicas=1):
        for port in [free_port() for _ in range(replicas)]:
            command = [sys.executable, "-m", "uvicorn", "main:app", "--host", HOST, "--port", port]
            env = self.env | {"SHARD_COUNT": count, "ADDRESS": f"http://{HOST}:{port}"}
            self.everyone.append(self._spawn(command, cwd=tenants.FOLDER, env=env))
            self.urls[self.everyone[-1]] = env["ADDRESS"]
        for process in self.urls:
            process.wait_for("Uvicorn running", 90)

    def add_tenants(self, names):
        url = next(iter(self.urls.values()))
        for name in names:
            wait_until(lambda name=name: self._client.put(f"{url}/tenants/{name}").is_success, 90)

    def stop_oldest(self, number):
        process = next(iter(self.urls))
        process.signal(number)
        process.wait(60)
        del self.urls[process]
        return process

    def roll_out(self, count):
        for _ in range(len(self.urls)):
            self.start(count)
            self.stop_oldest(signal.SIGTERM)

    def outputs(self, since=0.0):
        return {process: process.find("", after=since) for process in self.everyone}

    def wait_until_all_work(self):
        """Each tenant's feed runs, and each replica's route reaches the term that runs it."""
        since = time.monotonic()

        def all_work():
            stored = tenants.stored(self.outputs(since))
            return set(stored) == set(TENANTS) and all(
                self._client.get(f"{url}/tenants/{tenant}/live").json().get("token")
                == stored[tenant][-1].token
                for tenant in TENANTS
                for url in self.urls.values()
            )

        wait_until(all_work, 90)

    def check_exports_take_turns(self):
        urls = [f"{url}/exports/{TENANTS[0]}" for url in self.urls.values()]
        with ThreadPoolExecutor() as pool:
            responses = list(pool.map(self._client.post, urls))
        events = sorted(event for each in responses for event in each.raise_for_status().json())
        assert events == list(range(1, events[-1] + 1))

    def check_history(self, killed=None):
        wait_until(lambda: set(tenants.synced(self.outputs())) >= set(TENANTS), 60)
        tenants.check_nothing_is_lost_or_repeated(self.outputs(), killed)
        assert len([line for each in self.everyone for line in each.find("applied migration")]) == 2

    def status(self):
        return self._spawn([sys.executable, "-m", "aioleader", "status", "tenants"], env=self.env)


@pytest.fixture
def service(postgres, spawn):
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield Service(spawn, client, postgres)


@pytest.fixture
def manifests_kubeconfig(cluster, namespace, tmp_path):
    """Apply the manifest, and return a kubeconfig of the account that its pods would have."""
    objects = tenants.manifest_objects(namespace)
    cluster.kubectl("apply", "--validate=strict", "-f", "-", stdin=yaml.safe_dump_all(objects))
    (deployment,) = [each for each in objects if each["kind"] == "Deployment"]
    account = deployment["spec"]["template"]["spec"]["serviceAccountName"]
    rules = [rule for each in objects for rule in each.get("rules", ())]
    cluster.wait_for_rights(account_user(namespace, account), rules, namespace)
    token = cluster.token(namespace, account)
    return cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)


def test_the_manifests_roles_are_what_its_rbac_command_prints():
    before, command, roles = re.split(r"(?m)^# aioleader rbac (.*)\n", tenants.MANIFEST)
    assert roles == CliRunner().invoke(rbac_command, command).output
    assert "Role" not in {each["kind"] for each in yaml.safe_load_all(before)}


@pytest.mark.timeout(400)
def test_on_kubernetes_each_tenant_goes_on_through_a_rollout_a_kill_and_two_changes_of_count(
    service, manifests_kubeconfig, cluster, namespace
):
    service.env |= {"AIOLEADER_BACKEND": "kubernetes", "KUBECONFIG": manifests_kubeconfig}
    service.start(8, replicas=3)
    service.database.sql("ALTER TABLE events ADD CHECK (tenant <> 'broken')")
    service.add_tenants([*TENANTS, "broken"])
    service.wait_until_all_work()
    service.check_exports_take_turns()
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
    service.check_history(killed)
    assert cluster.holder(namespace, "billing")
    requests = cluster.requests(account_user(namespace, "tenants"))
    assert requests
    assert [request for request in requests if request.status == 403] == []


def test_on_postgresql_each_tenant_goes_on_when_a_replica_stops(service):
    service.env |= {"AIOLEADER_BACKEND": service.database.url()}
    service.start(8, replicas=2)
    service.add_tenants(TENANTS)
    service.wait_until_all_work()
    service.check_exports_take_turns()
    service.stop_oldest(signal.SIGTERM)
    service.wait_until_all_work()
    service.check_history()
