"""A service that the released version began is as safe after its upgrade as a new one."""

import pytest

from tests.released.fleet import RELEASED, TODAY
from tests.released.operations import Service


@pytest.mark.timeout(600)
def test_an_upgraded_service_loses_no_cursor_and_runs_each_slot_once(spawn, tmp_path, own_cluster):
    service = Service(spawn, tmp_path, own_cluster, RELEASED)
    service.roll_out(TODAY, schedule="invoicing")
    service.go_through_faults(restarts=4)
    service.roll_out(TODAY, schedule="billing")
    service.check()
