"""Replicas with a `LeaderLabel`, on the server in memory."""

import asyncio
import contextlib

from aioleader import Election
from aioleader.labels import LeaderLabel
from tests.components.virtual import PODS

LEASE = "/apis/coordination.k8s.io/v1/namespaces/default/leases/web"


@contextlib.asynccontextmanager
async def replica(link, pod, **options):
    election = Election("web", backend=link, **options)
    async with election.running(), LeaderLabel(election, selector="app=web", pod=pod):
        await asyncio.sleep(0.01)
        yield election


def story(server, since=0):
    """Each change of a label, and each release."""
    told = []
    for _, path, subject in server.events[since:]:
        if path.startswith(PODS):
            metadata = subject["metadata"]
            told.append(("+" if metadata["labels"]["leader"] else "-") + metadata["name"])
        elif not subject["spec"]["holderIdentity"]:
            told.append("release")
    return told


def on_pods(fault, name=None):
    return lambda call: fault if call.resource == "pods" and name in (None, call.name) else None


def hold(server, holder):
    server.store(LEASE, {}, spec={"holderIdentity": holder, "leaseDurationSeconds": 3600})
