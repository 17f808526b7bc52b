"""examples/tenants on real pods, from its own manifest."""

import json
import time

import pytest
import yaml

from tests.example import tenants
from tests.example.tenants import TENANTS
from tests.pods import image
from tests.pods.deployment import Deployment
from tests.pods.pod import TIMEOUT
from tests.support.certificates import SERVICE_ADDRESS
from tests.support.ports import HOST
from tests.support.waiting import wait_until

SEND = """
import sys, urllib.request
for path in sys.argv[2:]:
    request = urllib.request.Request(f"http://127.0.0.1:8000{path}", method=sys.argv[1])
    print(urllib.request.urlopen(request).read().decode())
"""


class Example(Deployment):
    def running(self):
        return self._node.pods(self._namespace)

    def outputs(self, since=0.0):
        """Return the lines of each process, by its pod's name and its restarts so far."""
        return {
            (name, restarts): [line for line in lines if line.time > since]
            for name, pod in self.pods.items()
            for restarts, lines in enumerate(pod.main.runs())
        }

    def wait_until_all_work(self):
        """Each tenant's feed runs, and each pod's route reaches the term that runs it."""
        self.settle()
        since = time.monotonic()

        def all_work():
            stored = tenants.stored(self.outputs(since))
            return set(stored) == set(TENANTS) and all(
                tokens_through(pod) == [stored[tenant][-1].token for tenant in TENANTS]
                for pod in self.running()
            )

        wait_until(all_work, TIMEOUT)


def send(pod, method, paths):
    """Send requests to a pod's own server. Return the bodies, or None if one fails."""
    result = pod.main.run("python", "-c", SEND, method, *paths)
    return None if result.returncode else result.stdout.splitlines()


def tokens_through(pod):
    bodies = send(pod, "GET", [f"/tenants/{tenant}/live" for tenant in TENANTS])
    return [json.loads(body)["token"] for body in bodies or ()]


@pytest.fixture
def example(postgres, node, namespace):
    objects = tenants.manifest_objects(namespace)
    (deployment,) = [each for each in objects if each["kind"] == "Deployment"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container["image"] = image.NAME
    container["env"].append({"name": "SYNC_SECONDS", "value": "5"})  # So that the test sees some.
    node.relay("database", postgres.server.port)  # boot.sh leads port 5432 there.
    url = postgres.url(5432).replace(HOST, SERVICE_ADDRESS)
    example = Example(node, namespace, "tenants")
    example.kubectl("create", "secret", "generic", "tenants-database", f"--from-literal=url={url}")
    example.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))
    example.settle()
    return example


def test_the_example_loses_and_repeats_nothing_through_a_kill_and_a_rollout(example):
    pod = example.running()[0]
    wait_until(lambda: send(pod, "PUT", [f"/tenants/{tenant}" for tenant in TENANTS]), TIMEOUT)
    example.wait_until_all_work()
    (exported,) = send(pod, "POST", [f"/exports/{TENANTS[0]}"])
    assert json.loads(exported)[0] == 1

    killed = name, restarts = tenants.stored(example.outputs())[TENANTS[0]][-1].process
    example.pods[name].main.kill()
    wait_until(lambda: example.pods[name].main.status()["restartCount"] > restarts, TIMEOUT)
    example.wait_until_all_work()

    before_rollout = set(example.pods)
    example.kubectl("rollout", "restart", "deployment/tenants")
    example.wait_until_all_work()
    assert before_rollout.isdisjoint(pod.name for pod in example.running())

    tenants.check_nothing_is_lost_or_repeated(example.outputs(), killed)
    lines = [line.text for pod in example.pods.values() for line in pod.main.find()]
    assert len([line for line in lines if "applied migration" in line]) == 2
    assert [line for line in lines if "ERROR" in line or "Traceback" in line] == []
