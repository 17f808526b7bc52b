"""Finding a process among the descendants of another."""

import contextlib

import psutil


def descendants(parent, matches):
    """Those for which `matches` is true. One that ends while it is being asked is left out."""
    found = []
    for each in parent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if matches(each):
                found.append(each)
    return found
