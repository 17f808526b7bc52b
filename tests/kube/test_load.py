"""Many elections on one backend at 15/10/2 s, with a slow server. On virtual time."""

import asyncio
import logging
from contextlib import asynccontextmanager
from functools import partial

import pytest

from aioleader import Election
from aioleader._core.store import Need
from aioleader._kube import capacity
from aioleader._kube.capacity import FEWEST_CONNECTIONS, MOST_CONNECTIONS
from aioleader._kube.pool import ENOUGH_IDLE
from tests.kube.virtual import Network, now
from tests.support.probes import logged

pytestmark = pytest.mark.looptime(noop_cycles=1)


@pytest.fixture
def few_connections(monkeypatch):
    """A lower bound, which a few elections are enough to reach."""
    monkeypatch.setattr(capacity, "MOST_CONNECTIONS", 32)
    return 32


@asynccontextmanager
async def running(network, count, spread=0):
    """Run `count` elections, and give the list of the terms that they begin. All stop at once.

    They start over `spread` seconds, and so renew at different moments.
    """
    terms = []

    async def run(number):
        await asyncio.sleep(round(spread * number / count, 2))
        election = Election(f"job-{number}", backend=network, on_started_leading=terms.append)
        async with election.running():
            await stop.wait()

    stop = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for number in range(count):
            group.create_task(run(number))
        yield terms
        stop.set()


def valid(terms):
    return {term for term in terms if term.valid}


@pytest.mark.parametrize(("count", "delay", "spread"), [(100, 1, 0), (40, 3, 0), (40, 3, 1)])
async def test_late_replies_cost_no_term_and_no_release(count, delay, spread):
    network = Network()
    async with running(network, count, spread) as terms:
        await asyncio.sleep(3)
        assert network.most_open <= FEWEST_CONNECTIONS
        network.delay = delay
        await asyncio.sleep(16)
        assert len(valid(terms)) == len(terms) == count
    assert network.held() == 0
    assert network.most_open <= MOST_CONNECTIONS


async def test_the_connections_that_a_slowdown_needed_are_closed_after_it():
    network = Network()
    async with running(network, 60):
        await asyncio.sleep(3)
        network.delay = 1
        await asyncio.sleep(6)
        assert len(network.connections) > FEWEST_CONNECTIONS
        network.delay = 0
        await asyncio.sleep(12)
        assert len(network.connections) <= FEWEST_CONNECTIONS


async def test_a_burst_of_requests_on_new_connections_leaves_few_open():
    network = Network()
    async with network._kubernetes._open_cluster() as cluster:
        for _ in range(3 * ENOUGH_IDLE):
            await cluster.client.request("GET", "/leases/a", timeout=1, expect={404}, fresh=True)
        assert (network.opened, network.most_open) == (3 * ENOUGH_IDLE, ENOUGH_IDLE)


async def test_a_process_that_starts_too_many_elections_keeps_those_that_it_can_renew(
    few_connections, caplog
):
    # Each connection carries one request in 2 s, which is one election's usual traffic.
    network = Network(delay=2)
    async with running(network, 200) as terms:
        await asyncio.sleep(20)
        before = valid(terms)
        await asyncio.sleep(15)
        assert len(before & valid(terms)) >= 0.8 * few_connections
        (warning,) = logged(caplog, "Run fewer elections")[:1]
        assert "this process is overloaded" in warning.getMessage()
    assert network.most_open == few_connections


async def test_when_the_server_slows_down_the_terms_that_can_be_renewed_are_kept(
    few_connections, caplog
):
    network = Network()
    async with running(network, 120) as terms:
        await asyncio.sleep(3)
        before = valid(terms)
        network.rate = 15  # Enough for 30 at the usual period.
        await asyncio.sleep(30)
        assert 30 <= len(before & valid(terms)) < len(before)
    assert logged(caplog, "this process is overloaded")


async def test_thousands_of_checkpoint_saves_at_once_cost_no_renewal():
    network = Network(rate=200)  # The saves alone would keep it busy for longer than a term lasts.
    async with running(network, 5) as terms, network._kubernetes.connect() as cluster:
        await asyncio.sleep(1)
        save = partial(cluster.client.request, "PUT", "/leases/shard", timeout=30, need=Need())
        body, began = {"metadata": {"name": "shard", "resourceVersion": "0"}}, now()
        await asyncio.gather(*(save(body=body, expect=range(400, 500)) for _ in range(2500)))
        assert now() - began > 10
        assert len(valid(terms)) == len(terms) == 5


@pytest.mark.parametrize("rate", [10, 25])
async def test_a_server_that_is_at_its_limit_gets_no_flood_of_connections(rate):
    network = Network(rate=rate)  # With all 256 in flight, no answer would come in time.
    async with running(network, 10 * rate) as terms:
        await asyncio.sleep(15)
        before = valid(terms)
        await asyncio.sleep(15)
        assert valid(terms) >= before
        assert len(before) >= rate * 2
    assert network.most_open <= 40


async def test_a_busy_server_that_pauses_is_not_taken_for_a_distant_one():
    network = Network(rate=200)
    async with running(network, 250) as terms:
        for _ in range(3):
            await asyncio.sleep(1)
            network.pause(0.4)
        await asyncio.sleep(3)
        assert len(valid(terms)) == 250
    assert network.most_open <= 40


async def test_connections_are_added_for_as_long_as_they_bring_more_answers():
    network = Network(delay=0.3)  # Too quick to count as a silence. 16 carry 53 writes a second.
    async with running(network, 200):
        await asyncio.sleep(8)
        before = len(network.statuses)
        await asyncio.sleep(4)
        assert len(network.statuses) - before >= 0.95 * 200 * 2


async def test_a_process_that_is_short_of_cpu_does_not_spend_it_on_handshakes(monkeypatch):
    network = Network()
    network.starve_client(1 / 30, monkeypatch)  # Each can still be renewed every 3.3 s.
    async with running(network, 100) as terms:
        await asyncio.sleep(40)
        assert len(valid(terms)) == len(terms) == 100
        assert network.opened < 100


async def test_releases_that_wait_in_our_own_queue_all_get_out_and_none_is_sent_twice(
    few_connections,
):
    network = Network()
    async with running(network, 150):
        await asyncio.sleep(1)
        network.rate, stopped = 30, now()
    assert now() - stopped > 4
    assert network.held() == 0
    assert network.statuses.count(409) == 0


async def test_a_release_that_the_watch_confirms_first_costs_no_connection():
    network = Network()
    async with running(network, 60):
        await asyncio.sleep(1)
        network.reply_lag, opened = 0.02, network.opened
    assert network.held() == 0
    assert network.opened == opened


async def test_a_stop_is_quick_when_the_server_is_silent_however_long_the_queue(few_connections):
    network = Network()
    async with running(network, 60):
        await asyncio.sleep(1)
        network.down, stopped = True, now()
    assert now() - stopped < 4


@pytest.mark.parametrize("seconds", [0, 5])
async def test_terms_survive_an_outage_that_kills_every_connection(few_connections, seconds):
    network = Network()
    async with running(network, 50) as terms:
        await asyncio.sleep(3.9)
        network.down = True
        await asyncio.sleep(seconds)
        network.kill_open()
        network.down = False
        await asyncio.sleep(12)
        assert len(valid(terms)) == len(terms) == 50
    assert network.most_open <= few_connections


@pytest.mark.parametrize("by_name_too", [True, False])
async def test_one_shared_watch_is_back_within_a_minute_of_the_right_to_it(by_name_too, caplog):
    caplog.set_level(logging.INFO, "aioleader")
    network = Network()
    network.refuse_watch = lambda name: by_name_too or name is None
    async with running(network, 6):
        await asyncio.sleep(100)
        assert len(network.watches) == (0 if by_name_too else 6)
        assert len(logged(caplog, "watching each Lease by name")) == 1
        assert len(logged(caplog, "so polling")) == by_name_too
        network.refuse_watch = lambda name: False
        await asyncio.sleep(60)
        assert network.watches == [None]
