"""A released replica knows nothing of checkpoints and schedules, and has to carry them along."""

import signal

from tests.faults.replicas import AMPLE
from tests.jobs.interlude import check_state_and_marks_survive
from tests.released.fleet import RELEASED


async def test_state_and_marks_survive_the_term_of_a_released_replica(fleet, monkeypatch):
    def released_leads():
        replica = fleet.start(RELEASED, AMPLE)
        replica.wait_for("start")
        replica.wait_for_renewals(2)
        replica.process.signal(signal.SIGTERM)
        assert replica.process.wait() == 143

    for name, value in fleet.backend_variables.items():
        monkeypatch.setenv(name, str(value))
    await check_state_and_marks_survive(released_leads)
