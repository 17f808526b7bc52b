"""Format 1 as it stands in Leases today. Later releases must go on reading these literals."""

import time

from aioleader._core.record import Claim, Spec, decode, encode
from aioleader._core.timing import Instant, Timing
from aioleader._core.writes import Writer

TERM = (
    '{"v":1,"term":"00000000000000ff-3","write":12,"duration":15,'
    '"holder":"web-0_a1b2","address":"http://10.0.0.7:8000"}'
)
RESIGN = '{"v":1,"term":"00000000000000ff-3"}'
LEASE = {
    "apiVersion": "coordination.k8s.io/v1",
    "kind": "Lease",
    "metadata": {
        "name": "billing",
        "uid": "6f1c",
        "resourceVersion": "4711",
        "labels": {"team": "payments"},
        "annotations": {"aioleader/term": TERM, "aioleader/resign": RESIGN, "note": "keep"},
    },
    "spec": {
        "holderIdentity": "web-0_a1b2",
        "leaseDurationSeconds": 15,
        "acquireTime": "2027-01-15T08:00:00.000000Z",
        "renewTime": "2027-01-15T08:00:22.500000Z",
        "leaseTransitions": 4,
        "strategy": "OldestEmulationVersion",
    },
}


def annotated(term):
    return {"metadata": {**LEASE["metadata"], "annotations": {"aioleader/term": term}}}


def test_format_1_is_read():
    record = decode(LEASE)
    assert record.claim == Claim("00000000000000ff-3", 12, 15, "web-0_a1b2", "http://10.0.0.7:8000")
    assert record.resign == "00000000000000ff-3"


def test_a_write_keeps_the_format_its_condition_and_all_that_is_not_ours():
    assert encode(decode(LEASE), "billing") == LEASE


def test_a_newer_format_is_a_claim_with_its_duration_and_is_carried_along():
    newer = '{"v":2,"term":{"id":7},"duration":90}'
    record = decode(annotated(newer))
    assert record.is_held
    assert record.longest_duration(unknown=15) == 90
    assert encode(record, "billing")["metadata"]["annotations"] == {"aioleader/term": newer}


def test_an_empty_spec_is_taken_with_six_digits_of_true_utc_on_a_whole_second(monkeypatch):
    """kubernetes-client/python#2690."""
    empty = decode({"metadata": {"uid": "6f1c", "resourceVersion": "1"}, "spec": {}})
    assert empty.spec == Spec()
    assert not empty.is_held
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        writer = Writer("a", None, Timing.checked(), nonce="n")
        write = writer.acquire(empty, None, Instant(0, wall=1_800_000_000.0))
    time.tzset()
    spec = encode(write.record, "billing")["spec"]
    assert spec["acquireTime"] == spec["renewTime"] == "2027-01-15T08:00:00.000000Z"
