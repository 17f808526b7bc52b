"""Gives the examples' tests a PostgreSQL server. A copy of an example does not need this file."""

import pytest


@pytest.fixture(scope="package", autouse=True)
def postgres_for_examples():
    from tests.support.postgres import Server  # Not before pytest has loaded it as a plugin.

    with Server() as server, pytest.MonkeyPatch.context() as patch:
        database = server.database()
        server.sql(f"ALTER ROLE {database.name} CREATEDB")
        patch.setenv("TEST_DATABASE_URL", database.url())
        yield
