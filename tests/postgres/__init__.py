"""The slow tests of the PostgreSQL backend, which `nox -s postgres` runs."""
