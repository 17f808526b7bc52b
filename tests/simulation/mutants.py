"""Take out each rule of the protocol in turn, and show what catches its absence."""

import argparse
import sys

from tests.simulation.rules import MUTANTS
from tests.simulation.search import search


def story_fails(mutant):
    with mutant.applied():
        try:
            mutant.story()
        except AssertionError:
            return True
    return False


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.mutants", description=__doc__)
    parser.add_argument("rule", nargs="?", default="", help="only rules that contain this text")
    parser.add_argument("--histories", type=int, default=2000, help="the most to try on each")
    options = parser.parse_args()
    survivors = 0
    print("| Rule | Caught by the check | After histories | And by the story |\n|---|---|---|---|")
    for mutant in MUTANTS:
        if options.rule not in mutant.rule:
            continue
        with mutant.applied():
            found = search(range(options.histories))
        story = story_fails(mutant) and mutant.story.__name__
        survivors += not (found.failure or story)
        check = f"{found.failure.check} | {found.histories}" if found.failure else "- | -"
        print(f"| {mutant.rule} | {check} | {story or '-'} |", flush=True)
    return f"{survivors} mutants survive" if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
