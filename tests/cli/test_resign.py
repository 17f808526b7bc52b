import json
import signal

import pytest

from aioleader import BackendError
from aioleader._core.wire import RESIGN_ANNOTATION, TERM_ANNOTATION
from aioleader.backends._kubernetes.store import LeaseStore
from tests.cli.leases import claim, failing_first, spec
from tests.support.waiting import wait_until

WORK = ["--lease-duration=10m", "--", "sh", "-c", "echo working; exec sleep 600"]


@pytest.fixture(params=["local", "postgres", "kubernetes"])
def flags(request):
    if request.param != "kubernetes":
        return [f"--backend={request.param}"]
    return ["--kubeconfig", request.getfixturevalue("account")("job")()]


def test_the_holder_stops_and_the_new_holder_is_printed(start, cli, flags):
    first = start("run", "job", "--identity=a", *flags, *WORK)
    first.wait_for("^working", 60)
    second = start("run", "job", "--identity=b", *flags, *WORK)
    second.wait_for("waiting: a leads", 60)
    result = cli("resign", "job", *flags)
    assert result.status == 0
    assert result.stdout.startswith("Asked a to resign from job.\nb leads now")
    assert first.wait() == 75
    second.wait_for("^working")
    second.signal(signal.SIGTERM)
    assert second.wait() == 143  # Not 75: the request did not carry over to its term.


def test_resign_reports_that_there_is_no_other_candidate(start, cli, local, monkeypatch):
    monkeypatch.setattr("aioleader._cli.resign.handover.FREE_SHARE", 0)
    only = start("run", "job", "--identity=a", *WORK)
    only.wait_for("^working")
    result = cli("resign", "job")
    assert result.status == 1
    assert "a released the Lease, but no other candidate" in result.stderr
    assert "nobody holds job" in cli("resign", "job").stderr


@pytest.mark.parametrize("annotations", [{}, claim("predecessor")], ids=["bare", "carried along"])
def test_resign_refuses_to_ask_a_client_go_holder(cli, cluster, namespace, kubeconfig, annotations):
    before = cluster.create_lease(namespace, "job", spec("go_1"), annotations=annotations)
    result = cli("resign", "job", "--kubeconfig", kubeconfig)
    assert result.status == 1
    assert "go_1 cannot be asked to resign" in result.stderr
    assert cluster.lease(namespace, "job") == before


@pytest.mark.parametrize(
    ("renewed", "why"), [(0, "request to resign remains"), (7200, "probably gone")]
)
def test_a_holder_that_does_not_answer_keeps_the_lease(
    cli, cluster, namespace, kubeconfig, renewed, why
):
    before = cluster.create_lease(
        namespace, "job", spec("a", renewed=renewed), annotations=claim("a")
    )
    result = cli("resign", "job", "--timeout=200ms", "--kubeconfig", kubeconfig)
    assert result.status == 1
    assert why in result.stderr
    after = cluster.lease(namespace, "job")
    assert after["spec"] == before["spec"]
    annotations = {key: json.loads(text) for key, text in after["metadata"]["annotations"].items()}
    assert annotations == {
        TERM_ANNOTATION: json.loads(claim("a")[TERM_ANNOTATION]),
        RESIGN_ANNOTATION: {"v": 1, "term": "t-1"},
    }


@pytest.mark.parametrize(("term", "asked"), [("t-1", True), ("t-2", False)])
def test_a_request_gets_past_a_renewal_but_not_into_a_new_term(
    cli, cluster, namespace, kubeconfig, monkeypatch, term, asked
):
    cluster.create_lease(namespace, "job", spec("a"), annotations=claim("a"))
    write = LeaseStore.write

    async def lose_one_race(*args, **options):
        monkeypatch.setattr(LeaseStore, "write", write)
        patch = {"metadata": {"annotations": claim("a", term)}, "spec": spec("a")}
        cluster.patch_lease(namespace, "job", patch)
        return await write(*args, **options)

    monkeypatch.setattr(LeaseStore, "write", lose_one_race)
    cli("resign", "job", "--timeout=0", "--kubeconfig", kubeconfig)
    annotations = cluster.lease(namespace, "job")["metadata"]["annotations"]
    assert (RESIGN_ANNOTATION in annotations) == asked


def test_a_request_for_an_earlier_term_is_ignored(start, cluster, namespace, kubeconfig):
    holder = start("run", "job", "--kubeconfig", kubeconfig, "--retry-period=100ms", *WORK)
    holder.wait_for("^working", 60)
    request = {RESIGN_ANNOTATION: json.dumps({"v": 1, "term": "earlier"})}
    cluster.patch_lease(namespace, "job", {"metadata": {"annotations": request}})
    renewed = cluster.lease(namespace, "job")["spec"]["renewTime"]
    wait_until(lambda: cluster.lease(namespace, "job")["spec"]["renewTime"] != renewed)
    holder.signal(signal.SIGTERM)
    assert holder.wait() == 143
    assert "resign" not in holder.stderr


def test_neither_the_old_nor_the_new_holder_can_inject_terminal_codes(
    start, cluster, namespace, kubeconfig
):
    old, new = "a\x07\x9b2J", "b\x07\x9b2J"
    cluster.create_lease(namespace, "job", spec(old), annotations=claim(old))
    resign = start("resign", "job", "--kubeconfig", kubeconfig)
    resign.wait_for("^Asked", 60)
    cluster.patch_lease(namespace, "job", {"spec": spec(new)})
    assert resign.wait() == 0
    assert resign.stdout.count(r"\x07\x9b2J") == 2


@pytest.mark.parametrize(
    ("error", "stored"),
    [(BackendError("too many requests", status=429), False), (BackendError("reset"), True)],
    ids=["429", "lost reply"],
)
def test_a_request_to_resign_is_retried_after_a_temporary_failure(
    cli, cluster, namespace, kubeconfig, monkeypatch, error, stored
):
    cluster.create_lease(namespace, "job", spec("a"), annotations=claim("a"))
    write = failing_first(LeaseStore.write, error, 1, after_effect=stored)
    monkeypatch.setattr(LeaseStore, "write", write)
    assert "Asked a" in cli("resign", "job", "--timeout=0", "--kubeconfig", kubeconfig).stdout
    assert RESIGN_ANNOTATION in cluster.lease(namespace, "job")["metadata"]["annotations"]


def test_a_handover_that_follows_a_lost_reply_is_reported(
    cli, cluster, namespace, kubeconfig, monkeypatch
):
    cluster.create_lease(namespace, "job", spec("a"), annotations=claim("a"))
    write = LeaseStore.write

    async def hand_over_and_lose_the_reply(*args, **options):
        monkeypatch.setattr(LeaseStore, "write", write)
        await write(*args, **options)
        patch = {"metadata": {"annotations": claim("b", "t-2")}, "spec": spec("b")}
        cluster.patch_lease(namespace, "job", patch)
        raise BackendError("reset")

    monkeypatch.setattr(LeaseStore, "write", hand_over_and_lose_the_reply)
    assert "b leads now" in cli("resign", "job", "--kubeconfig", kubeconfig).stdout
