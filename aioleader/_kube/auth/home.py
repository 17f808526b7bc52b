"""Running without a home directory, as a container's arbitrary uid does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def placeholder_home() -> Iterator[None]:
    """Let `Path.home()` succeed in this block, for a user with no HOME and no passwd entry.

    Importing kubernetes_asyncio calls it, for a default path that we never use, and so raises for
    such a user. Nothing can be read or created under the placeholder. Where there is a home, the
    environment is not touched.
    """
    if _has_home():
        yield
        return
    os.environ["HOME"] = os.devnull
    try:
        yield
    finally:
        os.environ.pop("HOME", None)


def _has_home() -> bool:
    try:
        Path.home()
    except RuntimeError:
        return False
    return True
