"""A problem that repeats is logged once, or once in a period."""

import asyncio
import logging

import pytest

from aioleader import BackendError
from aioleader._log import MAX_CAUSES, LogLimiter


def test_each_cause_is_a_warning_once_and_then_a_debug_message(caplog):
    caplog.set_level(logging.DEBUG, "aioleader")
    limiter = LogLimiter()
    for cause in ("full", "full", "gone", "full"):
        limiter.warn(cause, "the disk is %s", cause)
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", "the disk is full"),
        ("DEBUG", "the disk is full"),
        ("WARNING", "the disk is gone"),
        ("DEBUG", "the disk is full"),
    ]


def test_errors_are_one_cause_if_their_type_and_status_agree():
    limiter = LogLimiter()
    assert limiter.allows(BackendError("first try", status=503))
    assert not limiter.allows(BackendError("second try", status=503))
    assert limiter.allows(BackendError("second try", status=403))
    assert limiter.allows(OSError("first try"))
    assert not limiter.allows(OSError("second try"))


def test_a_problem_that_comes_back_after_a_reset_is_logged_again():
    limiter = LogLimiter()
    assert not limiter.reset()
    assert limiter.allows()
    assert limiter.reset()
    assert limiter.allows()


def test_the_oldest_cause_is_forgotten_so_that_memory_stays_bounded():
    limiter = LogLimiter()
    assert all(limiter.allows(number) for number in range(MAX_CAUSES + 1))
    assert not limiter.allows(1)
    assert limiter.allows(0)


@pytest.mark.looptime
async def test_a_lasting_problem_is_logged_once_in_each_period():
    limiter, allowed_at = LogLimiter(period=60), []
    for second in range(0, 200, 25):
        if limiter.allows():
            allowed_at.append(second)
        await asyncio.sleep(25)
    assert allowed_at == [0, 75, 150]
