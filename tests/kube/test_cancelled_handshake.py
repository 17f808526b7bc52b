"""A request that is cancelled just as its TLS handshake ends, before aiohttp has the connection."""

import asyncio
import ssl
import time

import pytest
import uvloop

from aioleader._kube.auth.target import locate
from aioleader._kube.transport import HttpConnection, build_rest_client
from tests.support.ports import HOST
from tests.support.probes import sockets_to
from tests.support.waiting import eventually


def stall_each_turn(seconds, until):
    if not until.done():
        loop = asyncio.get_running_loop()
        # What a timer schedules comes last in the next turn, so after whatever that turn sends.
        loop.call_later(0.001, loop.call_soon, stall_each_turn, seconds, until)
        time.sleep(seconds)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("turn", [0, 0.1], ids=["quick loop", "slow loop"])
def test_a_request_cancelled_as_its_handshake_ends_closes_its_socket_and_logs_nothing(
    cluster, kubeconfig, proxy, caplog, run, turn
):
    """On a slow loop, the handshake ends before the task that connects has begun to wait for it."""
    link = proxy()
    client = build_rest_client(locate(kubeconfig=kubeconfig, context=None, configuration=None))

    async def main():
        class CancelAfterHandshake(ssl.SSLObject):
            def do_handshake(self):
                super().do_handshake()  # Raises until the handshake is over.
                link.black_hole()
                request.cancel()

        tls = ssl.create_default_context(cafile=cluster.ca_file)
        tls.sslobject_class = CancelAfterHandshake
        connection = HttpConnection(client, tls)
        request = asyncio.create_task(
            connection.send("GET", f"https://{HOST}:{link.port}", {}, {}, None)
        )
        stall_each_turn(turn, until=request)
        await asyncio.wait([request])
        await connection.aclose()

        assert request.cancelled()
        await eventually(lambda: sockets_to(link.port) == 0, timeout=10)

    run(main())

    assert not [record for record in caplog.records if record.name == "asyncio"]
