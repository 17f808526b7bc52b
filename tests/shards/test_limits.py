"""Options, keys, the largest sizes, and what shards cost the process."""

import asyncio
import gc
import random
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import suppress

import attrs
import pytest

from aioleader import BackgroundThread, ConfigurationError
from aioleader._core.record import ShardSet, Spec
from aioleader._core.shards.plan import replanned
from aioleader._core.shards.table import Entry, Table, read_table, table_text
from aioleader.shards import Owner, Shards
from aioleader.shards._shards import replica_of
from tests.shards.team import NAME, forever, now
from tests.support.paths import IMPORT_ROOT
from tests.support.probes import logged
from tests.support.waiting import wait_until

virtual = pytest.mark.looptime


# Each is what `printf %s KEY | sha256sum | cut -c1-16` prints. These never change.
@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        (["", b""], 0xE3B0C44298FC1C14),
        (["customer-7", b"customer-7"], 0xACADE5FE58D0B5A8),
        ([7, "7"], 0x7902699BE42C8A8E),
        ([-7], 0xA770D3270C9DCDED),
        ([2**64], 0x8B292FC2D32F1FD4),
        (["Zoë", b"Zo\xc3\xab"], 0xC6A12698582FC110),
        ([b"\xff\x00"], 0xEA5DBF9596D187E9),
        (["\udc80", b"\xed\xb2\x80"], 0x37098E13FAF72A01),  # As in a file name that is not UTF-8.
    ],
)
def test_the_shard_of_a_key_never_changes_between_versions(keys, digest):
    for count in (1, 64, 1000, 4093, 4096):
        assert {Shards(NAME, count).shard_for(key) for key in keys} == {digest % count}


@pytest.mark.parametrize("key", [None, 1.0, True, ("a",), uuid.UUID(int=1)])
def test_a_key_of_another_type_is_refused(key):
    with pytest.raises(ConfigurationError, match=rf"not a {type(key).__name__}: pass str\(key\)"):
        Shards(NAME, 4).shard_for(key)


@pytest.mark.parametrize("shard", [-1, 4, "1", 1.0, True, None])
def test_asking_for_the_owner_of_a_shard_that_does_not_exist_is_refused(shard):
    with pytest.raises(ConfigurationError, match="from 0 to 3"):
        Shards(NAME, 4).owner(shard)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"count": each}, "from 1 to 4096") for each in (0, -1, 4097, "4", 4.0, True, None)),
        ({"name": "x" * 230}, "at most 229 characters"),
        *(({"name": each}, "name for shards") for each in ("", "Work", "a/b", None)),
        *(({"settle": each}, "settle") for each in (-1, "5", float("nan"))),
        ({"lease_duration": 5, "renew_deadline": 5}, "renew_deadline"),
        ({"exit_on": "always"}, "exit_on"),
        ({"backend": "etcd"}, "backend"),
    ],
)
def test_a_bad_option_is_refused_when_the_shards_are_made(options, message):
    with pytest.raises(ConfigurationError, match=message):
        Shards(**({"name": NAME, "count": 4} | options))


def test_a_job_that_could_never_run_is_refused():
    async def of_an_election(term): ...

    def generator(shard, term):
        yield

    for job, message in [(of_an_election, r"f\(shard, term\)"), (generator, "yield")]:
        with pytest.raises(ConfigurationError, match=message):
            Shards(NAME, 4).job(job)


@virtual
async def test_the_longest_name_works_with_the_most_shards(fake):
    async with Shards("x" * 229, 4096, backend=fake).running() as shards:
        await asyncio.sleep(1)
        await shards.owned[4095].save("k", 1)
        assert len(shards.owned) == 4096


@virtual
async def test_shards_whose_names_begin_alike_keep_apart(fake):
    names = [NAME, f"{NAME}.s", f"{NAME}.seat-0", f"{NAME}.shards"]
    a, b, c, d = all_four = [Shards(name, 3, backend=fake) for name in names]
    async with a.running(), b.running(), c.running(), d.running():
        await asyncio.sleep(1)
        assert [list(each.report().members.values()) for each in all_four] == [[3]] * 4


@virtual
async def test_a_replica_past_the_last_seat_waits_for_a_free_one(team, caplog):
    async with team:
        first = await team.join("first")
        # Real replicas would cost minutes in one process, since each hears every renewal.
        held = attrs.evolve(team.lease(f"{NAME}.seat-0").record, uid="", version=0)
        note = attrs.evolve(held.seat_note, shards=ShardSet(4), written_on=0)
        for seat in range(1, 127):
            team.lease(f"{NAME}.seat-{seat}").write(attrs.evolve(held, seat_note=note))
        await team.join("last")
        await asyncio.sleep(3)  # It waits for those others to join the table.
        assert (team.fake.holder(f"{NAME}.seat-127"), team.split["last"]) == ("last", 2)
        extra = await team.join("extra")
        assert (extra.report().is_member, extra.owned) == (False, {})
        assert (
            extra.report().waiting_reason
            == "all 128 Leases for replicas (seats) are taken: run fewer replicas"
        )
        assert extra.owner(3).identity == "last"
        await team.stop(first)
        await asyncio.sleep(0.25)
        assert team.split == {"last": 2, "extra": 2}
    assert len(logged(caplog, "(seats) are taken")) == 1


def test_the_largest_table_is_even_and_fits_in_a_lease():
    entry = Entry(term="0" * 32, uid=str(uuid.UUID(int=1)), token=2**62, duration=15, count=4096)
    text = table_text(replanned(Table.empty(4096), dict.fromkeys(range(128), entry)))
    assert [mask.bit_count() for mask in read_table(text).masks.values()] == [32] * 128
    assert len(text) < 64 * 1024  # A quarter of what Kubernetes allows.


@virtual
async def test_on_the_standalone_backend_each_replica_always_owns_all_shards():
    a, b = (Shards(NAME, 8, backend="standalone") for _ in range(2))
    async with a.running(), b.running():
        await asyncio.sleep(0.1)
        terms = a.owned
        await terms[7].save("k", 1)
        await asyncio.sleep(100_000)
        assert (len(terms), len(b.owned), a.owned, await terms[7].load("k")) == (8, 8, terms, 1)
        assert a.owner(0).identity == a.identity
    assert not terms[7].valid


@virtual
async def test_many_moves_of_shards_leak_no_tasks_or_memory(fake):
    async def job(shard, term):
        await term.save("k", shard)
        await forever()

    async def move_shards(rounds):
        for _ in range(rounds):
            async with b.running():
                await asyncio.sleep(1)
                assert len(b.owned) == 4
            await asyncio.sleep(1)
        await asyncio.sleep(70)  # Cancelled timers stay in the loop until they are due.

    def our_objects():
        gc.collect()
        counts = Counter(map(type, gc.get_objects()))
        return Counter({kind: n for kind, n in counts.items() if "aioleader" in str(kind)})

    tasks = asyncio.all_tasks()
    a, b = (Shards(NAME, 8, backend=fake, identity=who, settle=0) for who in "ab")
    a.job(b.job(job))
    async with a.running():
        await asyncio.sleep(1)
        await move_shards(1)
        before = our_objects()
        await move_shards(20)
        # The watchdog's thread may hold on to a past run until it next wakes, on real time.
        with suppress(AssertionError):
            wait_until(lambda: max((our_objects() - before).values(), default=0) < 15, 10)
        assert not [kind for kind, n in (our_objects() - before).items() if n >= 15]
    assert asyncio.all_tasks() == tasks


def test_sync_code_runs_shards_on_a_background_thread(fake):
    shards = Shards(NAME, 4, backend=fake)
    background = BackgroundThread(shards)
    background.start()
    try:
        terms = wait_until(lambda: len(shards.owned) == 4 and shards.owned)
        assert shards.owner(0) == Owner(shards.identity)
    finally:
        background.stop()
    assert not any(term.valid for term in terms.values())


@virtual
async def test_another_thread_may_query_shards_while_the_member_changes_state(team):
    """A thread can be paused at any line. At each, this has a member come or go."""

    def on_line(frame, event, argument):
        if event == "line":
            seats.see(2, dice.choice([held, released]), held.version, now())
        return on_line

    async with team:
        a, b, _ = [await team.join(who, 6) for who in "abc"]
        seats, dice = replica_of(a).driver.machine.overview.seats, random.Random(0)
        held, tracer, shard = seats.held[2], sys.gettrace(), min(b.owned)
        released = attrs.evolve(held, spec=Spec("", 1), term_annotation=None)
        sys.settrace(on_line)
        try:
            answers = [(a.owner(shard), a.report().members["b"], len(a.owned)) for _ in range(5)]
        finally:
            sys.settrace(tracer)
        assert set(answers) == {(Owner("b"), 2, 2)}


def test_importing_aioleader_loads_nothing_of_shards_and_making_some_loads_no_client():
    program = (
        "import sys, aioleader; aioleader.Election('work');"
        "print([name for name in sys.modules if '.shards' in name]);"
        "from aioleader.shards import Shards; Shards('work', 4, backend='kubernetes');"
        "print(sys.modules.keys() & {'aiohttp', 'kubernetes_asyncio', 'sqlite3'})"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=IMPORT_ROOT, text=True)
    assert printed == "[]\nset()\n"
