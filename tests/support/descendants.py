"""Finding a process among the descendants of another."""

import contextlib

import psutil


def descendants(parent, matches, *, recursive=True):
    """Those for which `matches` is true. One that ends while it is being asked is left out."""
    found = []
    for each in parent.children(recursive=recursive):
        with contextlib.suppress(psutil.NoSuchProcess):
            if matches(each):
                found.append(each)
    return found
