"""service.py as a Deployment, through two kills and a rollout, judged by what its pods print."""

import itertools
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.pods.deployment import Deployment
from tests.pods.pod import TIMEOUT
from tests.support.waiting import wait_until

SHARDS = [f"shard {number}" for number in range(12)]
SWEEP_PERIOD = 2
FEATURES = [["billing", "--fast-failover", "--events"], ["tenants", "--shards", "--fast-failover"]]


@dataclass
class Note:
    """A line of the service's output. `at` is a batch's offset, or the time of a slot."""

    work: str
    step: str
    token: int
    at: int
    time: float
    process: tuple[str, int]  # The pod's name, and its restarts so far.


class Service(Deployment):
    def __init__(self, node, namespace):
        super().__init__(node, namespace, "billing")
        self.killed = set()

    def notes(self, *works):
        """Return what all pods have noted about these works, in order of time."""
        found = [
            Note(**json.loads(line.text), process=(name, restarts))
            for name, pod in self.pods.items()
            for restarts, lines in enumerate(pod.main.runs())
            for line in lines
            if line.stream == "stdout"
        ]
        return sorted((note for note in found if note.work in works), key=lambda note: note.time)

    def wait_for(self, work, step):
        """Return the next such note."""
        now = time.monotonic()

        def later():
            return [note for note in self.notes(work) if note.step == step and note.time > now]

        return wait_until(later, TIMEOUT)[0]

    def wait_until_all_is_well(self):
        """Wait until three processes work on four shards each. Return those processes."""
        self.settle()
        now = time.monotonic()

        def balanced():
            owners = {note.work: note.process for note in self.notes(*SHARDS) if note.time > now}
            processes = list(owners.values())
            return [processes.count(each) for each in set(processes)] == [4, 4, 4] and processes

        processes = set(wait_until(balanced, TIMEOUT))
        self.wait_for("relay", "done")
        self.wait_for("sweep", "done")
        return processes

    def kill(self, process):
        self.killed.add(process)
        self.pods[process[0]].main.kill()

    def aioleader(self, *args):
        """Return what the command prints in one of the pods."""
        result = self._node.pods(self._namespace)[0].main.run("aioleader", *args)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture
def service(node, namespace):
    service = Service(node, namespace)
    for features in FEATURES:
        rbac = [sys.executable, "-m", "aioleader", "rbac", *features, "--namespace", namespace]
        roles = subprocess.check_output([*rbac, "--service-account", "billing"], text=True)
        service.kubectl("apply", "-f", "-", stdin=roles)
    service.kubectl("apply", "-f", "-", stdin=Path(__file__).with_name("service.yaml").read_text())
    return service


def check_one_at_a_time(notes):
    terms = [term for term, _ in itertools.groupby((note.token, note.process) for note in notes)]
    for (earlier, _), (later, _) in itertools.pairwise(terms):
        assert earlier < later, f"the terms of {notes[0].work} overlapped: {terms}"


def check_batches(notes, killed):
    """Each batch is begun and done in order. Only one that a kill interrupted may be begun
    again."""
    for last, note in itertools.pairwise(notes):
        if last.step == "done":
            allowed = [("begun", last.at + 1)]
        elif last.process in killed and note.process != last.process:
            allowed = [("begun", last.at), ("begun", last.at + 1)]  # Its save may have landed.
        else:
            allowed = [("done", last.at)]
        assert (note.step, note.at) in allowed, f"{note} follows {last}"


def check_slots(notes, killed):
    """Each slot is begun and done in order. Only a killed leader's last may be begun again."""
    for last, note in itertools.pairwise(notes):
        allowed = [("begun", last.at + SWEEP_PERIOD) if last.step == "done" else ("done", last.at)]
        if last.process in killed and note.process != last.process:
            allowed.append(("begun", last.at))  # Even a done one, if its record was not written.
        assert (note.step, note.at) in allowed, f"{note} follows {last}"


def test_no_work_is_doubled_or_lost_through_two_kills_and_a_rollout(service):
    service.wait_until_all_is_well()
    for features in FEATURES:
        service.aioleader("doctor", *features)

    service.kill(service.wait_for("sweep", "begun").process)  # The leader, in mid-run.
    processes = service.wait_until_all_is_well()

    leader = service.wait_for("relay", "done").process
    service.kill(min(processes - {leader}))
    processes = service.wait_until_all_is_well()
    assert service.wait_for("relay", "done").process == leader

    service.kubectl("rollout", "restart", "deployment/billing")
    assert service.wait_until_all_is_well().isdisjoint(processes)

    check_one_at_a_time(service.notes("relay", "sweep"))
    check_batches(service.notes("relay"), service.killed)
    check_slots(service.notes("sweep"), service.killed)
    for shard in SHARDS:
        check_one_at_a_time(service.notes(shard))
        check_batches(service.notes(shard), service.killed)

    state = json.loads(service.aioleader("state", "billing", "--output", "json"))
    assert "T03:30:00+0" in state["schedules"]["invoice"]["nextRun"]
    for pod in service.pods.values():
        # Nobody waited for an expiry: each stop released, and each kill was proven.
        lines = pod.main.find("WARNING|ERROR|Traceback|has stopped renewing")
        # After a kill, the retry of a sweep starts late, and so may rightly be logged as overlong.
        assert all("still running when its next slot falls due" in each.text for each in lines)
