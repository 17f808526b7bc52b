import logging

import pytest

from aioleader import Election
from tests.support.replicas import AMPLE, LEASE


@pytest.fixture
def candidate(caplog):
    """`candidate(backend, **options)` gives an `Election` for the test's own loop."""
    caplog.set_level(logging.INFO, "aioleader")

    def make(backend, name=LEASE, **options):
        return Election(name, backend=backend, **(AMPLE | options))

    return make
