"""The kinds of history. A seed decides the family, and then all that happens in it."""

from collections.abc import Callable

import attrs

from tests.simulation import moments
from tests.simulation.moments import Moment
from tests.simulation.shards import faults, scenarios
from tests.simulation.shards.history import ShardHistory
from tests.simulation.shards.jobs import KeyJobs, ScheduledJobs
from tests.simulation.shards.replica import LIST_SENT


@attrs.frozen
class Family:
    name: str
    own_faults: list
    """Each history draws two of these, and a few of those that every family meets."""
    scenario: Callable = ShardHistory.random_faults
    strict: bool = False
    """Whether the judge excuses nothing. Its replicas have `exit_on="overrun"`."""
    saving: float = 0.2  # The share of its histories in which the work saves.
    in_pods: float = 0.15  # The same for fast failover,
    drifting: float = 0.15  # and for clocks whose rates differ.
    jobs: Callable | None = None  # In place of the jobs that save by shard.
    noise: tuple = (0, 0, 0, 0.05, 0.2)
    moments = (*moments.OF_ELECTIONS, LIST_SENT, Moment.SAVE_MADE)

    def draw_kinds(self, random):
        usual = (faults.NETWORK, faults.PROCESS, faults.WATCHES, faults.MEMBERS)
        kinds = [random.choice(pool) for pool in usual if random.random() < 0.7]
        return kinds + random.choices(self.own_faults, k=2)


def _scenario(name, scenario, own_faults=(), **more):
    return Family(name, own_faults, scenario, in_pods=0, noise=(0,), **{"saving": 0} | more)


EVERYTHING = [
    *(faults.TABLE + faults.SEATS),
    *[faults.change_count, faults.delete_all, faults.restore, faults.edit_checkpoints] * 4,
    *(faults.clean_up, faults.clear_a_shard, faults.clear_other_counts),
]
OF_AN_OPERATOR = [*[faults.change_count] * 4, faults.clear_other_counts, faults.clear_a_shard]
COUNTS = [faults.change_count, faults.roll_back_halfway]
LOSSES = [faults.edit_checkpoints, faults.clean_up, faults.delete_all, faults.clear_a_shard]
FAMILIES = [
    Family("members come and go", faults.MEMBERS + faults.PROCESS, strict=True),
    Family("changes of count", [faults.change_count] * 3 + [faults.stuck_work], strict=True),
    Family("fast failover", faults.PROCESS, strict=True, in_pods=1),
    Family("saves", faults.MEMBERS + faults.NETWORK, strict=True, saving=1),
    Family("edits of the table", [*faults.TABLE, faults.change_count], strict=True),
    Family("edits that leave seats held", faults.SEATS_STILL_HELD + faults.TABLE, strict=True),
    # As long as the table is intact, even a newcomer learns from it whom to wait for.
    Family("deleted seats", faults.SEATS_DELETED, strict=True),
    Family("edits of seats", faults.SEATS),
    Family("all Leases deleted", [faults.delete_all] * 2 + [faults.mistype_duration], saving=0.7),
    Family("edits of checkpoints", [faults.edit_checkpoints, faults.clean_up], saving=1),
    Family("a restore", [faults.restore] * 4 + [faults.old_table_put_back], saving=0.4),
    Family("everything", EVERYTHING, saving=0.4),
    _scenario("a reset that was not seen", scenarios.an_unseen_reset, strict=True),
    _scenario("an edit under a rival's eyes", scenarios.an_edit_that_a_rival_sees, faults.SEATS),
    _scenario("shards to and fro", scenarios.shards_to_and_fro, strict=True),
    _scenario(
        "a clean-up, and a rollout", scenarios.a_clean_up_and_a_rollout, strict=True, saving=1
    ),
    _scenario("all deleted at rest", scenarios.all_leases_deleted_at_rest, strict=True, saving=1),
    Family("saves under several counts", OF_AN_OPERATOR, strict=True, saving=1),
    Family("keys", [*faults.MEMBERS, *faults.NETWORK, *COUNTS * 3], strict=True, jobs=KeyJobs),
    Family("edits of keys' checkpoints", [*LOSSES, *COUNTS], jobs=KeyJobs),
    _scenario("keys and a clean-up", scenarios.a_clean_up_and_a_rollout, strict=True, jobs=KeyJobs),
    _scenario("late saves of keys", scenarios.saves_that_arrive_late, jobs=KeyJobs),
    Family("schedules under several counts", COUNTS, strict=True, jobs=ScheduledJobs),
    Family("web servers that shut down", [faults.drain], strict=True, saving=0.5),
]


def family_of(seed):
    return FAMILIES[seed % len(FAMILIES)]
