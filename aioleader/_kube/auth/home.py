"""Running without a home directory, as a container's arbitrary uid does."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def placeholder_home() -> Iterator[None]:
    """Let `Path.home()` succeed in this block, for a user with no HOME and no passwd entry.

    Importing kubernetes_asyncio calls it, for a default path that we never use, and so raises for
    such a user. Nothing can be read or created under the placeholder. Where there is a home, the
    environment is not touched.
    """
    with ExitStack() as stack:
        try:
            Path.home()
        except RuntimeError:
            os.environ["HOME"] = os.devnull
            stack.callback(os.environ.pop, "HOME", None)
        yield
