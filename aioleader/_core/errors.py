"""Everything that aioleader raises."""

from enum import StrEnum
from typing import Self


class AioleaderError(Exception):
    """The base class of aioleader's own errors."""


class ConfigurationError(AioleaderError, ValueError):
    """An option, a name or a file is wrong. The message says how to fix it.

    Wrong arguments raise it at the call. Wrong settings of a backend, such as its kubeconfig, raise
    it when an election or a component starts. Each function lists only its other causes.
    """


class Option(str):
    """The name of a keyword argument within an `OptionMessage`: `identity`, or `kubeconfig=`."""

    @property
    def flag(self) -> str:
        return "--" + self.removesuffix("=").replace("_", "-")


class OptionMessage(str):
    """The text of a `ConfigurationError` that names options which are also command-line flags.

        raise ConfigurationError(OptionMessage("no file: pass ", Option("kubeconfig=")))

    It is the plain string "no file: pass kubeconfig=". It also remembers which parts are options,
    so that the command line can say "pass --kubeconfig" without searching the text, in which a
    user's own path or name may look like an option.
    """

    with_flags: str

    def __new__(cls, *parts: str) -> Self:
        message = super().__new__(cls, "".join(parts))
        message.with_flags = "".join(p.flag if isinstance(p, Option) else p for p in parts)
        return message


def message_with_flags(error: Exception) -> str:
    """The message of `error`, with the options that it names spelled as flags."""
    match error.args:
        case [OptionMessage() as message]:
            return message.with_flags
    return str(error)


class UsageError(AioleaderError, RuntimeError):
    """A function or method was called at a moment when it cannot work."""


class BackendError(AioleaderError):
    """The store of Leases cannot be reached, or refuses this process.

    Attributes:
        status: The HTTP status of the reply, or `None` where there was none.
        refused: Whether the store turned the request down, so that someone has to fix a
            right, a credential or a namespace. Other failures tend to pass by themselves.
        retry_after: The seconds for which the store asked to be left alone, else 0.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        refused: bool = False,
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.refused = refused
        self.retry_after = retry_after


class ContentRejectedError(BackendError):
    """The store rejected what a write contains, as too large or invalid.

    Another try would get the same answer, so a save that gets this error is given up at once. Other
    refusals are retried for a while, as an API server that is starting refuses everyone.
    """


class LossReason(StrEnum):
    """Why a term ended. Later versions may add members."""

    DEADLINE = "deadline"
    """No renewal was confirmed within `renew_deadline`."""
    DELETED = "deleted"
    """The Lease was deleted."""
    OVERWRITTEN = "overwritten"
    """Another writer changed the Lease's spec, or a shard's checkpoints show a later owner."""
    RESIGNED = "resigned"
    """The leader resigned: for `resign()`, `aioleader resign`, a successor, or a wrong clock."""
    STOPPED = "stopped"
    """The election, or this replica's part in the shards, was stopped."""
    JOB_FAILED = "job_failed"
    """A job raised."""
    INTERNAL_ERROR = "internal_error"
    """aioleader itself raised an unexpected error."""
    MOVED = "moved"
    """The shard is to go to another replica."""
    INELIGIBLE = "ineligible"
    """The `eligible` check said no three times in a row."""
    REMOVED = "removed"
    """The `keys` function that was given to `Shards` no longer lists this key."""


VOLUNTARY = frozenset(
    {
        LossReason.RESIGNED,
        LossReason.STOPPED,
        LossReason.JOB_FAILED,
        LossReason.MOVED,
        LossReason.INELIGIBLE,
        LossReason.REMOVED,
    }
)
"""The reasons for which this process ends a term itself, while it still holds the Lease."""

EXPLANATIONS = {
    LossReason.DEADLINE: "no renewal was confirmed before the deadline",
    LossReason.DELETED: "the Lease was deleted",
    LossReason.OVERWRITTEN: "another writer changed the Lease",
    LossReason.RESIGNED: "it was asked to resign",
    LossReason.STOPPED: "it was stopped",
    LossReason.JOB_FAILED: "a job raised",
    LossReason.INTERNAL_ERROR: "aioleader met an unexpected error",
    LossReason.MOVED: "the shard moves to another replica",
    LossReason.INELIGIBLE: "it is no longer eligible",
    LossReason.REMOVED: "the key is no longer listed",
}


class LeadershipLost(AioleaderError):
    """The term ended while work was using it.

    Attributes:
        reason: Why it ended.
    """

    def __init__(self, reason: LossReason) -> None:
        super().__init__(reason)
        self.reason = LossReason(reason)

    def __str__(self) -> str:
        return f"this process no longer leads: {EXPLANATIONS[self.reason]}"
