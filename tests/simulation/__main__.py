"""Simulate many histories, and stop at the first that breaks a promise."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.search import TRACE_LINES, Summary, search

BATCH = 1000


def main(search=search, package=__package__):
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=__doc__)
    parser.add_argument("--histories", type=positive, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first history")
    parser.add_argument("--jobs", type=positive, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--lines", type=positive, default=TRACE_LINES, help="length of a trace")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.histories)
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    total = Summary()
    with ProcessPoolExecutor(options.jobs) as pool:
        for summary in pool.map(partial(search, trace_lines=options.lines), batches):
            total.add(summary)
            if total.failure:
                pool.shutdown(cancel_futures=True)
                return total.failure.report
            if total.histories % 100_000 == 0:
                print(f"{total.histories} so far", flush=True)
    print(total)
    return 0


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return number


if __name__ == "__main__":
    sys.exit(main())
