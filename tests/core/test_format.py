"""Format 1 as it stands in Leases today. Later versions must go on reading these literals."""

import json
import time

import attrs

from aioleader._core.lease.writes import Writer
from aioleader._core.record import Spec, TermAnnotation
from aioleader._core.timing import Instant, Timing
from aioleader._core.wire import decode, encode

TERM = (
    '{"v":1,"term":"00000000000000ff-3","write":12,"duration":15,'
    '"holder":"web-0_a1b2","address":"http://10.0.0.7:8000"}'
)
RESIGN = '{"v":1,"term":"00000000000000ff-3"}'
FIRST_WRITE = (
    '{"v":1,"term":"00000000000000ff-1","write":1,"duration":15,'
    '"holder":"w\\u00e9b-0","address":"http://10.0.0.7:8000","retryMs":2000}'
)
NOW = Instant(0, wall=1_800_000_000.0)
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
    assert record.term_annotation == TermAnnotation(
        "00000000000000ff-3", 12, 15, "web-0_a1b2", "http://10.0.0.7:8000"
    )
    assert record.resign == "00000000000000ff-3"


def test_a_write_keeps_the_format_its_condition_and_all_that_is_not_ours():
    assert encode(decode(LEASE), "billing") == LEASE


def test_a_newer_term_annotation_holds_the_lease_for_its_duration_and_is_carried_along():
    newer = '{"v":2,"term":{"id":7},"duration":90}'
    record = decode(annotated(newer))
    assert record.is_held
    assert record.longest_duration(unknown=15) == 90
    assert encode(record, "billing")["metadata"]["annotations"] == {"aioleader/term": newer}


def written(record):
    return encode(record, "billing")["metadata"]["annotations"]


def test_a_term_is_written_in_the_released_format_with_the_retry_period_added():
    writer = Writer("wéb-0", "http://10.0.0.7:8000", Timing.checked(), nonce="00000000000000ff")
    first = writer.acquire(None, None, NOW)
    lease = encode(first.record, "billing")
    stored = decode(lease | {"metadata": lease["metadata"] | {"uid": "6f1c"}})
    assert written(first.record) == {"aioleader/term": FIRST_WRITE}
    assert written(writer.renew(stored, first, NOW).record) == {
        "aioleader/term": FIRST_WRITE.replace('"write":1', '"write":2')
    }
    asked = attrs.evolve(stored, resign=stored.term)
    assert written(asked)["aioleader/resign"] == '{"v":1,"term":"00000000000000ff-1"}'


def test_a_term_without_an_address_has_no_such_key():
    write = Writer("a", None, Timing.checked(), nonce="n").acquire(decode(LEASE), None, NOW)
    term = '{"v":1,"term":"n-1","write":1,"duration":15,"holder":"a"}'
    assert written(write.record) == {"aioleader/term": term, "note": "keep"}


def test_keys_from_a_later_version_are_kept_for_as_long_as_their_term():
    later = {
        "aioleader/term": TERM[:-1] + ',"zone":null}',
        "aioleader/resign": RESIGN[:-1] + ',"by":["x"]}',
    }
    record = decode({**LEASE, "metadata": {**LEASE["metadata"], "annotations": later}})
    assert written(record) == later
    renewed = attrs.evolve(record, term_annotation=attrs.evolve(record.term_annotation, write=13))
    assert written(renewed)["aioleader/term"] == later["aioleader/term"].replace(":12,", ":13,")
    writer = Writer("b", None, Timing.checked(), nonce="n")
    (term,) = written(writer.acquire(record, None, NOW).record).values()
    assert "zone" not in json.loads(term)
    assert written(writer.release(record, NOW).record) == {}


def test_an_empty_spec_is_taken_with_six_digits_of_true_utc_on_a_whole_second(monkeypatch):
    """kubernetes-client/python#2690."""
    empty = decode({"metadata": {"uid": "6f1c", "resourceVersion": "1"}, "spec": {}})
    assert empty.spec == Spec()
    assert not empty.is_held
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        writer = Writer("a", None, Timing.checked(), nonce="n")
        write = writer.acquire(empty, None, NOW)
    time.tzset()
    spec = encode(write.record, "billing")["spec"]
    assert spec["acquireTime"] == spec["renewTime"] == "2027-01-15T08:00:00.000000Z"
