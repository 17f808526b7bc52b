"""`term.save` and `term.load`, on virtual time."""

import asyncio
import datetime
import itertools
import json
import logging

import pytest

from aioleader import BackendError, ConfigurationError, LeadershipLost, leader
from aioleader._core.saved import Saved, Section
from tests.support.fake_lease import annotate, intercept_writes, lease, text, values

pytestmark = pytest.mark.looptime


@pytest.fixture
def lead(fake):
    return lambda **options: leader("work", backend=fake, **options)


async def test_the_next_leader_loads_what_the_last_one_saved(fake, lead):
    value = {"page": 3, "names": ["é", "\ud800", None], "done": False}
    async with lead() as term:
        assert (await term.load("cursor"), await term.load("cursor", default=0)) == (None, 0)
        assert text(fake) is None
        for key, each in {"cursor": value, "zero": 0, "pair": (1, 2), "gone": 1}.items():
            await term.save(key, each)
        await term.save("gone", None)
    async with lead() as term:
        loaded = [await term.load(key, "absent") for key in ("cursor", "zero", "pair", "gone")]
    assert loaded == [value, 0, [1, 2], "absent"]
    assert json.loads(text(fake))["seq"] == 5


async def test_save_and_load_copy_the_value(lead):
    async with lead() as term:
        await term.save("list", value := [1])
        value.append(2)
        (await term.load("list")).append(3)
        assert await term.load("list") == [1]


async def test_saves_that_wait_share_a_write_and_the_last_of_a_key_wins(fake, lead, monkeypatch):
    async with lead() as term:
        sent = intercept_writes(monkeypatch, lambda record: asyncio.sleep(0.01))
        await asyncio.gather(*(term.save(f"key {n % 10}", n) for n in range(50)))
        assert len(sent) == 2
        assert values(fake) == {f"key {n % 10}": n for n in range(40, 50)}


async def test_endless_saves_leave_a_gap_in_each_retry_period(lead, monkeypatch):
    async def slowly(record):
        times.append(asyncio.get_running_loop().time())
        await asyncio.sleep(0.01)

    times = []
    async with lead() as term:
        intercept_writes(monkeypatch, slowly)
        while not times or times[-1] < 9:
            await term.save("n", len(times))
    gaps = [start for start, end in itertools.pairwise(times) if end - start >= 0.2]
    assert len(gaps) == 4
    assert all(later - earlier < 2.05 for earlier, later in itertools.pairwise([0, *gaps]))


async def test_the_leader_overwrites_stale_checkpoints_from_an_outside_edit(fake, lead, caplog):
    async with lead() as term:
        await term.save("cursor", 1)
        stale = text(fake)
        await term.save("cursor", 2)
        for copy in (stale, None, "garbage"):
            annotate(fake, copy)
            await asyncio.sleep(0.1)
            assert await term.load("cursor") == 2
            await asyncio.sleep(2)
            assert values(fake) == {"cursor": 2}
        annotate(fake, stale)
    assert values(fake) == {"cursor": 2}  # The release wrote it.
    assert "aioleader/state was at save number 2, and is now at 1" in caplog.text


async def test_an_outside_edit_of_checkpoints_with_a_higher_sequence_number_is_kept(fake, lead):
    async with lead() as term:
        await term.save("a", 1)
        annotate(fake, '{"v":1,"seq":2,"values":{"b":2},"later":true}')
        await term.save("c", 3)
        assert await term.load("a") is None
    stored = json.loads(text(fake))
    assert stored.pop("written")["seq"] == 3
    assert stored == {"v": 1, "seq": 3, "values": {"b": 2, "c": 3}, "later": True}


async def test_saves_work_in_a_voluntary_cleanup_until_the_grace_ends(fake, candidate, diary):
    async def job(term):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(4)
            await term.save("cursor", "in time")
            await asyncio.sleep(2)
            with pytest.raises(LeadershipLost, match="stopped"):
                await term.save("cursor", "late")
            diary(await term.load("cursor"))

    async with candidate("a", shutdown_grace=5, on_started_leading=job).running():
        await asyncio.sleep(1)
    assert (diary, values(fake)) == (["in time"], {"cursor": "in time"})


async def test_a_save_that_cannot_be_confirmed_raises_and_is_not_written_later(fake, candidate):
    async with candidate("a").running() as a:
        await a.leading.wait()
        term = a.term
        fake.cut_off(a)
        with pytest.raises(LeadershipLost, match="deadline"):
            await term.save("cursor", 1)
        fake.heal(a)
        await a.leading.wait()
        for late in (term.save("cursor", 2), term.load("cursor")):
            with pytest.raises(LeadershipLost):
                await asyncio.wait_for(late, 1)
        await asyncio.sleep(5)
        assert text(fake) is None


@pytest.mark.parametrize("end", ["resignation", "loss"])
async def test_a_save_from_outside_the_work_raises_as_the_term_ends(fake, candidate, diary, end):
    job = diary.job("a", cleanup=3 if end == "loss" else 0)
    async with candidate("a", on_started_leading=job).running() as a:
        await asyncio.sleep(1)
        fake.cut_off(a)
        saving = asyncio.create_task(a.term.save("cursor", 1))
        await (a.resign() if end == "resignation" else asyncio.sleep(9.5))
        with pytest.raises(LeadershipLost):
            await asyncio.wait_for(saving, 0.1)


async def test_a_leader_that_was_frozen_cannot_save(fake, candidate, suspend):
    async with candidate("a").running() as a:
        await a.leading.wait()
        term = a.term
        suspend(11)
        with pytest.raises(LeadershipLost):
            await term.save("cursor", 1)
        await asyncio.sleep(5)
        assert text(fake) is None


@pytest.mark.parametrize("status", [403, 413, 422, 500])
async def test_a_save_that_the_server_refuses_raises_and_costs_no_term(
    fake, lead, monkeypatch, status
):
    async def refuse(record):
        if "bad" in (record.saved[Section.STATE].text or ""):
            raise BackendError("denied", status=status)

    async with lead() as term:
        intercept_writes(monkeypatch, refuse)
        for _ in range(30):
            with pytest.raises(BackendError, match="denied"):
                await term.save("cursor", "bad")
            await asyncio.sleep(1)
        await term.save("cursor", "good")
    assert values(fake) == {"cursor": "good"}


async def test_a_save_that_only_hangs_raises_and_costs_no_term(fake, lead, monkeypatch):
    async def hang(record):
        if record.saved[Section.STATE].text:
            await asyncio.sleep(10)
            raise BackendError("timed out")

    async with lead() as term:
        intercept_writes(monkeypatch, hang)
        with pytest.raises(BackendError, match="no answer"):
            await term.save("cursor", 1)
        await asyncio.sleep(30)
    assert text(fake) is None


async def test_saves_on_a_slow_link_all_land(fake, lead, monkeypatch):
    async with lead() as term:
        intercept_writes(monkeypatch, lambda record: asyncio.sleep(4.5))
        for number in range(5):
            await term.save("cursor", number)
    assert values(fake) == {"cursor": 4}


async def test_a_save_succeeds_after_a_short_outage(fake, candidate):
    async with candidate("a").running() as a:
        await a.leading.wait()
        fake.cut_off(a)
        asyncio.get_running_loop().call_later(6, fake.heal, a)
        await a.term.save("cursor", 1)
        assert values(fake) == {"cursor": 1}


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def holding_itself():
    value = []
    value.append(value)
    return value


def laughs():
    value = ["secret"]
    for _ in range(25):
        value = [value] * 10
    return value


BAD = {
    "a datetime is not JSON": [datetime.datetime.now(datetime.UTC)],
    "a bytes is not JSON": {"secret": b"secret"},
    "a key that is no str": {1: "secret"},
    "NaN": float("nan"),
    "endless number": [10**5000],
    "large data elsewhere": [10**5000] * 15_000,  # Turning these into digits would take seconds.
    "nested more than 32": nested(100_000),
    "holds itself": holding_itself(),
    "exceed its 16 KiB": "secret" * 1_000_000,
    "would exceed": laughs(),
    "16 KiB. Keep": "é" * 3000,
}


@pytest.mark.parametrize("problem", BAD)
async def test_saving_a_bad_value_raises_before_any_write_and_does_not_show_the_value(
    fake, lead, problem
):
    async with lead() as term:
        version = lease(fake).record.version
        with pytest.raises(ConfigurationError, match=f"cannot save 'cursor'.*{problem}") as error:
            await term.save("cursor", BAD[problem])
        await asyncio.sleep(1)
        assert lease(fake).record.version == version
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("key", ["", 7, None, "k" * 254])
async def test_a_bad_checkpoint_key_is_refused(lead, key):
    async with lead() as term:
        for call in (term.save(key, 1), term.load(key)):
            with pytest.raises(ConfigurationError, match="a str of 1 to 253"):
                await call


async def test_all_checkpoint_keys_share_the_size_limit_even_while_their_saves_wait(fake, lead):
    async with lead() as term:
        saves = [term.save(key, "x" * 6000) for key in "abc"]
        results = await asyncio.gather(*saves, return_exceptions=True)
        assert [type(each) for each in results] == [type(None), type(None), ConfigurationError]
        await term.save("a", None)
        await term.save("c", "x" * 6000)
    assert sorted(values(fake)) == ["b", "c"]


async def test_saves_at_once_encode_the_checkpoints_for_each_write_and_not_for_each_save(
    fake, lead, monkeypatch
):
    changed, encodings = Saved.changed, itertools.count()
    monkeypatch.setattr(
        Saved, "changed", lambda *args, **options: (next(encodings), changed(*args, **options))[1]
    )
    async with lead() as term:
        await asyncio.gather(*(term.save(f"key {n % 100}", n) for n in range(1000)))
    assert values(fake) == {f"key {n % 100}": n for n in range(900, 1000)}
    assert next(encodings) < 10


@pytest.mark.parametrize("stored", ["{", "[]", "[" * 100_000, '{"v":2,"seq":9,"values":{"a":1}}'])
async def test_unreadable_checkpoints_are_kept_in_the_lease_until_they_are_cleared(
    fake, lead, stored
):
    async with lead():
        pass
    annotate(fake, stored)
    async with lead() as term:
        for call in (term.load("a"), term.save("a", 2)):
            with pytest.raises(BackendError, match=r"garbled, or from a newer.*aioleader state"):
                await call
        await asyncio.sleep(5)
    assert text(fake) == stored
    async with lead() as term:
        annotate(fake, '{"v":1,"seq":10,"values":{}}')  # As `aioleader state --clear` leaves it.
        await asyncio.sleep(0.1)
        await term.save("a", 3)
    assert values(fake) == {"a": 3}


async def test_a_deleted_lease_is_restored_with_a_warning_and_no_value_is_logged(
    fake, candidate, caplog
):
    caplog.set_level(logging.DEBUG)
    async with candidate("a").running() as a, candidate("b").running():
        await a.leading.wait()
        await a.term.save("cursor", "secret")
        await asyncio.sleep(1)
        lease(fake).delete()
        await asyncio.sleep(20)
        assert values(fake) == {"cursor": "secret"}
    assert sum("This replica has a copy" in each for each in caplog.messages) == 2
    assert "work: restored aioleader/state at save number 1" in caplog.messages
    assert "saved data was lost" not in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.looptime(False)
@pytest.mark.parametrize("backend", ["local", "postgres", "standalone"])
async def test_checkpoints_work_on_the_backends_without_a_cluster(backend):
    async with leader("work", backend=backend) as term:
        await term.save("cursor", 1)
        assert await term.load("cursor") == 1
    async with leader("work", backend=backend) as term:
        assert await term.load("cursor") == (None if backend == "standalone" else 1)


@pytest.mark.looptime(False)
async def test_a_save_on_another_loop_is_refused_with_the_remedy(lead):
    async with lead() as term:
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await term.to_thread(asyncio.run, term.save("cursor", 1))
