"""Simulate many histories of keyed locks, and stop at the first that breaks a promise."""

import sys

from tests.simulation.__main__ import main
from tests.simulation.locks.history import search

if __name__ == "__main__":
    sys.exit(main(search, __package__))
