from functools import partial

import pytest

from tests.pods.recordings import Replay
from tests.released.fleet import FAST, RELEASED, TODAY, MixedFleet
from tests.released.install import released_python


@pytest.fixture(scope="session", autouse=True)
def installed():
    """Install before a test moves HOME, where pip's settings are."""
    released_python()


@pytest.fixture(
    params=[(RELEASED, TODAY), (TODAY, RELEASED), (RELEASED, FAST), (FAST, RELEASED)],
    ids="-then-".join,
)
def versions(request):
    """The first leader's version and the other, in each order."""
    return request.param


@pytest.fixture(params=[pytest.param("kubernetes", marks=pytest.mark.cluster), "local"])
def fleet(request, spawn, tmp_path):
    """A `MixedFleet` on each backend. At the end, its terms must have come one at a time."""
    env, replay = {"AIOLEADER_BACKEND": request.param}, None
    if request.param == "kubernetes":
        env["KUBECONFIG"] = request.getfixturevalue("kubeconfig")
        cluster, namespace = map(request.getfixturevalue, ("cluster", "namespace"))
        replay = partial(Replay, cluster, namespace, "killed")
    fleet = MixedFleet(spawn, env, tmp_path, replay)
    yield fleet
    fleet.check_one_at_a_time()
