"""The tutorial's manifest, with only its image changed, on a real kubelet."""

import itertools
import json
import re

import pytest
import yaml

from tests.pods import image
from tests.pods.pod import TIMEOUT
from tests.support.manual import examples
from tests.support.waiting import wait_until

TICK = r"^tick, with token (\d+)"


class Ticker:
    """The tutorial's Deployment, and every pod that it has had."""

    def __init__(self, node, namespace):
        self._node, self._namespace = node, namespace
        self.pods = {}
        self.leases = node.cluster.watch(
            f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        )

    def kubectl(self, *args, stdin=None):
        return self._node.cluster.kubectl("--namespace", self._namespace, *args, stdin=stdin)

    def settle(self):
        """Wait until three pods of the latest template are ready, and no other is left."""

        def settled():
            pods = self._node.pods(self._namespace)
            self.pods |= {pod.name: pod for pod in pods}
            path = f"/apis/apps/v1/namespaces/{self._namespace}/deployments/ticker"
            deployment = self._node.cluster.get(path)
            status = deployment["status"]
            counts = {len(pods), status.get("updatedReplicas"), status.get("readyReplicas")}
            current = status.get("observedGeneration") == deployment["metadata"]["generation"]
            return current and counts == {3}

        wait_until(settled, 3 * TIMEOUT)

    def leader(self):
        """Return the one pod that the Service selects, once it is seen to work."""
        selector = "app=ticker,leader=true"
        (pod,) = wait_until(lambda: self._node.pods(self._namespace, selector), TIMEOUT)
        pod.main.wait_for(TICK)
        assert self._node.cluster.holder(self._namespace, "ticker").startswith(pod.name)
        return pod

    def terms(self):
        """Return (token, pod) for each unbroken run of ticks, in order of time."""
        ticks = sorted(
            (line.time, int(re.match(TICK, line.text)[1]), name)
            for name, pod in self.pods.items()
            for line in pod.main.find(TICK)
        )
        return [term for term, _ in itertools.groupby(tick[1:] for tick in ticks)]

    def holders(self):
        """Return each holder that the Lease has had in turn, with "" for a release."""
        leases = (json.loads(line)["object"] for line in self.leases.stdout.splitlines())
        return [
            key for key, _ in itertools.groupby(each["spec"]["holderIdentity"] for each in leases)
        ]


@pytest.fixture
def ticker(node, namespace):
    objects = list(yaml.safe_load_all(examples("docs/tutorial.md", "yaml")[0].code))
    (deployment,) = [each for each in objects if each["kind"] == "Deployment"]
    command = re.search(r"(?m)^CMD (.*)", examples("docs/tutorial.md", "dockerfile")[0].code)[1]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container.update(image=image.NAME, args=json.loads(command))
    ticker = Ticker(node, namespace)
    with ticker.leases:
        ticker.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))
        ticker.settle()
        yield ticker


def test_the_deployment_works_through_a_deletion_and_a_rollout(ticker):
    first = ticker.leader()
    doctor = first.main.run("aioleader", "doctor", "ticker", "--events", "--pod-label")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr

    ticker.kubectl("delete", "pod", "-l", "app=ticker,leader=true")
    ticker.settle()
    second = ticker.leader()
    assert [name for _, name in ticker.terms()] == [first.name, second.name]

    before_rollout = set(ticker.pods)
    ticker.kubectl("rollout", "restart", "deployment/ticker")
    ticker.settle()
    last = ticker.leader()
    assert last.name not in before_rollout

    tokens, names = zip(*ticker.terms(), strict=True)
    assert list(tokens) == sorted(set(tokens)), f"terms overlapped: {ticker.terms()}"
    assert names[-1] == last.name
    assert set(ticker.holders()[1::2]) == {""}, "a leader left its Lease to expire"
    for pod in ticker.pods.values():
        assert not pod.main.find("WARNING|ERROR|Traceback")
