"""What counts as proof in a pod's status."""

import pytest

from aioleader._core.proofs import fingerprints_of_dead, hash_of, message_limit, why_no_proof_in

MARK = "aioleader-mark-" + "a1" * 16
ENDED = {"exitCode": 137, "reason": "Error", "message": f"words\n{MARK}\nmore words"}


def pod(state, *, when="state", kind="containerStatuses", status=(), **spec):
    return {"spec": spec, "status": {kind: [{"name": "main", when: state}], **dict(status)}}


@pytest.mark.parametrize("when", ["state", "lastState"])
@pytest.mark.parametrize("kind", ["containerStatuses", "initContainerStatuses"])
@pytest.mark.parametrize("reason", ["Error", "Completed", "OOMKilled"])
def test_an_ended_container_with_the_nonce_is_proof_of_death(when, kind, reason):
    found = fingerprints_of_dead(
        pod({"terminated": ENDED | {"reason": reason}}, when=when, kind=kind)
    )
    assert found == {hash_of(MARK)}


NO_PROOF = {
    "no mark": pod({"terminated": ENDED | {"message": "words"}}),
    "no message": pod({"terminated": {"reason": "Error"}}),
    "the hash in place of the mark": pod({"terminated": ENDED | {"message": hash_of(MARK)}}),
    "a lost task": pod({"terminated": ENDED | {"reason": "Unknown"}}),
    "a lost container": pod({"terminated": ENDED | {"reason": "ContainerStatusUnknown"}}),
    "a lost shim": pod({"terminated": ENDED | {"exitCode": 255}}),
    "a lost shim after a child's OOM kill": pod(
        {"terminated": ENDED | {"exitCode": 255, "reason": "OOMKilled"}}
    ),
    "CRI-O found no exit file": pod({"terminated": ENDED | {"exitCode": -1}}),
    "gVisor could not wait": pod({"terminated": ENDED | {"exitCode": 128}}),
    "no exit code": pod({"terminated": ENDED | {"exitCode": None}}),
    "a garbled exit code": pod({"terminated": ENDED | {"exitCode": [137]}}),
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
def test_any_other_pod_status_is_no_proof_of_death(case):
    assert fingerprints_of_dead(NO_PROOF[case]) == set()


@pytest.mark.parametrize("code", [0, 1, 2, 127, 130, 139, 143, 254])
def test_every_exit_code_that_no_runtime_makes_up_is_proof(code):
    assert fingerprints_of_dead(pod({"terminated": ENDED | {"exitCode": code}})) == {hash_of(MARK)}


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("a lost shim", "exit code 255 and reason 'Error'"),
        ("a lost task", "reason 'Unknown'"),
        ("no mark", "overwritten"),
        ("shared processes", "shareProcessNamespace"),
        ("a failed pod", "reports no end"),
        ("a garbled status", "reports no end"),
    ],
)
def test_the_lack_of_proof_is_explained_without_quoting_the_nonce(case, words):
    why = why_no_proof_in(NO_PROOF[case], hash_of(MARK), earlier={})
    assert words in why
    assert MARK not in why


def test_a_container_that_had_ended_before_the_watch_began_is_not_blamed():
    seen = NO_PROOF["no mark"]
    assert "reports no end" in why_no_proof_in(seen, hash_of(MARK), earlier=seen)


def test_containers_of_every_kind_share_the_room_for_messages():
    spec = {"containers": [{}] * 3, "initContainers": [{}] * 2, "ephemeralContainers": [{}]}
    assert message_limit({"spec": spec}) == 2048
