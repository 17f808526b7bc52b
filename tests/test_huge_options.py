"""An option of a megabyte is refused when it is given, with a message that is still short."""

from functools import partial

import pytest

from aioleader import ConfigurationError, Election, leader
from aioleader.backends import KubernetesBackend
from aioleader.heartbeat import NodeHeartbeat
from aioleader.labels import LeaderLabel
from aioleader.shards import Shards
from aioleader.upstream import ClusterUpstream

URL = "http://host/" + "a" * 2**20
OWNER = {"apiVersion": "v1", "kind": "Pod", "uid": "1"}
SHARED = ["address", "identity", "namespace", "lease_duration", "exit_on", "fast_failover"]
CASES = {
    **{
        f"{make.__name__} {option}": partial(make, *args, **{option: URL})
        for make, args in [(Election, ["work"]), (leader, ["work"]), (Shards, ["work", 4])]
        for option in [*SHARED, "eligible"]
    },
    "labels": partial(KubernetesBackend, labels={f"key-{n}": "" for n in range(10_000)}),
    "owner_reference": partial(KubernetesBackend, owner_reference=OWNER | {"name": URL}),
    "selector": lambda: LeaderLabel(Election("work"), selector="a=b," * 2**18 + "c", pod="pod"),
    "update_attempts": partial(NodeHeartbeat, "node", update_attempts=URL),
    "upstream": partial(ClusterUpstream, URL),
}


@pytest.mark.parametrize("case", CASES)
def test_a_huge_option_is_refused_with_a_short_message(case):
    with pytest.raises(ConfigurationError) as refusal:
        CASES[case]()
    assert len(str(refusal.value)) < 1000


@pytest.mark.parametrize("option", ["name", "lease_duration", "rank", "identity"])
def test_an_integer_that_python_refuses_to_print_is_refused_like_any_other(option):
    with pytest.raises(ConfigurationError, match="a huge int"):
        Election(**{"name": "work", option: 10**5000})


@pytest.mark.parametrize(
    ("make", "option"),
    [(partial(Election, "work"), "handle_sigterm"), (KubernetesBackend, "events")],
)
def test_the_text_false_is_not_taken_for_true(make, option):
    with pytest.raises(ConfigurationError, match=f"{option}='false' is no bool"):
        make(**{option: "false"})


def test_an_address_may_have_1024_characters_and_no_more():
    Election("work", address=URL[:1024])
    with pytest.raises(ConfigurationError, match=r"1,025 characters.*at most 1024"):
        Election("work", address=URL[:1025])
