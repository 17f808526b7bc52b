import asyncio
import signal

import pytest

from aioleader._runtime.driver import Driver
from tests.fastapi.network import Network


@pytest.fixture
def network(monkeypatch):
    network = Network()
    monkeypatch.setattr("aioleader.fastapi._connection.connect", network.connect)
    return network


@pytest.fixture
def slow_start(monkeypatch):
    """After `slow_start(6)`, a replica that starts takes 6 s to send its first request."""
    start = Driver._start

    def slow_start(seconds):
        async def start_slowly(driver):
            await asyncio.sleep(seconds)
            await start(driver)

        monkeypatch.setattr(Driver, "_start", start_slowly)

    return slow_start


@pytest.fixture
def server_signals():
    """The signals that reach the web server's own handler of SIGTERM."""
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, before)
