"""The log names what is too slow, and its limit. On virtual time."""

import asyncio

import pytest

from aioleader.backends._memory import MemoryStore

pytestmark = pytest.mark.looptime


def delay_writes(monkeypatch, seconds):
    async def write(store, name, record, **options):
        await asyncio.sleep(seconds)
        return await real_write(store, name, record, **options)

    real_write = MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)


@pytest.mark.parametrize("delay", [5.1, 9])
async def test_the_log_warns_of_slow_writes_and_gives_their_limit(
    candidate, monkeypatch, caplog, delay
):
    delay_writes(monkeypatch, delay)
    async with candidate("a").running():
        await asyncio.sleep(50)
    warning = f"a write took {delay:.1f} s, and a term survives only round trips under 5 s"
    assert sum(each.startswith("work: the backend is slow") for each in caplog.messages) == 1
    assert warning in caplog.text
    assert all(warning in each for each in caplog.messages if "lost leadership" in each)


async def test_writes_well_within_their_limit_get_no_warning(candidate, monkeypatch, caplog):
    delay_writes(monkeypatch, 1)
    async with candidate("a").running():
        await asyncio.sleep(50)
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


async def test_an_outage_is_not_taken_for_a_slow_backend(fake, candidate, monkeypatch, caplog):
    async with candidate("a", lease_duration=120).running() as election:
        await asyncio.sleep(1)
        fake.cut_off(election)
        await asyncio.sleep(60)
        fake.heal(election)
        await asyncio.sleep(30)
        assert "backend request failed" in caplog.text
        assert "is slow" not in caplog.text

        delay_writes(monkeypatch, 21)
        await asyncio.sleep(60)
        assert "the backend is slow: a write took 21.0 s" in caplog.text


async def test_a_slow_event_loop_is_logged_once_for_all_its_elections(candidate, suspend, caplog):
    async with candidate("a").running(), candidate("b").running():
        for _ in range(30):
            suspend(0.9)  # To a term, that is an iteration of the event loop that took 0.9 s.
            await asyncio.sleep(0)
    (warning,) = (each for each in caplog.messages if each.startswith("work: the event loop"))
    assert "one iteration took 0.90 s, and iterations of 0.83 s" in warning


async def test_a_wait_far_longer_than_usual_is_logged_as_a_warning(fake, candidate, caplog):
    async with candidate("a").running():
        fake.hand_over("work")
        await asyncio.sleep(100)
    (warning,) = (each for each in caplog.records if "far longer" in each.message)
    assert warning.levelname == "WARNING"
    assert "2147483647 s" in warning.message
