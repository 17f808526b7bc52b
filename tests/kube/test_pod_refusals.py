"""A 403 for pods is warned of if it lasts, and not if the API server is only starting."""

import asyncio

import pytest

from aioleader._aio import Tasks
from aioleader._core.record import ProcessId
from aioleader._kube import pod_proofs
from aioleader._kube.replies import Reply, failure
from tests.components.virtual import PODS, Link, Server, now

pytestmark = pytest.mark.looptime


class Refusing(Link):
    def __init__(self, server, until):
        super().__init__(server)
        self.until = until
        self.fault = lambda call: 403 if call.time < until else None

    async def stream(self, path, query, headers, seconds, on_open, on_line):
        if now() < self.until:
            raise failure(Reply(403, {}), "WATCH", path)
        await super().stream(path, query, headers, seconds, on_open, on_line)


async def on_the_loop(function, *arguments):
    """Virtual time would run on while a thread works."""
    return function(*arguments)


@pytest.mark.parametrize("pod", ["its own", "the holder's"])
@pytest.mark.parametrize(("until", "warnings"), [(1, 0), (1000, 1)])
async def test_only_a_lasting_403_for_pods_is_logged_as_a_warning(
    mounts, monkeypatch, caplog, pod, until, warnings
):
    monkeypatch.setattr(pod_proofs, "off_loop", on_the_loop)
    server, tasks = Server(), Tasks()
    if pod == "its own":
        monkeypatch.setenv("POD_NAME", "web-0")
        uid = "0b7f3c52-6f0e-4d0a-9c58-2f1d6a1e7b11"
        server.store(f"{PODS}/web-0", {"uid": uid}, spec={"containers": [{"name": "main"}]})
        mounts(uid)
    proofs = pod_proofs.PodProofs(Refusing(server, until), tasks, "default")
    if pod == "the holder's":
        proofs.follow(ProcessId("mark", "web-1"), lambda: None)
    await asyncio.sleep(100)
    await tasks.close()
    assert caplog.text.count("until this is fixed") == warnings
    assert bool(proofs.own) == (pod == "its own")
