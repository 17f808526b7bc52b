"""Checkpoints and records on a real API server, under the least Role that an election needs."""

import asyncio
import json
import logging
import signal

import pytest

from aioleader import BackendError, Election
from tests.support.admission import annotation_policy
from tests.support.cluster import SCHEDULER_LEADS
from tests.support.interlude import check_state_and_records_survive
from tests.support.probes import leads, logged, renews
from tests.support.replicas import AMPLE, LEASE
from tests.support.waiting import eventually, wait_until

STATE = "aioleader/state"
SECRET = "hunter2"


@pytest.fixture
def election(account, caplog):
    caplog.set_level(logging.DEBUG, "aioleader")
    return Election(LEASE, backend=account.backend(), **AMPLE)


@pytest.fixture
def annotations(cluster, namespace):
    return lambda: cluster.lease(namespace, LEASE)["metadata"]["annotations"]


async def refusal_of_a_save(election, annotations, caplog, value):
    """Save `value` in a job, whose error is logged. Return that error, having checked the rest."""
    async with election.running():
        term = await leads(election)
        await term.save("cursor", 1)

        @election.job(on_error="restart")
        async def relay(term):
            if election.report().jobs["relay"].failures < 2:
                await term.save("cursor", value)

        await eventually(lambda: election.report().jobs["relay"].state == "done")
        error = election.report().jobs["relay"].error
        await renews(term, 2)
        assert await term.load("cursor") == 1
        assert json.loads(annotations()[STATE])["values"] == {"cursor": 1}
        await term.save("cursor", 2)
    assert json.loads(annotations()[STATE])["values"] == {"cursor": 2}
    assert isinstance(error, BackendError)
    assert error.refused
    assert str(error) in caplog.text
    assert SECRET not in caplog.text
    return str(error)


@pytest.mark.parametrize(
    "quote",
    # The last case uses CEL's strings.quote(), which Kubernetes 1.29 lacks.
    ["''", "value", r"""'"' + value.replace('"', '\\"') + '"'"""],
    ids=["in its own words", "repeating the value", "quoting the value"],
)
async def test_a_save_that_a_policy_denies_raises_costs_no_term_and_logs_no_value(
    election, annotations, cluster, namespace, caplog, quote
):
    with annotation_policy(cluster, namespace, STATE, SECRET, f"'No passwords here ' + {quote}"):
        message = await refusal_of_a_save(election, annotations, caplog, {"password": SECRET})
    assert f"ValidatingAdmissionPolicy '{namespace}'" in message
    assert "No passwords here" in message


async def test_a_save_past_the_servers_limit_raises_costs_no_term_and_logs_no_value(
    election, annotations, cluster, namespace, caplog
):
    cluster.create_lease(namespace, LEASE, annotations={"example.com/notes": "x" * 250 * 1024})
    message = await refusal_of_a_save(election, annotations, caplog, SECRET * 1500)
    assert "metadata.annotations: Too long" in message


async def test_the_leader_overwrites_stale_checkpoints_from_an_outside_edit(
    election, annotations, cluster, namespace, caplog
):
    async def apply(copy):
        manifest = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": LEASE, "namespace": namespace, "annotations": copy},
        }
        arguments = ["apply", "--validate=false", "-f-"]
        await asyncio.to_thread(cluster.kubectl, *arguments, stdin=json.dumps(manifest))

    runs = []

    @election.schedule(every=1, missed="all")
    async def billing(run):
        runs.append(run.due)

    async with election.running():
        term = await leads(election)
        await term.save("cursor", 1)
        await eventually(lambda: "aioleader/schedules" in annotations())
        stale = {name: annotations()[name] for name in (STATE, "aioleader/schedules")}
        await term.save("cursor", 2)
        fresh, before = annotations()[STATE], len(runs)
        await eventually(lambda: len(runs) > before + 1)

        await apply(stale)
        await eventually(lambda: len(logged(caplog, "This replica has a copy")) == 2)
        assert await term.load("cursor") == 2
        await eventually(lambda: annotations()[STATE] == fresh)
        before = len(runs)
        await eventually(lambda: len(runs) > before)
        await renews(term)
    assert runs == sorted(set(runs))


async def test_checkpoints_and_schedule_records_survive_the_term_of_a_go_replica(
    account, cluster, namespace
):
    def spec():
        return cluster.lease(namespace, LEASE)["spec"]

    def go_leads():
        with cluster.scheduler(namespace, LEASE, 90, 60, 0.3) as go:
            go.wait_for(SCHEDULER_LEADS, 60)
            seen = spec()
            wait_until(lambda: spec() != seen)
            go.signal(signal.SIGTERM)
            wait_until(lambda: not cluster.holder(namespace, LEASE))

    await check_state_and_records_survive(go_leads, backend=account.backend())
    assert not account.requests(status=403)
