"""Choosing the leader from the command line: `resign --to`, ranks, and what `status` shows."""

import asyncio
import contextlib
import json
import signal

import pytest

from aioleader import BackendError, Election
from aioleader._cli.options import Where
from aioleader._cli.resign.command import _resign
from aioleader._core.wire import INVITATION_ANNOTATION, RESIGN_ANNOTATION
from aioleader.backends import KubernetesBackend
from aioleader.backends._kubernetes.store import LeaseStore
from tests.cli.leases import claim, failing_first, spec
from tests.cli.test_resign import WORK
from tests.cli.test_status import rows
from tests.support.waiting import eventually


@pytest.fixture
async def join():
    async def join(identity, **options):
        election = Election("job", identity=identity, **options)
        await stack.enter_async_context(election.running())
        await eventually(lambda: election.report().holder)
        return election

    async with contextlib.AsyncExitStack() as stack:
        yield join


async def test_the_named_successor_leads_though_another_has_a_better_rank(
    account, join, run, monkeypatch
):
    config = account("job")()
    for rank, identity in enumerate("abc"):
        monkeypatch.setenv("POD_NAME", f"pod-{identity}")
        await join(identity, rank=rank, backend=KubernetesBackend(kubeconfig=config, events=False))
    result = await run("resign", "job", "--to=pod-c", "--kubeconfig", config)
    assert result.status == 0, result.stderr
    assert result.stdout.startswith("Inviting pod-c to take job from a.\nc leads now")
    header, row = rows((await run("status", "job", "--kubeconfig", config)).stdout)
    assert (header[-2:], row[2], row[-1]) == (["TRANSITIONS", "RANK"], "c", "2")


async def test_an_absent_successor_or_the_holder_itself_costs_the_holder_nothing(
    local_or_postgres, join, run
):
    a, _ = await join("a"), await join("web-1_0badf00d")
    async with a.lead() as term:
        absent = await run("resign", "job", "--to=nobody", "--timeout=200ms")
        assert (absent.status, "'nobody' did not accept within 0.2 s" in absent.stderr) == (1, True)
        itself = await run("resign", "job", "--to=a")
        assert (itself.status, itself.stdout) == (0, "a leads already.\n")
        assert "--to='' names no replica" in (await run("resign", "job", "--to=")).stderr
        assert term.valid
    moved = await run("resign", "job", "--to=web-1", "-ojson")
    assert json.loads(moved.stdout) == {"name": "job", "previous": "a", "holder": "web-1_0badf00d"}


async def test_a_successor_named_worker_does_not_match_a_replica_named_worker_2(
    local_or_postgres, join, run
):
    first, _ = await join("a"), await join("worker_2")
    async with first.lead():
        result = await run("resign", "job", "--to=worker", "--timeout=200ms")
    assert (result.status, "'worker' did not accept" in result.stderr) == (1, True)


@pytest.fixture
def annotations(cluster, namespace):
    """Those of a Lease whose holder is frozen, and so withdraws no invitation."""
    cluster.create_lease(namespace, "job", spec("a"), annotations=claim("a"))
    return lambda: parsed(cluster.lease(namespace, "job")["metadata"]["annotations"])


def parsed(annotations):
    return {key: json.loads(text) for key, text in annotations.items()}


@pytest.mark.parametrize("lost_replies", [0, 1])
def test_the_command_withdraws_an_invitation_that_the_holder_does_not_withdraw(
    cli, annotations, kubeconfig, monkeypatch, lost_replies
):
    write = failing_first(LeaseStore.write, BackendError("reset"), lost_replies, after_effect=True)
    monkeypatch.setattr(LeaseStore, "write", write)
    result = cli("resign", "job", "--to=b", "--timeout=100ms", "--kubeconfig", kubeconfig)
    assert (result.status, "so a keeps the Lease" in result.stderr) == (1, True)
    assert write.calls >= 2
    assert annotations() == parsed(claim("a"))


async def test_an_interrupted_command_withdraws_its_invitation(annotations, kubeconfig):
    where = Where(None, None, None, str(kubeconfig))
    command = asyncio.create_task(_resign(where, "job", 60, as_json=True, to="b"))
    await eventually(lambda: INVITATION_ANNOTATION in annotations())
    command.cancel()
    await asyncio.wait([command])
    assert (command.cancelled(), annotations()) == (True, parsed(claim("a")))


@pytest.fixture
def before_withdrawal(monkeypatch):
    write, actions = LeaseStore.write, []

    async def act_first(store, name, record, **options):
        if record.invitation is None:
            actions[0]()
        return await write(store, name, record, **options)

    monkeypatch.setattr(LeaseStore, "write", act_first)
    return actions.append


def test_an_acceptance_that_is_stored_before_the_withdrawal_takes_effect(
    cli, annotations, before_withdrawal, cluster, namespace, kubeconfig
):
    invitation = {"v": 1, "term": "t-1", "transitions": 0, "to": "b", "acceptedBy": "b"}
    accepted = {
        INVITATION_ANNOTATION: json.dumps(invitation),
        RESIGN_ANNOTATION: '{"v":1,"term":"t-1"}',
    }
    patch = {"metadata": {"annotations": accepted}}
    before_withdrawal(lambda: cluster.patch_lease(namespace, "job", patch))
    result = cli("resign", "job", "--to=b", "--timeout=100ms", "--kubeconfig", kubeconfig)
    assert "The request to resign remains" in result.stderr
    assert annotations() == parsed(claim("a") | accepted)


def test_resign_to_fails_if_a_replica_other_than_the_successor_takes_the_lease(
    cli, annotations, before_withdrawal, cluster, namespace, kubeconfig, monkeypatch
):
    monkeypatch.setattr("aioleader._cli.resign.invitation.invitation_wait", lambda _: 0)
    patch = {"metadata": {"annotations": claim("c", "t-2")}, "spec": spec("c")}
    before_withdrawal(lambda: cluster.patch_lease(namespace, "job", patch))
    result = cli("resign", "job", "--to=b", "--kubeconfig", kubeconfig)
    assert (result.status, "c took the Lease before b did" in result.stderr) == (1, True)


def test_a_withdrawal_that_fails_is_reported_as_an_error(
    cli, annotations, before_withdrawal, kubeconfig
):
    def refuse():
        raise BackendError("denied", status=403, refused=True)

    before_withdrawal(refuse)
    result = cli("resign", "job", "--to=b", "--timeout=0", "--kubeconfig", kubeconfig)
    assert (result.status, "may yet be accepted (denied)" in result.stderr) == (1, True)


async def test_run_preempts_a_worse_rank(local, join, start, run):
    await join("a", rank=3)
    better = start("run", "job", "--identity=b", "--rank=1", "--preempt-after=100ms", *WORK)
    await eventually(lambda: better.find("^working"), 60)
    shown = json.loads((await run("status", "job", "-ojson")).stdout)
    assert (shown["holder"], shown["holderRank"]) == ("b", 1)
    better.signal(signal.SIGTERM)
    assert better.wait() == 143


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--rank=-1", 1, "--rank=-1 is no rank"),
        ("--rank=1.5", 2, "'--rank'"),
        ("--preempt-after=1m", 1, "so it needs one: add --rank=0 here"),
    ],
)
def test_a_wrong_rank_names_its_flag(cli, local, flag, status, message):
    result = cli("run", "job", flag, "--", "true")
    assert (result.status, message in result.stderr) == (status, True), result.stderr
