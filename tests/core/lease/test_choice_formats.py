"""Format 1 of the rank and the invitation. Later versions must go on reading these literals."""

import json

import attrs
import pytest

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.lease.campaign import Campaign
from aioleader._core.lease.writes import Writer
from aioleader._core.record import Invitation, RankNote
from aioleader._core.timing import Instant, Timing
from aioleader._core.wire import decode, encode
from tests.core.test_format import LEASE, NOW, TERM, written

ID = "00000000000000ff-3"
RANK = '{"v":1,"term":"00000000000000ff-3","rank":2}'
OPEN = '{"v":1,"term":"00000000000000ff-3","transitions":4}'
NAMED = '{"v":1,"term":"00000000000000ff-3","transitions":4,"to":"web-1"}'
ACCEPTED = (
    '{"v":1,"term":"00000000000000ff-3","transitions":4,"to":"web-1","acceptedBy":"web-1_c3d4"}'
)
PLAIN_WRITES = [
    '{"apiVersion":"coordination.k8s.io/v1","kind":"Lease","metadata":{"name":"billing",' + rest
    for rest in (
        r'"annotations":{"aioleader/term":"{\"v\":1,\"term\":\"00000000000000ff-1\",\"write\":1,'
        r'\"duration\":15,\"holder\":\"a\"}"},"resourceVersion":"1"},"spec":{"holderIdentity":"a",'
        '"leaseDurationSeconds":15,"acquireTime":"2027-01-15T08:00:00.000000Z",'
        '"renewTime":"2027-01-15T08:00:00.000000Z","leaseTransitions":0}}',
        r'"annotations":{"aioleader/term":"{\"v\":1,\"term\":\"00000000000000ff-1\",\"write\":2,'
        r'\"duration\":15,\"holder\":\"a\"}"},"resourceVersion":"11","uid":"6f1c"},"spec":'
        '{"holderIdentity":"a","leaseDurationSeconds":15,"acquireTime":'
        '"2027-01-15T08:00:00.000000Z","renewTime":"2027-01-15T08:00:02.000000Z",'
        '"leaseTransitions":0}}',
        '"annotations":{},"resourceVersion":"12","uid":"6f1c"},"spec":{"holderIdentity":"",'
        '"leaseDurationSeconds":1,"acquireTime":"2027-01-15T08:00:03.000000Z",'
        '"renewTime":"2027-01-15T08:00:03.000000Z","leaseTransitions":0}}',
    )
]
GARBLED = ["", "{", "[]", "null", "[" * 100_000, '{"v":1}']


def lease_with(**notes):
    annotations = {f"aioleader/{key}": text for key, text in ({"term": TERM} | notes).items()}
    return decode({**LEASE, "metadata": {**LEASE["metadata"], "annotations": annotations}})


def taken_over(record, rank=None):
    writer = Writer("b", None, Timing.checked(), nonce="n")
    writer.rank = rank
    return written(writer.acquire(record, None, NOW).record)


def test_a_rank_is_read_and_written():
    assert lease_with(rank=RANK).holders_rank == 2
    assert written(attrs.evolve(lease_with(), rank_note=RankNote(ID, 2)))["aioleader/rank"] == RANK
    assert taken_over(None, rank=0)["aioleader/rank"] == '{"v":1,"term":"n-1","rank":0}'


@pytest.mark.parametrize(
    ("text", "invitation"),
    [
        (OPEN, Invitation(ID, 4)),
        (NAMED, Invitation(ID, 4, "web-1")),
        (ACCEPTED, Invitation(ID, 4, "web-1", "web-1_c3d4")),
    ],
)
def test_an_invitation_is_read_and_written_over_any_other(text, invitation):
    assert lease_with(invitation=text).current_invitation == invitation
    for before in (lease_with(), lease_with(invitation=ACCEPTED), lease_with(invitation="{")):
        assert written(attrs.evolve(before, invitation=invitation))["aioleader/invitation"] == text


def test_a_withdrawal_and_an_acquisition_remove_the_invitation():
    record = lease_with(invitation=NAMED)
    assert written(attrs.evolve(record, invitation=None)) == {"aioleader/term": TERM}
    assert "aioleader/invitation" not in taken_over(record)


@pytest.mark.parametrize(
    "text",
    [
        *GARBLED,
        RANK.replace('"v":1', '"v":2'),
        *(RANK.replace(":2}", f":{rank}}}") for rank in ("-1", "1.5", '"2"', "true", "null")),
    ],
    ids=lambda text: text[:50],
)
def test_a_garbled_or_newer_rank_is_none_and_stays_until_a_holder_has_one(text):
    record = lease_with(rank=text)
    assert record.holders_rank is None
    assert taken_over(record)["aioleader/rank"] == text
    assert taken_over(record, rank=1)["aioleader/rank"] == '{"v":1,"term":"n-1","rank":1}'


@pytest.mark.parametrize(
    "text",
    [
        *GARBLED,
        NAMED.replace('"v":1', '"v":2'),
        NAMED.replace('"web-1"', '["web-1"]'),  # It must not pass for one that is open to anyone.
        NAMED.replace(":4,", ':"4",'),
    ],
    ids=lambda text: text[:70],
)
def test_a_garbled_or_newer_invitation_invites_nobody_and_is_carried_along(text):
    record = lease_with(invitation=text)
    assert record.invitation is None
    assert written(record)["aioleader/invitation"] == text
    assert taken_over(record)["aioleader/invitation"] == text


def test_keys_from_a_later_version_are_kept_for_as_long_as_their_term():
    record = lease_with(rank=RANK[:-1] + ',"zone":"b"}', invitation=NAMED[:-1] + ',"why":[1]}')
    accepted = attrs.evolve(record.invitation, accepted_by="web-1_c3d4")
    annotations = written(attrs.evolve(record, invitation=accepted))
    assert json.loads(annotations["aioleader/rank"])["zone"] == "b"
    assert json.loads(annotations["aioleader/invitation"]) == json.loads(ACCEPTED) | {"why": [1]}
    assert "zone" not in taken_over(record, rank=2)["aioleader/rank"]


def test_a_candidate_with_no_preference_writes_no_annotation_but_the_term():
    campaign, sent = Campaign("a", None, Timing.checked(), seed=255), []

    def step(event, time):
        for action in campaign.step(event, Instant(time, NOW.wall + time)):
            if isinstance(action, m.Read):
                step(m.Answered(action, None), time)
            elif isinstance(action, m.Write):
                lease = encode(action.record, "billing")
                sent.append(json.dumps(lease, separators=(",", ":")))
                lease["metadata"] |= {"uid": "6f1c", "resourceVersion": str(10 + len(sent))}
                step(m.Answered(action, decode(lease)), time)

    step(m.Tick(), 0)
    step(m.Tick(), 2)
    step(m.StepDown(LossReason.STOPPED), 3)
    step(m.WorkEnded(), 3)
    assert sent == PLAIN_WRITES
