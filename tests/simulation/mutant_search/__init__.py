"""Takes rules out of the core, and searches for a history that then fails: `nox -s mutants`."""
