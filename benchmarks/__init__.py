"""aioleader beside other electors, on a real API server. Run `nox -s bench`."""
