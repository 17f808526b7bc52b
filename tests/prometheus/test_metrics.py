"""The metrics. Those of several workers are tested with the workers."""

import asyncio
import contextlib
import gc
import re
import time
import weakref
from datetime import UTC, datetime
from functools import partial

import pytest
from prometheus_client import REGISTRY, CollectorRegistry

from aioleader import Election
from aioleader._core.saved import Section
from aioleader.prometheus import instrument
from tests.support.fake_lease import annotate
from tests.support.paths import CHECKOUT
from tests.support.waiting import eventually

STATUS = "leader_election_master_status"
FAILURES = "aioleader_job_failures_total"
MISSED, ABANDONED = (f"aioleader_schedule_{each}_runs_total" for each in ("missed", "abandoned"))
LAST_SUCCESS, NEXT_RUN = (
    f"aioleader_schedule_{each}_timestamp_seconds" for each in ("last_success", "next_run")
)
START = datetime(2027, 1, 1, tzinfo=UTC)


async def idle(term):
    pass


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def value(registry):
    return lambda metric, **labels: registry.get_sample_value(metric, {"name": "web", **labels})


@pytest.fixture
def instrumented(fake, registry):
    def instrumented(name="web", **options):
        election = Election(name, backend=fake, **options)
        instrument(election, registry=registry)
        return election

    return instrumented


def test_every_series_starts_at_zero(instrumented, registry, value):
    instrumented()
    samples = [sample for family in registry.collect() for sample in family.samples]
    assert {sample.value for sample in samples if not sample.name.endswith("_created")} == {0}
    assert value(STATUS) == value("aioleader_terms_ended_total", reason="deadline") == 0


def test_jobs_start_at_zero_whether_added_before_or_after_instrument(fake, registry):
    election = Election("web", backend=fake)
    election.job(idle)
    election.schedule(every=60, name="early")(idle)
    instrument(election, registry)
    election.job(idle)
    election.schedule(every=60, name="late")(idle)
    found = {
        (sample.name, sample.labels.get("job_name") or sample.labels["schedule"]): sample.value
        for family in registry.collect()
        for sample in family.samples
        if {"job_name", "schedule"} & set(sample.labels) and not sample.name.endswith("_created")
    }
    assert set(found.values()) == {0}
    expected = [(FAILURES, "idle"), (FAILURES, "idle#2")]
    for metric in (FAILURES, MISSED, ABANDONED, LAST_SUCCESS, NEXT_RUN):
        expected += [(metric, "early"), (metric, "late")]
    assert set(expected) <= set(found)
    assert [metric for metric, job in found if job == "idle"] == [FAILURES]


@pytest.mark.looptime
async def test_a_schedules_times_failures_and_dropped_runs_are_exported(
    instrumented, registry, fake
):
    fake.set_time(START)
    election = instrumented("work")

    @election.schedule(every=100, attempts=2)
    async def bill(run):
        if (run.due - START).total_seconds() == 200:
            raise KeyError

    def exported():
        def get(metric, label="schedule"):
            return registry.get_sample_value(metric, {"name": "work", label: "bill"})

        times = [round(get(each) - START.timestamp()) for each in (LAST_SUCCESS, NEXT_RUN)]
        return [*times, get(FAILURES, "job_name"), get(ABANDONED), get(MISSED)]

    async with election.running():
        await asyncio.sleep(250)
    assert exported() == [100, 300, 2, 1, 0]
    await asyncio.sleep(400)
    async with election.running():
        await asyncio.sleep(10)
    assert exported() == [650, 700, 2, 1, 3]
    annotate(fake, "garbled", Section.SCHEDULES)
    async with election.running():
        await asyncio.sleep(100)
    assert exported()[:2] == [650, 700]  # So the alert for an overdue schedule fires.


@pytest.mark.looptime
async def test_a_follower_exports_a_schedules_run_in_progress_last_failure_and_pause(fake):
    fake.set_time(START)
    registry = CollectorRegistry()
    leader, follower = (Election("web", backend=fake) for _ in range(2))
    instrument(follower, registry)

    async def bill(run):
        await asyncio.sleep(30)
        raise KeyError

    def gauge(metric, **labels):
        labels |= {"name": "web", "schedule": "bill"}
        value = registry.get_sample_value(f"aioleader_schedule_{metric}", labels)
        return round(value - START.timestamp() if value and "timestamp" in metric else value)

    for election in (leader, follower):
        election.schedule(every=100, attempts=1)(bill)
    async with leader.running():
        await leader.leading.wait()
        async with follower.running():
            await asyncio.sleep(110)
            assert gauge("running_since_timestamp_seconds") == 100
            await asyncio.sleep(40)
            assert gauge("running_since_timestamp_seconds") == 0
            assert gauge("last_run_timestamp_seconds") == 100
            assert gauge("last_failure_timestamp_seconds") == 130
            assert (gauge("last_duration_seconds"), gauge("consecutive_failures")) == (30, 1)
            assert [gauge("last_outcome", outcome=each) for each in ("failed", "succeeded")] == [
                1,
                0,
            ]

            await follower.schedules["bill"].pause()
            await asyncio.sleep(10)
            assert gauge("paused_since_timestamp_seconds") == 150
            assert gauge("next_run_timestamp_seconds") == 0  # Or the schedule would seem overdue.
            await follower.schedules["bill"].resume()
            await asyncio.sleep(10)
            assert gauge("paused_since_timestamp_seconds") == 0
            assert gauge("next_run_timestamp_seconds") == 200


def test_the_docs_name_exactly_the_metrics_that_exist(instrumented, registry):
    instrumented()
    page = (CHECKOUT / "docs/observability.md").read_text()
    named = re.findall(r"\b(?:aioleader|leader_election)_\w+", page)
    families = {re.sub("_(total|bucket)$", "", name) for name in named}
    assert families == {family.name for family in registry.collect()}


def test_the_default_registry_is_that_of_prometheus_client(fake):
    instrument(Election("default-registry", backend=fake))
    assert REGISTRY.get_sample_value(STATUS, {"name": "default-registry"}) == 0


@pytest.mark.looptime
async def test_terms_are_counted_once_and_by_reason(instrumented, registry, value, fake):
    election, ended = instrumented(), partial(value, "aioleader_terms_ended_total")
    instrument(election, registry)
    async with election.running():
        await election.leading.wait()
        assert value(STATUS) == 1
        await election.resign()
        assert value(STATUS) == 0
        await election.leading.wait()
        fake.hand_over("web")
        await eventually(lambda: not election.is_leader)
    assert value("aioleader_terms_begun_total") == 2
    assert [ended(reason=reason) for reason in ("resigned", "overwritten", "stopped")] == [1, 1, 0]


@pytest.mark.looptime
async def test_renewals_their_failures_and_an_overrun_are_counted(instrumented, value, fake):
    election, may_end = instrumented(), asyncio.Event()

    @election.job
    async def stubborn(term):
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await may_end.wait()

    async with election.running():
        await asyncio.sleep(9)
        renewals = value("aioleader_renewal_duration_seconds_count")
        early_failures = value("aioleader_renewal_failures_total")
        fake.cut_off(election)
        await asyncio.sleep(30)
        may_end.set()
    assert (renewals, early_failures) == (4, 0)
    assert value("aioleader_renewal_failures_total") > 0
    assert value("aioleader_terms_ended_total", reason="deadline") == 1
    assert value("aioleader_overruns_total") == 1


async def test_the_status_reads_the_clock_while_the_loop_is_blocked(instrumented, value):
    election = instrumented(lease_duration=2, renew_deadline=0.5, retry_period=0.1)
    async with election.running():
        await eventually(lambda: value(STATUS) == 1)
        time.sleep(0.6)
        assert value(STATUS) == 0


@pytest.mark.looptime
async def test_elections_share_a_registry_and_those_of_one_name_a_series(instrumented, value):
    first, second, _ = instrumented(), instrumented(), instrumented("mail")
    async with first.running():
        await first.leading.wait()
        async with second.running():
            assert (value(STATUS), value(STATUS, name="mail")) == (1, 0)
            await first.resign()
            await second.leading.wait()
            assert (value(STATUS), value("aioleader_terms_begun_total")) == (1, 2)


@pytest.mark.looptime
@pytest.mark.parametrize("name", ["web", "web-{}"])
async def test_short_lived_elections_are_counted_and_not_kept_alive(instrumented, registry, name):
    async def uses(election, run):
        pass

    async def lead_once(number):
        election = instrumented(name.format(number))
        election.schedule(every=60, name="bill")(partial(uses, election))
        async with election.running():
            await election.leading.wait()
        return weakref.ref(election)

    elections = [await lead_once(number) for number in range(100)]
    await asyncio.sleep(1)
    gc.collect()
    assert [each() for each in elections if each()] == []
    samples = [sample for family in registry.collect() for sample in family.samples]
    assert sum(s.value for s in samples if s.name == "aioleader_terms_begun_total") == 100
