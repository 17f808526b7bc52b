import pytest

from tests.pods import namespaces, programs
from tests.pods.fleet import PodFleet
from tests.pods.node import Node
from tests.support.binaries import UnavailableError


def pytest_collection_modifyitems(items):
    for item in items:
        if "node" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))  # The first test also starts the node.


@pytest.fixture(scope="session")
def node():
    """The node that all tests share. Keep to a namespace, and leave the kubelet running."""
    try:
        namespaces.require()
        programs.fetch()
    except UnavailableError as error:
        # Whoever names these tests wants them run, and all of them skipped would pass for green.
        pytest.exit(str(error), returncode=1)
    with Node(["postgres"]) as node:
        yield node


@pytest.fixture
def namespace(node):
    """The name of a new namespace. A failing test shows what its pods and the node printed."""
    name = node.namespace()
    yield name
    print(node.describe())
    for pod in node.pods(name):
        print(*(container.describe() for container in pod.containers), sep="\n")
    node.clear(name)


@pytest.fixture
def fleet(node, namespace):
    """A `PodFleet`. At the end, its terms must have come one at a time."""
    fleet = PodFleet(node, namespace)
    yield fleet
    fleet.check_one_at_a_time()
