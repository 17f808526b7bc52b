"""The election's world, with the store and the checks of shards."""

from tests.simulation.shards.judge import Judge
from tests.simulation.shards.save_checker import SaveChecker
from tests.simulation.shards.store import Leases
from tests.simulation.world import World


class ShardWorld(World):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.judge, self.save_checker, self.store = Judge(self), SaveChecker(self), Leases(self)
        self.busy_at = 0.0  # When a member last sent a request that it would not send at rest.
