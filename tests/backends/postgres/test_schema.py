"""The tables and routines: who creates them, and what they promise on any server's settings."""

import asyncio
import contextlib
import signal
import time

import attrs
import pytest

from aioleader import BackendError, Election, leader
from aioleader._core.lock_names import lock_lease_name
from aioleader._core.record import Record, SeatNote, ShardSet, Spec, TermAnnotation
from aioleader._core.store import NameFilter
from tests.backends.conftest import Watcher
from tests.backends.postgres.replicas import LONG, Replicas, open_store, write
from tests.support.waiting import eventually


async def test_reading_creates_nothing(postgres):
    async with open_store(None) as store:
        assert await store.read("work", timeout=30) is None
    assert postgres.sql("SELECT to_regnamespace('aioleader')") == [(None,)]


async def test_the_write_that_warms_a_session_up_stores_nothing(postgres):
    async with open_store(None) as store:
        await store.prepare()
    for table in ("leases", "deleted", "durations"):
        assert postgres.sql(f"SELECT count(*) FROM aioleader.{table}") == [(0,)]


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_many_replicas_that_start_at_once_all_write_with_distinct_versions(
    postgres, isolation
):
    async def replica(number):
        async with open_store(None) as store:
            records = [await write(store, name=f"work-{number}")]
            for _ in range(5):
                records.append(await write(store, base=records[-1], name=f"work-{number}"))
            return [record.version for record in records]

    postgres.sql(f"ALTER ROLE {postgres.name} SET default_transaction_isolation = '{isolation}'")
    began = time.time()
    versions = [each for six in await asyncio.gather(*map(replica, range(8))) for each in six]
    assert len(set(versions)) == 48
    assert min(versions) >= began * 1e6


async def test_replicas_with_different_search_paths_share_the_tables(postgres):
    postgres.sql(f"CREATE SCHEMA tenant AUTHORIZATION {postgres.name}")
    async with open_store(postgres.url() + "?options=-csearch_path%3Dtenant") as store:
        written = await write(store)
    async with open_store(None) as store:
        assert await store.read("work", timeout=30) == written


async def test_a_role_that_owns_only_an_empty_schema_sets_it_up(postgres):
    role = postgres.new_role()
    postgres.sql(f"CREATE SCHEMA aioleader AUTHORIZATION {role}")
    async with open_store(postgres.url(user=role)) as store:
        assert isinstance(await write(store), Record)


async def test_a_schema_of_a_newer_format_is_refused_and_left_alone(postgres):
    async with open_store(None) as store:
        written = await write(store)
        postgres.sql("UPDATE aioleader.meta SET format = 2")
        for _ in range(2):
            with pytest.raises(BackendError, match=r"format 2.*upgrade aioleader") as refusal:
                await write(store, "b", written)
            assert refusal.value.refused
            postgres.sql("DROP PROCEDURE IF EXISTS aioleader.write")  # As a later format may.
        with pytest.raises(BackendError, match="upgrade aioleader"):
            await store.read("work", timeout=30)
    assert postgres.sql("SELECT to_regproc('aioleader.write')") == [(None,)]
    assert postgres.sql("SELECT version FROM aioleader.leases") == [(written.version,)]


@pytest.mark.parametrize("loss", ["DROP TABLE aioleader.meta", "DELETE FROM aioleader.meta"])
async def test_without_the_last_version_the_leases_stay_and_versions_still_rise(postgres, loss):
    async with open_store(None) as store:
        written = await write(store)
        postgres.sql(loss)
        assert await store.read("work", timeout=30) == written
        assert (await write(store, base=written)).version > written.version


async def test_names_identities_and_values_stay_text(postgres):
    text = "x'); DROP SCHEMA aioleader CASCADE; --%s $1 \\ é 🙂"
    async with leader("work", backend="postgres", identity=text) as term:
        await term.save("key", f"{text}\0")
    async with leader("work", backend="postgres") as term:
        assert await term.load("key") == f"{text}\0"
    async with open_store(None) as store:
        written = await write(store, text, name=text)
        assert (await store.list(NameFilter(prefix="x'"), timeout=30)).records == {text: written}
        assert (await store.list(NameFilter(prefix="%"), timeout=30)).records == {}


@pytest.mark.parametrize("content", ["{", "[]", "{}", '{"metadata": 1}'])
async def test_a_corrupt_row_is_no_deletion_and_harms_no_other_lease(postgres, content):
    async with open_store(None) as store:
        good, _ = await write(store), await write(store, name="bad")
        store.watch(NameFilter(), watcher := Watcher())
        await eventually(lambda: len(watcher.records) == 2)
        postgres.sql("UPDATE aioleader.leases SET lease = %s WHERE name = 'bad'", [content])
        postgres.sql("NOTIFY aioleader, 'default/bad'")
        good = await write(store, "b", good)
        await eventually(lambda: watcher.records["work"] == good)
        assert watcher.records["bad"]
        with pytest.raises(BackendError, match="corrupt row for default/bad"):
            await store.read("bad", timeout=30)
        listing = await store.list(NameFilter(), timeout=30)
        assert (listing.records, list(listing.unreadable)) == ({"work": good}, ["bad"])


async def test_a_write_survives_a_crash_though_the_role_commits_asynchronously(postgres):
    postgres.sql(f"ALTER ROLE {postgres.name} SET synchronous_commit = off")
    async with open_store(None) as store:
        written = await write(store, base=await write(store))
        postgres.server.stop(signal.SIGQUIT)
    postgres.server.start()
    async with open_store(None) as store:
        assert await store.read("work", timeout=30) == written


async def test_after_lost_writes_only_what_starts_work_has_to_wait(postgres):
    def seat(base, term, mask):
        note = SeatNote(term, None, base.version, ShardSet(4, mask))
        annotation = TermAnnotation(term, 1, 60, "a")
        return attrs.evolve(base, spec=Spec("a", 60), term_annotation=annotation, seat_note=note)

    async with open_store(None) as store:
        held = await store.write("seat", seat(Record(), "t1", 0b11), timeout=30)
        postgres.sql("VACUUM FULL aioleader.leases")  # The table gets a new file, as in a restore.
        for starts_work in (seat(held, "t2", 0), seat(held, "t1", 0b111)):
            with pytest.raises(BackendError, match="promoted or restored") as refusal:
                await store.write("seat", starts_work, timeout=30)
            assert 0 < refusal.value.retry_after <= 60
        for mask in (0b11, 0b01):
            held = await store.write("seat", seat(held, "t1", mask), timeout=30)
        assert (await write(store, "", held, name="seat")).spec.holder == ""


async def wait_after_a_loss(postgres, store, name):
    """For how long a writer with a duration of 15 s is refused, once all Leases are lost."""
    postgres.sql("TRUNCATE aioleader.leases")
    with pytest.raises(BackendError, match="promoted or restored") as refusal:
        await write(store, "b", name=name)
    return refusal.value.retry_after


@pytest.mark.parametrize(
    ("earlier", "later", "wait"),
    [
        ("work", "work", 600),
        ("work.seat-0", "work.seat-12", 600),
        (lock_lease_name("work", "a"), lock_lease_name("work", "b"), 600),
        ("work.other", "work", 15),
    ],
    ids=["election", "shards", "keyed lock", "unrelated"],
)
async def test_after_lost_writes_a_term_waits_for_the_longest_duration_among_its_rivals(
    postgres, earlier, later, wait
):
    async with open_store(None) as store:
        held = await write(store, name=earlier, duration=600)
        await write(store, "b", held, name=earlier)
        assert await wait_after_a_loss(postgres, store, later) == wait


@pytest.mark.parametrize(("durations", "wait"), [([], 600), ([600, 15], 600), ([15], 15)])
async def test_a_duration_stops_counting_once_only_shorter_ones_were_used_for_a_week(
    postgres, durations, wait
):
    async with open_store(None) as store:
        held = await write(store, duration=600)
        postgres.sql("UPDATE aioleader.durations SET used_at = used_at - interval '8 days'")
        for duration in durations:
            held = await write(store, base=held, duration=duration)
        assert await wait_after_a_loss(postgres, store, "work") == wait


async def test_a_process_that_recreates_a_dropped_schema_makes_newcomers_wait(postgres):
    async with open_store(None) as store:
        await write(store)
        postgres.sql("DROP SCHEMA aioleader CASCADE")
        assert await store.read("work", timeout=30) is None
    async with open_store(None) as newcomer:
        with pytest.raises(BackendError, match="its tables were replaced"):
            await write(newcomer, "b")


async def test_where_the_timeline_is_withheld_a_restart_counts_as_a_promotion(postgres):
    postgres.sql("REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn FROM PUBLIC")
    async with open_store(None) as store:
        written = await write(store)
    postgres.server.stop()
    postgres.server.start()
    async with open_store(None) as store:
        with pytest.raises(BackendError, match="promoted or restored"):
            await write(store, "b", written)


async def test_a_notification_wakes_a_follower_long_before_its_next_poll(postgres):
    timings = {"lease_duration": 600, "retry_period": 100}
    async with Replicas(timings) as replicas:
        first = await replicas.join("a", None)
        term = await replicas.term()
        second = await replicas.join("b", None)
        await eventually(lambda: second.report().holder == "a")
        await first.resign()
        await replicas.term(above=term.token)
        assert second.is_leader


async def test_a_follower_goes_on_polling_after_a_notification(postgres):
    async with Replicas(LONG) as replicas, open_store(None) as store:
        held = await store.write("work", Record(spec=Spec("outsider", 600)), timeout=30)
        follower = await replicas.join("b", None)
        await eventually(
            lambda: postgres.sql("SELECT 1 FROM pg_stat_activity WHERE query = 'LISTEN aioleader'")
        )
        await store.write("work", attrs.evolve(held, spec=Spec("another", 600)), timeout=30)
        await eventually(lambda: follower.report().holder == "another")
        await asyncio.sleep(0.1)
        release = '{"metadata": {}, "spec": {"holderIdentity": "", "leaseDurationSeconds": 1}}'
        postgres.sql("UPDATE aioleader.leases SET lease = %s, version = version + 1", [release])
        await eventually(lambda: follower.is_leader)


async def test_many_elections_share_a_few_connections_and_leave_none_open(postgres):
    async with contextlib.AsyncExitStack() as stack:
        elections = [Election(f"work-{n}", backend="postgres", **LONG) for n in range(40)]
        for election in elections:
            await stack.enter_async_context(election.running())
        await eventually(lambda: all(each.is_leader for each in elections))
        await eventually(lambda: postgres.count_sessions() <= 3)
    await eventually(lambda: postgres.count_sessions() == 0)


async def test_the_server_tells_its_time_with_each_write(postgres):
    async with open_store(None) as store:
        assert store.server_time() is None
        await write(store)
        assert store.server_time() == pytest.approx(time.time(), abs=10)


async def test_fast_failover_says_once_that_it_does_nothing(postgres, caplog):
    for _ in range(2):
        async with leader("work", backend=postgres.url(), fast_failover=True):
            pass
    assert caplog.text.count("fast failover does nothing on PostgreSQL") == 1
