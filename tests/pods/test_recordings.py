"""The kubelet still reports what the recordings say that it does."""

import pytest

from tests.pods import recordings
from tests.pods.record import FATES, record


def gist(recording):
    """Return whether the pod was deleted, and which runs were reported dead, by their number."""
    runs = {f"{nonce}\n": number for number, nonce in enumerate(recording["marks"])}
    deaths = recordings.reported_deaths(recording["events"])
    return recording["events"][-1]["type"], {(name, runs.get(text)) for name, text in deaths}


@pytest.mark.parametrize("fate", FATES)
def test_the_kubelet_reports_each_way_for_a_pod_to_end_as_it_was_recorded(node, namespace, fate):
    assert gist(record(node, namespace, fate)) == gist(recordings.load(fate))
