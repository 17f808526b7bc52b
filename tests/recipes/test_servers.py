"""Litestar and aiohttp."""

import signal

from tests.support.ports import HOST, free_port

LOG = "import logging; logging.basicConfig(level='INFO'); "
SERVERS = {
    "litestar": "import uvicorn; uvicorn.run('litestar_app:app', host={host!r}, port={port})",
    "aiohttp": "from aiohttp_app import *; web.run_app(app, host={host!r}, port={port})",
}


def test_litestar_hands_over_to_aiohttp_which_releases_too(python):
    def start(name):
        server = python("-c", LOG + SERVERS[name].format(host=HOST, port=free_port()))
        server.wait_for("(?i)running on", 90)
        return server

    def stop(server):
        server.signal(signal.SIGTERM)
        server.wait()
        assert server.find("^cleaning up")
        assert not server.find("Traceback")

    first = start("litestar")
    first.wait_for("^tick")
    second = start("aiohttp")
    second.wait_for("waiting: .* leads")
    assert not second.find("^tick")
    stop(first)
    second.wait_for("^tick")
    stop(second)
    # The successor's log shows the first release. Litestar logs from a thread, which may not get to
    # its last line before uvicorn ends the process.
    assert not second.find("taking over")
    assert second.find("left the election, holding nothing")
