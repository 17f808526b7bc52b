"""The released commit beside today's code: `nox -s released`."""
