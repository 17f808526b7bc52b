import pytest

from tests.fastapi.network import Network


@pytest.fixture
def network(monkeypatch):
    network = Network()
    monkeypatch.setattr("aioleader.fastapi._connection.connect", network.connect)
    return network
