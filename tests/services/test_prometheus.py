"""The metrics. Those of several workers are tested with the workers."""

import asyncio
import contextlib
import gc
import re
import time
import weakref
from functools import partial

import pytest
from prometheus_client import REGISTRY, CollectorRegistry

from aioleader import Election
from aioleader.prometheus import instrument
from tests.support.paths import CHECKOUT
from tests.support.waiting import eventually

STATUS = "leader_election_master_status"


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
    async def lead_once(number):
        election = instrumented(name.format(number))
        async with election.running():
            await election.leading.wait()
        return weakref.ref(election)

    elections = [await lead_once(number) for number in range(100)]
    await asyncio.sleep(1)
    gc.collect()
    assert [each() for each in elections if each()] == []
    samples = [sample for family in registry.collect() for sample in family.samples]
    assert sum(s.value for s in samples if s.name == "aioleader_terms_begun_total") == 100
