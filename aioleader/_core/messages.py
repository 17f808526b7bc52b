"""What goes into the state machine, and what it asks for in return."""

import attrs

from aioleader._core.errors import BackendError, LossReason
from aioleader._core.record import Record
from aioleader._core.store import Conflict


@attrs.frozen
class Read:
    """Send a read, and report its result as `Answered`."""

    errand: int
    fresh: bool
    sightings: int
    """How much the candidate had seen when it asked; see `View.is_news`."""


@attrs.frozen
class Write:
    """Send a conditional write, and report its result as `Answered`."""

    errand: int
    fresh: bool
    record: Record


@attrs.frozen
class Rewatch:
    """Replace the watch: it missed a change."""


@attrs.frozen
class Begin:
    """A term has begun. Start the work."""

    token: int
    deadline: float
    expiry: float


@attrs.frozen
class Extend:
    """A renewal was confirmed, `latency` seconds after its first send."""

    deadline: float
    expiry: float
    latency: float


@attrs.frozen
class End:
    """Cancel the work, and report `WorkEnded`. Unless it is `lost`, the term stays valid."""

    reason: LossReason
    lost: bool


@attrs.frozen
class Refused:
    """The store has refused this candidate for a whole renew deadline."""

    error: BackendError


Action = Read | Write | Rewatch | Begin | Extend | End | Refused


@attrs.frozen
class Tick:
    """Time has passed."""


@attrs.frozen
class Answered:
    """A request came back, or failed."""

    request: Read | Write
    result: Record | Conflict | BackendError | None


@attrs.frozen
class Watched:
    """The watch delivered a record, or a deletion."""

    record: Record | None
    version: int


@attrs.frozen
class Watching:
    """The watch broke, or works again."""

    live: bool


@attrs.frozen
class StepDown:
    """End the term, if there is one. `STOPPED` ends the whole campaign."""

    reason: LossReason


@attrs.frozen
class WorkEnded:
    """The last work of the term has ended, after an `End`."""


Event = Tick | Answered | Watched | Watching | StepDown | WorkEnded
