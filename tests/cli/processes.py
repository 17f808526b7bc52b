"""Looking at processes that a test did not start itself."""

import psutil


def is_dead(pid):
    """A zombie is dead: whether anyone reaps it depends on the machine's init."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids(process, word, *, after=0.0):
    """The numbers on the first line of `process` that starts with `word`."""
    line = process.wait_for(f"^{word} ", 60, after=after)
    return [int(number) for number in line.text.split()[1:]]
