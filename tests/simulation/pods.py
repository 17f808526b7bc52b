"""Pods, what their kubelet reports of them, and a replica's watches on them."""

from functools import partial

from aioleader._core import proofs
from aioleader._core.record import ProcessId
from tests.simulation.judge import Violation
from tests.simulation.moments import Moment

RELIST = 1.0  # The kubelet looks at its containers once in so many seconds.
PROMPT = 0.4  # For a few round trips, after the longest pause of one that keeps losing races.
EXITS = [("Error", 137), ("OOMKilled", 137), ("Completed", 0)]


class Pod:
    """It has one container that campaigns, which is started again after each exit.

    With `leak`, a process can outlive that container: it names the field of the pod's spec that
    allows this, or is `ephemeral`.
    """

    def __init__(self, world, name, leak=None):
        self.name, self.leak = name, leak
        self.process = None
        self.reports = []  # All that the API server has shown.
        self.shown_dead = []  # The processes whose death the latest of them truly proves.
        self.watchers = []
        self.stalled_until = 0.0
        self._world = world
        self._message = ""  # The termination log of the present container.
        self._state = self._last_state = ({}, None)  # Each with the process that it proves dead.
        self._sidecar, self._extras = {}, {}
        self._restarts = -1
        world.pods[name] = self

    def start(self, process, fast_failover=True):
        self.process, process.pod, self._message = process, self, "bye\n"
        if fast_failover:
            mark = f"{proofs.NONCE_PREFIX}{self._world.random.getrandbits(128):032x}"
            self._message += mark + "\n"
            process.use_fast_failover(ProcessId(proofs.hash_of(mark), self.name), PodWatches)
        self._restarts += 1
        self._last_state, self._state = self._state, ({"running": {}}, None)
        self._relist()
        self._expect_takeover()

    def on_exit(self, process):
        if process is self.process:
            proves = process.process_id and not self.leak
            self.end_container(*self._world.random.choice(EXITS))
            self._state = (self._state[0], process if proves else None)

    # Reports that prove nothing, as the process lives on.

    def end_container(self, reason, code):
        ended = {"reason": reason, "exitCode": code, "message": self._message}
        self._state = ({"terminated": ended}, None)
        self._relist()

    def end_sidecar(self, message):
        self._sidecar = {"terminated": {"reason": "Error", "exitCode": 1, "message": message}}
        self._relist()

    def fail(self):
        """As when its node is given up for lost."""
        self._extras = {"phase": "Failed", "conditions": [{"type": "Ready", "status": "False"}]}
        self._restarts += 1
        self._state = ({"terminated": {"reason": "ContainerStatusUnknown", "exitCode": 137}}, None)
        self._publish()

    def delete_by_force(self):
        """A pod of the same name may follow, which knows nothing of this one."""
        self._publish(deletionTimestamp="2027-01-15T08:00:00Z")
        self.process, self._restarts, self._sidecar, self._extras = None, -1, {}, {}
        self._state = self._last_state = ({}, None)

    # Reporting.

    def tell(self, report):
        for watcher in self.watchers:
            watcher(report)

    def _relist(self):
        world = self._world
        world.at(max(world.now, self.stalled_until) + RELIST * world.random.random(), self._publish)

    def _publish(self, **metadata):
        main = {"state": self._state[0], "lastState": self._last_state[0]}
        status = {"containerStatuses": [{"state": self._sidecar}], **self._extras}
        kind = "ephemeralContainerStatuses" if self.leak == "ephemeral" else "containerStatuses"
        status.setdefault(kind, []).append(main | {"restartCount": self._restarts})
        spec = {self.leak: True} if self.leak in ("shareProcessNamespace", "hostPID") else {}
        report = {"metadata": metadata, "spec": spec, "status": status}
        if not self.reports or report != self.reports[-1]:
            self.reports.append(report)
            self.shown_dead = [dead for _, dead in (self._state, self._last_state) if dead]
            self._world.note("pod", self.name, "is reported; dead:", *self.shown_dead or ["-"])
            self.tell(report)
            self._expect_takeover()

    def _expect_takeover(self):
        if self._world.judge.sound_network:
            self._world.after(0.02, _check_takeover, self._world)


def _check_takeover(world, since=None, able=None):
    """Whoever has proof for each holder that it waits for must take the Lease within `PROMPT`."""
    head = world.store.head
    if not head.true_term or not _is_shown_dead(head.true_term.owner) or since not in (None, head):
        return
    able = [
        process
        for process in able or [pod.process for pod in world.pods.values()]
        if process and process.process_id and process.is_eager
        if process.monitor.knowledge.record == head.record
        if all(_is_shown_dead(each) for each in process.monitor.knowledge.awaited)
    ]
    if able and since:
        raise Violation("prompt takeover", f"{able[0]} waits for the dead {head.true_term.owner}")
    if able:
        world.after(PROMPT, _check_takeover, world, head, able)


def _is_shown_dead(process):
    return bool(process and process.pod) and process in process.pod.shown_dead


class PodWatches:
    """What `_features/fast_failover.py` and `_kube/pod_proofs.py` do for one replica."""

    def __init__(self, replica):
        self.following = {}
        self._replica, self._world = replica, replica.world

    def stepped(self):
        wanted = self._replica.campaign.processes_to_follow(self._replica.clock)
        for process in [each for each in self.following if each not in wanted]:
            self._world.pods[process.pod].watchers.remove(self.following.pop(process))
        for process in [each for each in wanted if each not in self.following]:
            pod = self._world.pods[process.pod]
            pod.watchers.append(watcher := partial(self._on_report, process))
            self.following[process] = watcher
            if pod.reports:
                watcher(pod.reports[-1])

    def _on_report(self, process, report):
        if self._replica.alive:
            self._replica.link.push(self._replica.run, self._receive, process, report)

    def _receive(self, process, report):
        if process in self.following and process.fingerprint in proofs.fingerprints_of_dead(report):
            self._world.note(self._replica.name, "has proof of a death in the pod", process.pod)
            self._replica.hear_of_death(process)
            self._world.reach(Moment.DEATH_PROVEN, self._replica)
