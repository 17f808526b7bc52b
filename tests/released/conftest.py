import pytest

from tests.released.fleet import RELEASED, TODAY, MixedFleet
from tests.released.install import released_python


@pytest.fixture(scope="session", autouse=True)
def installed():
    """Install before a test moves HOME, where pip's settings are."""
    released_python()


@pytest.fixture(params=[(RELEASED, TODAY), (TODAY, RELEASED)], ids="-then-".join)
def versions(request):
    """The first leader's version and the other, in each order."""
    return request.param


@pytest.fixture(params=[pytest.param("kubernetes", marks=pytest.mark.cluster), "local"])
def fleet(request, spawn, tmp_path):
    """A `MixedFleet` on each backend. At the end, its terms must have come one at a time."""
    place = ("cluster", "namespace") if request.param == "kubernetes" else ()
    fleet = MixedFleet(spawn, tmp_path, *map(request.getfixturevalue, place))
    yield fleet
    fleet.check_one_at_a_time()
