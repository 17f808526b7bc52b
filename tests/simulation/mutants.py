"""Take out each marked rule in turn, and show what catches its absence."""

import argparse
import sys

from tests.simulation.families import seeds_about
from tests.simulation.rules import MUTANTS
from tests.simulation.search import search


def fails_its_test(mutant):
    with mutant.applied():
        try:
            mutant.test()
        except AssertionError:
            return True
    return False


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.mutants", description=__doc__)
    parser.add_argument("rule", nargs="?", default="", help="only rules that contain this text")
    parser.add_argument("--safety", action="store_true", help="only rules that safety rests on")
    parser.add_argument("--histories", type=int, default=5000, help="the most to try on each")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first history")
    options = parser.parse_args()
    survivors = 0
    print("| Rule | Caught by the check | In the family | After histories | And by its test |")
    print("|---|---|---|---|---|")
    for mutant in MUTANTS:
        if options.rule not in mutant.rule or (options.safety and not mutant.safety):
            continue
        with mutant.applied():
            found = search(seeds_about(mutant.topic, options.histories, options.seed))
        failure, test_fails = found.failure, fails_its_test(mutant)
        survivors += not test_fails or (mutant.is_for_the_search and not failure)
        caught = (
            f"{failure.check} | {failure.family} | {found.histories}" if failure else "- | - | -"
        )
        print(f"| {mutant.rule} | {caught} | {'yes' if test_fails else 'no'} |", flush=True)
    return f"{survivors} mutants survive" if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
