"""`leader()` as a lock: what a call costs, and whether contenders take turns."""

import contextlib
import signal
from collections import defaultdict
from statistics import mean

from benchmarks.arena import OURS, fault_trials, program

PROCESSES = 6  # Each has three contenders.


def _start(arena, measure, lease):
    return program("locking", measure, arena.kubeconfig(OURS, "lock"), lease)


def _results(process):
    """The numbers that `process` printed, by the word before each."""
    process.wait(timeout=600)
    results = defaultdict(list)
    for line in process.find(r"^\w+ [-\d.e]+$"):
        word, number = line.text.split()
        results[word].append(float(number))
    return results


def lock_cost(arena, trials):
    """One process alternates between 20 calls in a row, the same with `key=`, and 20 pairs of bare
    writes. Each sample is the mean of such a run.
    """
    with _start(arena, "uncontended", "cost") as process:
        return {f"lock/{kind}": times for kind, times in _results(process).items()}


def lock_turns(arena, trials):
    samples = defaultdict(list)
    for trial in range(fault_trials(trials)):
        with contextlib.ExitStack() as stack:
            start = (_start(arena, "contend", f"turns-{trial}") for _ in range(PROCESSES))
            processes = [stack.enter_context(each) for each in start]
            for process in processes:
                process.wait_for("^ready", 120)
            for process in processes:
                process.signal(signal.SIGUSR1)
            turns = [each for process in processes for each in _results(process)["turns"]]
        samples["lock/least share"].append(min(turns) / mean(turns))
        samples["lock/turns a second"].append(sum(turns) / 10)
    return samples


def lock_memory(arena, trials):
    """Python's traced memory, after 1,000 calls that fill the caches, and without the connections'
    TLS buffers.
    """
    with _start(arena, "memory", "memory") as process:
        return {"lock/bytes a call": _results(process)["bytes"]}
