import json
import signal

import pytest

from aioleader._core.record import RESIGN_ANNOTATION, TERM_ANNOTATION
from aioleader._kube.leases import LeaseStore
from tests.cli.test_status import spec

WORK = ["--lease-duration=10m", "--", "sh", "-c", "echo working; exec sleep 600"]


def claim(holder, term="t-1"):
    fields = {"v": 1, "term": term, "write": 1, "duration": 600, "holder": holder}
    return {TERM_ANNOTATION: json.dumps(fields)}


@pytest.fixture(params=["local", "kubernetes"])
def flags(request):
    if request.param == "local":
        return ["--backend=local"]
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


def test_with_no_other_candidate_it_says_so(start, cli, local):
    only = start("run", "job", "--identity=a", "--lease-duration=6s", *WORK[1:])
    only.wait_for("^working")
    result = cli("resign", "job")
    assert result.status == 1
    assert "a released the Lease, but no other candidate" in result.stderr
    assert "nobody holds job" in cli("resign", "job").stderr


@pytest.mark.parametrize("annotations", [{}, claim("predecessor")], ids=["bare", "carried along"])
def test_a_go_holder_is_left_alone(cli, cluster, namespace, kubeconfig, annotations):
    before = cluster.create_lease(namespace, "job", spec("go_1"), annotations=annotations)
    result = cli("resign", "job", "--kubeconfig", kubeconfig)
    assert result.status == 1
    assert "go_1 cannot be asked to resign" in result.stderr
    assert cluster.lease(namespace, "job") == before


@pytest.mark.parametrize(("renewed", "why"), [(0, "The request stands"), (7200, "probably gone")])
def test_a_holder_that_does_not_answer_keeps_its_claim(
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
