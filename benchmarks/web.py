"""What it costs to forward a request."""

import contextlib
from collections import defaultdict

import httpx

from benchmarks.arena import OURS, program
from tests.support.ports import HOST, free_port

SMALL, MIB = 100, 2**20
BODIES = {
    "small bodies": (SMALL, SMALL, 300),
    "a request of 1 MiB": (MIB, SMALL, 60),
    "a response of 1 MiB": (SMALL, MIB, 60),
}
"""For each case: the size of the request, the size of the response, and the requests in a trial."""
LOOPS = ("asyncio", "uvloop")


def forwarding(arena, trials):
    """The CPU of both replicas for each request, when it is sent to one and to the other."""
    samples = defaultdict(list)
    for loop in LOOPS:
        with contextlib.ExitStack() as stack:
            lease = arena.new_lease()
            leader, follower = replicas = [_start(arena, stack, lease, loop) for _ in range(2)]
            for _ in range(trials):
                for case, (sent, received, count) in BODIES.items():
                    for way, client in {"direct": leader, "forwarded": follower}.items():
                        before = _cpu(replicas)
                        for _ in range(count):
                            response = client.post(f"/orders?size={received}", content=bytes(sent))
                            response.raise_for_status()
                        used = (_cpu(replicas) - before) / count
                        samples[f"forwarding/{case}/{loop}/{way}"].append(used)
    return samples


def _start(arena, stack, lease, loop):
    port = free_port()
    process = stack.enter_context(program("web", arena.kubeconfig(OURS, "web"), lease, port, loop))
    process.wait_for("^ready", 120)
    process.wait_for("Uvicorn running")
    client = httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=30)
    return stack.enter_context(client)


def _cpu(replicas):
    return sum(replica.get("/cpu").json() for replica in replicas)
