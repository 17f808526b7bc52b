"""The guide's manifest, with only its image changed, on a real kubelet."""

import itertools
import json
import re

import pytest
import yaml

from tests.pods import image
from tests.pods.deployment import Deployment
from tests.pods.pod import TIMEOUT
from tests.support.manual import examples
from tests.support.waiting import wait_until

TICK = r"^tick, with token (\d+)"


class Ticker(Deployment):
    """The guide's Deployment."""

    def __init__(self, node, namespace):
        super().__init__(node, namespace, "ticker")
        self.leases = node.cluster.watch(
            f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        )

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
    objects = list(yaml.safe_load_all(examples("docs/guide/deploy.md", "yaml")[0].code))
    (deployment,) = [each for each in objects if each["kind"] == "Deployment"]
    command = re.search(r"(?m)^CMD (.*)", examples("docs/guide/deploy.md", "dockerfile")[0].code)[1]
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
