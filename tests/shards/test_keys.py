"""Work by key: which keys run where, the list that names them, and what the report shows."""

import asyncio
import enum
import itertools
import threading
from collections import Counter
from datetime import UTC, datetime

import pytest

from aioleader import ConfigurationError, LeadershipLost, LossReason
from aioleader._core.record import FailingUnits
from aioleader.backends._memory import MemoryStore
from aioleader.shards import Owner, Shards
from tests.shards.team import NAME, forever, now
from tests.support.probes import logged

pytestmark = pytest.mark.looptime

TENANTS = [f"tenant-{number}" for number in range(24)]


class Tenants:
    """The list that all replicas read, and a job that fails the test if a key has two owners."""

    def __init__(self, team):
        self.team, self.listed, self.calls = team, list(TENANTS), 0
        self.owners, self.terms, self.starts = {}, {}, Counter()

    async def keys(self):
        self.calls += 1
        if isinstance(self.listed, Exception):
            raise self.listed
        return await self.listed() if callable(self.listed) else self.listed

    async def join(self, who, count=8, work=forever, **options):
        shards = self.team.make(who, count, work=None, **({"keys": self.keys} | options))

        @shards.job
        async def feed(key, term):
            last = self.terms.get(key)
            if key in self.owners or (last and last.token > term.token):
                self.team.violations.append((key, who, last, term))
            self.owners[key], self.terms[key] = who, term
            self.starts[key] += 1
            try:
                await work(key, term)
            finally:
                del self.owners[key]

        await self.team.enter(shards)
        await asyncio.sleep(0.25)
        return shards


@pytest.fixture
def tenants(team):
    return Tenants(team)


async def test_each_key_runs_on_the_owner_of_its_shard(team, tenants):
    async with team:
        a = await tenants.join("a", address="http://a")
        b = await tenants.join("b", address="http://b")
        await asyncio.sleep(5)
        assert set(tenants.owners) == set(TENANTS)
        for key, who in tenants.owners.items():
            owner, other = (a, b) if who == "a" else (b, a)
            assert tenants.terms[key].token == owner.owned[owner.shard_for(key)].token
            assert (owner.term_for(key), other.term_for(key)) == (tenants.terms[key], None)
            assert a.owner_of(key) == b.owner_of(key) == Owner(who, f"http://{who}")
        reports = a.report(), b.report()
        assert [each.keys_listed for each in reports] == [24, 24]
        assert {each.identity: each.keys_owned for each in reports} == Counter(
            tenants.owners.values()
        )
    assert a.report().keys_owned == 0


async def test_without_keys_the_term_for_a_key_is_that_of_its_shard(team):
    async with team:
        a = await team.join("a")
        assert a.term_for("acme") is a.owned[a.shard_for("acme")]
        assert (a.owner_of(7), a.report().keys_owned) == (Owner("a"), None)
        with pytest.raises(RuntimeError, match="pass keys="):
            await a.refresh()


async def test_a_term_is_named_after_what_it_covers(team, tenants, candidate):
    tenants.listed = ["a/b c\0", "7"]
    async with team, candidate("e").running() as election:
        a = await tenants.join("a")
        assert election.term.name == f"default/{election.name}"
        assert a.owned[3].name == f"default/{NAME}/shard/3"
        assert a.term_for("a/b c\0").name == f"default/{NAME}/key/a%2Fb%20c%00"
        assert a.term_for("unlisted").name == f"default/{NAME}/key/unlisted"
        assert a.term_for(7) is a.term_for(b"7") is tenants.terms["7"]


async def test_a_job_that_fails_restarts_for_its_key_alone_and_shows_in_the_report(team, tenants):
    async def work(key, term):
        if key == "tenant-3":
            raise KeyError("broken")
        await forever()

    async with team:
        a = await tenants.join("a", 1, work)
        await asyncio.sleep(10)
        assert tenants.starts == Counter(TENANTS) + Counter({"tenant-3": 4})
        ((key, report),) = a.report().failing.items()
        assert (key, report.failures, type(report.error)) == ("tenant-3", 5, KeyError)
        tenants.listed.remove("tenant-3")
        await a.refresh()
        assert not a.report().failing


async def test_the_seat_shows_failing_keys_only_while_they_fail(team, tenants):
    async def work(key, term):
        if key == "tenant-3" and now() < 20:
            raise KeyError("broken")

    def shown():
        return team.lease(f"{NAME}.seat-0").record.seat_note.failing

    async with team:
        await tenants.join("a", work=work)
        await asyncio.sleep(5)
        assert shown() == FailingUnits(1, ("tenant-3",))
        await asyncio.sleep(35)
        assert shown() is None


async def test_a_new_key_starts_and_a_removed_one_stops_at_the_next_call(team, tenants):
    async with team:
        await tenants.join("a", keys_every=60)
        await asyncio.sleep(1)  # Until after the early call that follows the taking of shards.
        tenants.listed = [*TENANTS[1:], "new", "new"]
        await asyncio.sleep(59)
        assert set(tenants.owners) == set(TENANTS)
        await asyncio.sleep(1)
        assert set(tenants.owners) == set(tenants.listed)
        assert tenants.terms["tenant-0"].reason is LossReason.REMOVED
        assert not tenants.terms["tenant-0"].valid
        assert set(tenants.starts.values()) == {1}


async def test_a_new_owner_catches_up_with_the_list_within_a_second(team, tenants):
    added = [f"new-{number}" for number in range(24)]
    async with team:
        a, _ = await tenants.join("a"), await tenants.join("b")
        await asyncio.sleep(5)
        tenants.listed = [*TENANTS[12:], *added]
        await a.refresh()
        calls = tenants.calls
        await team.stop(a)
        await asyncio.sleep(1.1)
        assert tenants.owners == dict.fromkeys(tenants.listed, "b")
        assert tenants.calls - calls <= 2  # Not one for each shard.


async def test_a_key_that_returns_during_its_cleanup_starts_only_after_that(team, tenants):
    async def work(key, term):
        try:
            await forever()
        finally:
            await asyncio.sleep(5)

    async with team:
        a = await tenants.join("a", work=work)
        for tenants.listed in [], TENANTS:
            await a.refresh()
        assert a.term_for("tenant-0") is not tenants.terms["tenant-0"], "that term is ending"
        await asyncio.sleep(4.9)
        assert set(tenants.starts.values()) == {1}
        await asyncio.sleep(0.2)
        assert set(tenants.starts.values()) == {2}


@pytest.mark.parametrize("iterations", range(8))
async def test_a_key_that_returns_just_as_its_cleanup_ends_can_save_at_once(
    team, tenants, iterations
):
    """In one of these cases, the cleanup ends in the very iteration of the loop that would start
    the key again. The end of the old term must not drop the first save of the new one."""

    async def work(key, term):
        try:
            await forever()
        finally:
            await is_listed_again.wait()
            for _ in range(iterations):
                await asyncio.sleep(0)

    async def list_again():
        is_listed_again.set()
        asyncio.get_running_loop().call_later(0, may_save.set)  # The saver runs last from now on.
        return ["acme"]

    async def save_in_next_term():
        await may_save.wait()
        while not a.report().keys_owned:
            await asyncio.sleep(0)
        await a.term_for("acme").save("cursor", 7)

    is_listed_again, may_save, tenants.listed = asyncio.Event(), asyncio.Event(), ["acme"]
    async with team:
        a = await tenants.join("a", work=work)
        saver = asyncio.create_task(save_in_next_term())
        for tenants.listed in [], list_again:
            await a.refresh()
        await asyncio.wait_for(saver, 5)
        assert await a.term_for("acme").load("cursor") == 7


async def test_a_shard_that_is_being_given_up_starts_no_key_and_gives_out_no_term(team, tenants):
    async def work(key, term):
        try:
            await forever()
        finally:
            await asyncio.sleep(5)

    async with team:
        a = await tenants.join("a", 2, work)
        new = next(key for key in map(str, range(99)) if a.shard_for(key) == 1)
        b = await tenants.join("b", 2)
        assert (list(a.owned), list(b.owned)) == ([0], [])
        tenants.listed = [*TENANTS, new]
        await asyncio.gather(a.refresh(), b.refresh())
        await asyncio.sleep(1)
        assert (a.term_for(new), tenants.starts[new]) == (None, 0)
        await asyncio.sleep(5)
        assert tenants.owners[new] == "b"


async def test_a_shard_moves_only_once_the_work_of_a_removed_key_has_ended(team, tenants, caplog):
    async def work(key, term):
        while key == "stuck" and now() < 90:
            try:
                await asyncio.sleep(1)
            except asyncio.CancelledError:
                cancels.append(now())

    cancels = []
    async with team:
        tenants.listed = ["stuck"]
        a = await tenants.join("a", 2, work)
        assert a.shard_for("stuck") == 1, "this is the shard that moves to a second replica"
        tenants.listed = []
        await a.refresh()
        await asyncio.sleep(21)
        assert not a.report().healthy
        assert logged(caplog, "key 'stuck' cannot stop")
        assert cancels[-1] >= 20, "it is cancelled again after the grace"
        b = await tenants.join("b", 2, keys=lambda: ["stuck"])
        await asyncio.sleep(60)
        assert not b.owned
        await asyncio.sleep(10)
        assert (list(b.owned), tenants.starts, a.report().healthy) == ([1], {"stuck": 2}, True)


async def test_the_loss_of_the_seat_cancels_the_work_of_every_key(team, tenants, fake):
    async with team:
        a = await tenants.join("a")
        fake.cut_off(a)
        await asyncio.sleep(10)
        assert not tenants.owners
        assert {term.reason for term in tenants.terms.values()} == {LossReason.DEADLINE}
        assert a.term_for("tenant-0") is None
        fake.heal(a)
        await asyncio.sleep(30)
        assert set(tenants.owners) == set(TENANTS)


async def test_a_replica_that_stands_by_with_another_count_still_knows_each_owner(team, tenants):
    async with team:
        await tenants.join("a")
        await tenants.join("b")
        new = await tenants.join("new", 16)
        assert not new.owned
        assert {key: new.owner_of(key).identity for key in TENANTS} == tenants.owners


async def test_refresh_waits_for_a_call_that_began_after_it_and_callers_share_that(team, tenants):
    async def slow():
        seen = list(database)
        await asyncio.sleep(1)
        return seen

    database = []
    async with team:
        a = await tenants.join("a")
        tenants.listed, tenants.calls = slow, 0
        first = asyncio.create_task(a.refresh())
        await asyncio.sleep(0.5)
        database.append("new")
        await asyncio.gather(first, *(a.refresh() for _ in range(10)))
        await asyncio.sleep(0)
        assert (list(tenants.owners), tenants.calls) == (["new"], 2)
    with pytest.raises(RuntimeError, match="not running"):
        await a.refresh()


async def test_a_refresh_ends_when_the_shards_stop(team, tenants):
    async with team:
        a = await tenants.join("a")
        tenants.listed = forever
        refreshing = asyncio.create_task(a.refresh())
        await asyncio.sleep(1)
    with pytest.raises(LeadershipLost):
        await refreshing


@pytest.mark.parametrize(
    ("listed", "kind", "message"),
    [
        (OSError("the database is away"), OSError, "away"),
        (forever, TimeoutError, "did not return within 30 s"),
        (None, ConfigurationError, "type NoneType: return a list"),
        ("acme", ConfigurationError, "type str: return a list"),
        (["acme", 7], ConfigurationError, "type int: convert each key"),
        ([("acme",)], ConfigurationError, "type tuple: return one column"),
        (["a", "x" * 1025], ConfigurationError, "1,025 characters"),
        (map(str, range(100_001)), ConfigurationError, "more than 100,000"),
        (itertools.repeat("acme"), ConfigurationError, "more than 100,000"),
    ],
)
async def test_after_a_bad_call_the_last_list_stays_and_the_report_says_why(
    team, tenants, caplog, listed, kind, message
):
    async with team:
        a = await tenants.join("a")
        tenants.listed = listed
        with pytest.raises(kind, match=message) as raised:
            await a.refresh()
        assert (a.report().keys_error, a.report().keys_listed) == (raised.value, 24)
        assert set(tenants.owners) == set(TENANTS)
        assert logged(caplog, "the last list stays in force")
        tenants.listed = ["acme"]
        await a.refresh()
        assert a.report().keys_error is None


@pytest.mark.parametrize("options", [{}, {"eligible": lambda: asyncio.sleep(0, True)}])
async def test_a_replica_takes_no_shard_until_it_has_a_list(team, tenants, options):
    async def broken():
        if now() < 60:
            raise OSError
        return TENANTS

    async with team:
        await tenants.join("a")
        b = await tenants.join("b", keys=broken, **options)
        await asyncio.sleep(59)
        assert (tenants.owners, b.owned) == (dict.fromkeys(TENANTS, "a"), {})
        assert b.report().waiting_reason == "keys= has not returned a list yet"
        assert b.owner_of("tenant-0") == Owner("a")
        await asyncio.sleep(5)
        assert (len(b.owned), len(tenants.owners)) == (4, 24)


class Plan(enum.StrEnum):
    FREE = "free"


async def from_a_cursor():
    yield "free"


def from_a_blocking_cursor():
    assert threading.current_thread() is not threading.main_thread()
    yield "free"


@pytest.mark.parametrize(
    "keys",
    [
        from_a_cursor,
        from_a_blocking_cursor,
        lambda: {"free": 1},
        lambda: Plan,
        lambda: asyncio.sleep(0, {"free"}),
    ],
)
async def test_any_iterable_of_strings_will_do_from_any_kind_of_function(team, tenants, keys):
    async with team:
        await tenants.join("a", keys=keys)
        assert [(type(key), key) for key in tenants.owners] == [(str, "free")]


async def test_thousands_of_keys_start_and_stop_over_many_iterations_of_the_loop(team, tenants):
    async def most_changes_in_an_iteration(*, until):
        counts = [len(tenants.owners)]
        while counts[-1] != until:
            await asyncio.sleep(0)
            counts.append(len(tenants.owners))
        return max(abs(after - before) for before, after in itertools.pairwise(counts))

    async with team:
        a = await tenants.join("a")
        tenants.listed = [*TENANTS, *map(str, range(1000))]
        refreshed = asyncio.create_task(a.refresh())
        assert await most_changes_in_an_iteration(until=1024) == 100
        await refreshed
        stopped = team.stop(a)
        assert await most_changes_in_an_iteration(until=0) == 250
        await stopped


async def test_checkpoints_follow_a_key_through_changes_of_count_and_a_removal(team, tenants):
    saved = []

    async def count_rounds(key, term):
        for rounds in itertools.count(await term.load("rounds", default=0) + 1):
            async with term.uninterrupted():
                await term.save("rounds", rounds)
                saved.append((key, rounds))
            await asyncio.sleep(10)

    async with team:
        last = None
        for count in 8, 16, 5:
            replica = await tenants.join(f"of-{count}", count, count_rounds)
            if last:
                await team.stop(last)
            await asyncio.sleep(25)
            assert tenants.owners == dict.fromkeys(TENANTS, f"of-{count}")
            last = replica
        for tenants.listed in [], TENANTS:
            await last.refresh()
            await asyncio.sleep(1)
    for key in TENANTS:
        assert [rounds for each, rounds in saved if each == key] == list(range(1, 11))


async def test_a_key_that_was_just_added_can_save_before_the_next_call(team, tenants):
    async with team:
        a = await tenants.join("a")
        tenants.listed = [*TENANTS, "new"]
        await a.term_for("new").save("plan", "free")
        assert await tenants.terms["new"].load("plan") == "free"
        with pytest.raises(ConfigurationError, match="keys= does not list it"):
            await a.term_for("unknown").save("plan", "free")
        with pytest.raises(ConfigurationError, match="belong to keys and not to shards"):
            await a.owned[0].save("plan", "free")


async def test_a_schedule_runs_each_slot_once_for_each_key_through_a_change_of_count(
    team, tenants, fake
):
    fake.set_time(datetime(2027, 1, 1, tzinfo=UTC))
    runs = []

    async def join(count):
        shards = team.make(f"of-{count}", count, work=None, keys=tenants.keys)

        @shards.schedule(every=60)
        def sync(key, run):
            runs.append((key, run.due.minute, run.term.name))

        return await team.enter(shards)

    async with team:
        old = await join(8)
        await asyncio.sleep(119.9)
        await join(16)
        await team.stop(old)
        await asyncio.sleep(70)
    expected = [
        (key, minute, f"default/{NAME}/key/{key}") for key in TENANTS for minute in (1, 2, 3)
    ]
    assert sorted(runs) == sorted(expected)


async def test_keys_that_fall_due_together_take_turns_and_a_slow_backend_gets_one_warning(
    team, tenants, caplog, monkeypatch
):
    write, connection = MemoryStore.write, asyncio.Lock()

    async def slow_write(store, name, record, **options):
        if "checkpoint" in name:  # Like a real backend, it reports a wait for a connection.
            options["need"].on_queue(True)
            async with connection:
                options["need"].on_queue(False)
                await asyncio.sleep(0.05)
        return await write(store, name, record, **options)

    tenants.listed, runs = [str(number) for number in range(300)], []
    shards = team.make("a", work=None, keys=tenants.keys)

    @shards.schedule(every=1000)
    async def sync(key, run):
        runs.append(key)

    team.fake.set_time(datetime.fromtimestamp(1_800_000_000, UTC))
    async with team:
        await team.enter(shards)
        await asyncio.sleep(900)
        monkeypatch.setattr(MemoryStore, "write", slow_write)
        await asyncio.sleep(150)
        assert (sorted(runs), shards.report().failing) == (sorted(tenants.listed), {})
    assert len(logged(caplog, "the backend cannot keep up")) == 1


def test_wrong_options_for_keys_are_refused_at_once():
    with pytest.raises(ConfigurationError, match="keys must be a function"):
        Shards(NAME, 4, keys=["acme"])
    with pytest.raises(ConfigurationError, match="keys_every=0 is out of range"):
        Shards(NAME, 4, keys=list, keys_every=0)
    with pytest.raises(ConfigurationError, match=r"f\(key, term\)"):
        Shards(NAME, 4, keys=list).job(lambda term: None)
