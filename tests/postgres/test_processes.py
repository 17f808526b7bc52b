"""Real processes that share nothing but a database URL, directly and behind PgBouncer."""

import asyncio
import contextlib
import signal
import sys
import time

import pytest

from tests.backends.postgres.replicas import LONG, Replicas, open_store, write
from tests.support.manual import examples
from tests.support.paths import IMPORT_ROOT
from tests.support.postgres import PASSWORD, pgbouncer
from tests.support.waiting import eventually, wait_until

# Runs the example unchanged. Its `sleep(5)` stands for a service, so that lasts until a signal.
LAUNCHER = """
import asyncio, logging, runpy, sys

def sleep(seconds, real_sleep=asyncio.sleep):
    return real_sleep(3600 if sys._getframe(1).f_code.co_filename == "app.py" else seconds)

asyncio.sleep = sleep
logging.basicConfig(level=logging.INFO)
runpy.run_path("app.py", run_name="__main__")
"""


@pytest.fixture(params=["directly", "behind PgBouncer"])
def url(request, postgres, monkeypatch):
    for name in ("PGHOST", "PGPORT", "PGUSER", "PGDATABASE", "PGPASSWORD"):
        monkeypatch.delenv(name)
    with contextlib.ExitStack() as stack:
        ports = [] if request.param == "directly" else [stack.enter_context(pgbouncer(postgres))]
        yield postgres.url(*ports)


@pytest.fixture
def start_example(spawn, url, tmp_path_factory):
    def start(*arguments):
        folder = tmp_path_factory.mktemp("replica")
        (folder / "app.py").write_text(examples("README.md")[0].code)
        env = {"AIOLEADER_BACKEND": url, "HOME": folder, "AIOLEADER_LOCAL_PATH": None}
        return spawn([sys.executable, *arguments], cwd=folder, env=env)

    return start


def test_three_copies_of_the_readme_example_each_migrate_and_serve_all_tenants(start_example):
    replicas = [start_example("app.py") for _ in range(3)]
    assert [each.wait(90) for each in replicas] == [0, 0, 0]
    assert len({each.wait_for("^migrating").text for each in replicas}) == 3
    served = {line.text for each in replicas for line in each.find("^serving")}
    assert served == {"serving acme", "serving globex", "serving initech"}
    assert [each.stderr for each in replicas] == ["", "", ""]


def test_the_readme_example_goes_on_through_a_sigterm_a_sigkill_and_a_restart(
    start_example, postgres, spawn, url
):
    def leases():
        rows = postgres.sql(
            "SELECT name, version, lease::json #>> '{spec,holderIdentity}' FROM aioleader.leases"
        )
        return {name: (version, holder) for name, version, holder in rows}

    def leader_among(replicas, after):
        def leads(replica):
            return replica.find("billing: leading", after=after)

        (found,) = wait_until(lambda: list(filter(leads, replicas)), 60)
        return found

    def wait_until_all_shards_are_owned(members):
        def is_whole():
            command = [sys.executable, "-m", "aioleader", "doctor", "tenants", "--shards"]
            doctor = spawn([*command, "--backend", url], cwd=IMPORT_ROOT)
            doctor.wait()
            return doctor.find(rf"8 shards, {members} members?, none without an owner")

        wait_until(is_whole, 60)

    replicas = [start_example("-c", LAUNCHER) for _ in range(3)]
    everyone = list(replicas)
    current = leader_among(replicas, 0)
    wait_until_all_shards_are_owned(3)
    for number, status, least_gap in [(signal.SIGTERM, 143, 0), (signal.SIGKILL, -9, 12)]:
        replicas.remove(current)
        sent = time.monotonic()
        current.signal(number)
        assert current.wait() == status
        current = leader_among(replicas, sent)
        assert current.find("billing: leading", after=sent)[0].time - sent > least_gap
        wait_until_all_shards_are_owned(len(replicas))

    postgres.server.stop()
    postgres.server.start()
    before = leases()["billing"]
    wait_until(lambda: leases()["billing"][0] > before[0], 60)
    assert (leases()["billing"][1], current.returncode) == (before[1], None)
    wait_until_all_shards_are_owned(1)
    served = {line.text for line in current.find("^serving")}
    assert served == {"serving acme", "serving globex", "serving initech"}
    assert not any(each.find(f"Traceback|{PASSWORD}") for each in everyone)


SAVES_WITHOUT_PAUSE = """
import asyncio, itertools, aioleader

async def save(name):
    async with aioleader.leader(name, lease_duration=600) as term:
        print("leads")
        for number in itertools.count():
            await term.save("cursor", [number, "x" * 8000])

async def main():
    await asyncio.gather(*(save(f"busy-{n}") for n in range(20)))

asyncio.run(main())
"""


async def test_a_client_that_is_frozen_while_it_writes_holds_no_lock(spawn, url):
    command = [sys.executable, "-c", SAVES_WITHOUT_PAUSE]
    busy = spawn(command, cwd=IMPORT_ROOT, env={"AIOLEADER_BACKEND": url})
    busy.wait_for("leads")
    async with open_store(url) as store:
        record = None
        for turn in range(100):
            await asyncio.sleep(0.003 + turn % 10 / 1000)
            busy.signal(signal.SIGSTOP)
            await asyncio.sleep(0.01)
            record = await write(store, base=record)  # Behind a lock, this raises after 2 s.
            busy.signal(signal.SIGCONT)
    assert busy.returncode is None


@pytest.mark.parametrize(("mode", "notified"), [("transaction", False), ("session", True)])
async def test_behind_a_pooler_we_listen_only_if_notifications_arrive(
    postgres, spawn, caplog, mode, notified
):
    caplog.set_level("INFO")
    listens = "SELECT 1 FROM pg_stat_activity WHERE query = 'LISTEN aioleader'"
    with pgbouncer(postgres, mode) as port:
        async with Replicas(LONG) as replicas:
            first = await replicas.join("a", postgres.url(port))
            term = await replicas.term()
            await replicas.join("b", postgres.url(port))
            await eventually(lambda: postgres.sql(listens) or "do not arrive" in caplog.text)
            assert ("do not arrive" not in caplog.text) is notified
            await first.resign()
            await replicas.term(above=term.token)
        command = [sys.executable, "-m", "aioleader", "doctor", "job", "--backend"]
        doctor = spawn([*command, postgres.url(port)], cwd=IMPORT_ROOT)
        assert doctor.wait() == 0
        assert doctor.find("ok +notify" if notified else "warn +notify")
