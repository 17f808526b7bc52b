"""Real processes go through a deletion, a forced replace, restarts of the server and a rename."""

import pytest

from tests.released.fleet import TODAY
from tests.released.operations import Service


@pytest.mark.timeout(600)
def test_ordinary_operations_lose_no_cursor_and_run_each_slot_once(spawn, tmp_path, own_cluster):
    service = Service(spawn, tmp_path, own_cluster, TODAY)
    service.go_through_faults(restarts=2)
    service.roll_out(TODAY, schedule="invoicing")
    service.check()
