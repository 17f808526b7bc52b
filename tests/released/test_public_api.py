"""Today's pinned API holds all of the released one."""

import re

from tests.released.install import released_file
from tests.support.paths import CHECKOUT

PINNED = "tests/project/public_api.txt"
PINNED_WHEN_RELEASED = "tests/public_api.txt"


def entries(text):
    """Yield each line. A parameter's line is indented, and is prefixed here with its function's."""
    function = ""
    for line in text.splitlines():
        if line.startswith(" "):
            yield function + line
        else:
            function = line
            yield line


def test_the_public_api_of_the_released_version_is_still_pinned():
    released = list(entries(released_file(PINNED_WHEN_RELEASED)))
    today = set(entries((CHECKOUT / PINNED).read_text()))
    today |= {re.sub(r"=\S+(?=  #)", "", entry) for entry in today}  # A new default breaks no call.
    assert released
    assert [entry for entry in released if entry not in today] == []
