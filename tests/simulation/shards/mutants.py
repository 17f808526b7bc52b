"""Take out each rule of the shards' safety, and find the first history that shows its absence."""

import argparse

from tests.simulation.shards.rules import MUTANTS
from tests.simulation.shards.search import search

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("rule", nargs="?", default="", help="only rules that contain this text")
    parser.add_argument("--histories", type=int, default=5000, help="the most to try on each")
    options = parser.parse_args()
    for mutant in MUTANTS:
        if mutant.safety and options.rule in mutant.rule:
            with mutant.applied():
                failure = search(range(options.histories)).failure
            found = failure and f"{failure.check}, with the seed {failure.seed}"
            print(f"{mutant.rule}: {found or 'not caught'}", flush=True)
