"""APScheduler and Celery beat."""

import asyncio
import os
import runpy
import signal
import sysconfig
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from apscheduler.triggers.cron import CronTrigger

import aioleader
from aioleader.testing import FakeCluster

DAY = 86400


@pytest.mark.looptime
async def test_the_schedule_runs_apschedulers_slots_and_loses_none_at_a_handover(
    folder, monkeypatch, capsys
):
    # Virtual time skips no renewal, so these are made rare.
    monkeypatch.setattr(aioleader, "Election", partial(aioleader.Election, lease_duration=DAY // 4))
    old, new = (runpy.run_path(str(folder / "reports.py"))["election"] for _ in range(2))
    cluster, start = FakeCluster(), datetime(2027, 3, 23, tzinfo=UTC)  # The clocks change on 28.
    cluster.set_time(start)
    with cluster.as_default():
        async with old.running():
            await asyncio.sleep(DAY)
            async with new.running():
                cluster.kill(old)
                await asyncio.sleep(2 * 3600)
                assert not new.is_leader  # A slot has just passed with no leader.
                await asyncio.sleep(7 * DAY)

    trigger = CronTrigger(day_of_week="mon-fri", hour=2, minute=30, timezone="Europe/Berlin")
    expected = []
    for _ in range(7):
        due = trigger.get_next_fire_time(None, start)
        expected.append(f"reporting for {due}")
        start = due + timedelta(seconds=1)
    assert capsys.readouterr().out.splitlines() == expected


TASKS = """
import os, celery, celery.schedules
class UntilToldToRest(celery.schedules.schedule):
    def is_due(self, last_run_at):
        if not os.path.exists("rest"):
            return super().is_due(last_run_at)
        os.write(1, b"resting\\n")
        return False, 3600
app = celery.Celery(broker="memory://")
app.conf.beat_schedule = {"tick": {"task": "tasks.tick", "schedule": UntilToldToRest(0.5)}}
"""


def test_one_celery_beat_sends_tasks_and_hands_over_on_sigterm(spawn, folder):
    def start(name):
        (folder / name).mkdir()
        (folder / name / "tasks.py").write_text(TASKS)
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        env = {"PATH": path, "AIOLEADER_BACKEND": "local", "CELERY_BROKER_URL": None}
        return spawn(["sh", folder / "beat.sh"], cwd=folder / name, env=env)

    first = start("first")
    first.wait_for("Sending due task tick", 90)
    second = start("second")
    waiting = second.wait_for("waiting: .* leads", 60)
    first.wait_for("Sending due task tick", after=waiting.time)
    assert not second.find("leading as|beat: Starting")
    # Beat's own handler can deadlock on the broker's lock if the signal interrupts a send.
    (folder / "first" / "rest").touch()
    first.wait_for("^resting")
    first.signal(signal.SIGTERM)
    assert first.wait() == 0
    second.wait_for("Sending due task tick", 90)
    assert not second.find("taking over")
