"""Shards in real processes, on the local backend."""

import os
import signal
from pathlib import Path

import pytest

from tests.shards.crew import Crew
from tests.support.replicas import AMPLE, timings


def test_signals_hand_shards_on_after_their_cleanup_and_a_death_at_once(spawn):
    crew = Crew(spawn, 12, backend="local", fast_failover=True, **AMPLE)
    members = [crew.start() for _ in range(4)]
    crew.wait_until_even(members)
    for number, status in [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)]:
        leaver = members.pop()
        leaver.signal(number)
        assert leaver.wait() == status
        assert len(leaver.find("^cleaned")) == len(leaver.find("^starts")) >= 3
        assert not leaver.find("ERROR")
        crew.wait_until_even(members)
    crew.kill(members.pop())
    crew.wait_until_even(members)
    members[0].wait_for("there is proof that .* has died")


def test_exit_on_overrun_ends_a_process_whose_work_blocks_the_loop(spawn):
    crew = Crew(spawn, 1, backend="local", exit_on="overrun", **timings(4, 2, 0.5))
    process = crew.start(blocks=True)
    assert process.wait() == 1
    assert process.find("^starts")
    assert not process.find("Traceback")


@pytest.mark.parametrize("exit_on", ["loss", "overrun"])
def test_a_move_is_no_loss_and_a_lost_seat_ends_the_process_only_if_asked(spawn, exit_on):
    crew = Crew(spawn, 2, backend="local", **AMPLE)
    first = crew.start(exit_on=exit_on)
    crew.wait_until_even([first])
    crew.wait_until_even([first, crew.start()])
    Path(os.environ["AIOLEADER_LOCAL_PATH"]).unlink()
    first.wait_for("lost its own Lease")
    if exit_on == "overrun":
        first.wait_for("^cleaned 0")
        first.signal(signal.SIGTERM)
    assert first.wait() == {"loss": 1, "overrun": 143}[exit_on]
    assert len(first.find("^cleaned")) == 2
