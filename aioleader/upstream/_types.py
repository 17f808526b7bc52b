"""The public types for upstreams: their interface, their state, and the error for a lost one."""

from datetime import datetime
from typing import Protocol

import attrs

from aioleader._core.errors import AioleaderError, ConfigurationError
from aioleader._core.names import LONGEST_TEXT, is_short_text, quoted


class Upstream(Protocol):
    """A hub to which a member, such as an edge cluster, announces that it is alive. Any object with
    `name` and `announce` is one.
    """

    @property
    def name(self) -> str:
        """This hub's name in announcements and logs. It must be unique within a selector."""

    async def announce(self, member: str, elected: str | None, /) -> object:
        """Tell the hub that `member` is alive, or raise.

        `elected` is the name of the upstream that the member uses, or `None` if it has none.
        """


@attrs.frozen(kw_only=True)
class UpstreamState:
    """How the announcements to one upstream have gone.

    Attributes:
        connected: Whether one has succeeded, with fewer than `failure_threshold` failures since.
        failures: How many have failed in a row.
        last_success: When one last succeeded, in UTC; `None` if none has.
        last_error: Why the latest failed; `None` if it did not.
    """

    connected: bool = False
    failures: int = 0
    last_success: datetime | None = None
    last_error: Exception | None = None


class UpstreamLost(AioleaderError):
    """The elected upstream disconnected, or the selector stopped, while work was using it.

    Attributes:
        name: The upstream's name; `None` if the selector stopped before the work had got one.
    """

    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        self.name = name

    def __str__(self) -> str:
        if self.name is None:
            return "the selector stopped before it had an upstream"
        return f"the upstream {self.name!r} is no longer elected"


def check_text(what: str, text: str) -> str:
    if is_short_text(text):
        return text
    raise ConfigurationError(
        f"{what} is {quoted(text)}: give a string of printable characters, {LONGEST_TEXT} at most"
    )
