"""What counts as proof in a pod's status."""

import pytest

from aioleader._core.proofs import hash_of, marks_of_dead

MARK = "aioleader-mark-" + "a1" * 16
ENDED = {"exitCode": 137, "reason": "Error", "message": f"words\n{MARK}\nmore words"}


def pod(state, *, when="state", kind="containerStatuses", status=(), **spec):
    return {"spec": spec, "status": {kind: [{"name": "main", when: state}], **dict(status)}}


@pytest.mark.parametrize("when", ["state", "lastState"])
@pytest.mark.parametrize("kind", ["containerStatuses", "initContainerStatuses"])
@pytest.mark.parametrize("reason", ["Error", "Completed", "OOMKilled"])
def test_an_ended_container_with_the_mark_is_proof(when, kind, reason):
    found = marks_of_dead(pod({"terminated": ENDED | {"reason": reason}}, when=when, kind=kind))
    assert found == {hash_of(MARK)}


NO_PROOF = {
    "no mark": pod({"terminated": ENDED | {"message": "words"}}),
    "no message": pod({"terminated": {"reason": "Error"}}),
    "the hash in place of the mark": pod({"terminated": ENDED | {"message": hash_of(MARK)}}),
    "a lost task": pod({"terminated": ENDED | {"reason": "Unknown"}}),
    "a lost container": pod({"terminated": ENDED | {"reason": "ContainerStatusUnknown"}}),
    "no reason": pod({"terminated": {"message": MARK}}),
    "waiting": pod({"waiting": ENDED}),
    "a failed pod": pod({"running": {}}, status={"phase": "Failed", "message": MARK}),
    "shared processes": pod({"terminated": ENDED}, shareProcessNamespace=True),
    "the host's processes": pod({"terminated": ENDED}, hostPID=True),
    "no spec": pod({"terminated": ENDED}) | {"spec": None},
    "an ephemeral container": pod({"terminated": ENDED}, kind="ephemeralContainerStatuses"),
    "a garbled status": {"spec": {}, "status": {"containerStatuses": [7, {"state": []}]}},
    "nothing": {},
}


@pytest.mark.parametrize("case", NO_PROOF)
def test_nothing_else_is(case):
    assert marks_of_dead(NO_PROOF[case]) == set()
