"""A request that is cancelled just as its TLS handshake ends, before aiohttp has the connection."""

import asyncio
import ssl
from asyncio.sslproto import SSLProtocol

from aioleader._kube.auth.target import locate
from aioleader._kube.transport import HttpConnection, build_rest_client
from tests.faults.probes import sockets_to
from tests.support.ports import HOST
from tests.support.waiting import eventually


async def test_its_socket_closes_without_a_word_from_the_server(
    cluster, kubeconfig, proxy, monkeypatch
):
    link, end_handshake = proxy(), SSLProtocol._on_handshake_complete

    def end_handshake_and_cancel(protocol, error):
        link.black_hole()
        end_handshake(protocol, error)
        request.cancel()

    monkeypatch.setattr(SSLProtocol, "_on_handshake_complete", end_handshake_and_cancel)
    target = locate(kubeconfig=kubeconfig, context=None, configuration=None)
    client = await asyncio.to_thread(build_rest_client, target)
    connection = HttpConnection(client, ssl.create_default_context(cafile=cluster.ca_file))
    request = asyncio.create_task(
        connection.send("GET", f"https://{HOST}:{link.port}", {}, {}, None)
    )
    await asyncio.wait([request])
    await connection.aclose()

    assert request.cancelled()
    await eventually(lambda: sockets_to(link.port) == 0, timeout=10)
