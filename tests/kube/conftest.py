from tests.election.on_cluster.conftest import candidate
from tests.support.mounts import mounts

__all__ = ["candidate", "mounts"]
