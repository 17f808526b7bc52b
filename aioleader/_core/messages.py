"""What goes into the state machine (events), and what it asks for in return (actions)."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.record import FailingUnits, ProcessId, Record
from aioleader._core.saved import Section
from aioleader._core.store import Conflict, Listing, NameFilter, Purpose

Unit = int | str | None
"""A unit of work that has terms of its own: a shard's number or a key. `None` stands for the term
of the replica's own Lease, which is the only kind of term in an election."""


class Note(Protocol):
    """Extra data in each write of a term, such as the shards that the replica reserves.

    A `Campaign` only adds the note to its writes, and compares it with the last note.
    """

    def added_to(self, record: Record) -> Record:
        """Return the acquiring write or renewal `record`, with this data added to it."""


@attrs.frozen(eq=False)
class Route:
    """Which Lease a read or write is for, in a state machine that uses several.

    Routes compare by identity, and each sender makes its own. So a late answer is never given to a
    later sender for the same Lease.
    """

    lease: str


@attrs.frozen(kw_only=True)
class Request:
    """The base of all requests to the store. The caller reports each result as `Answered`."""

    id: int
    """A request that is sent again keeps its id, so the first answer counts for every attempt."""
    fresh: bool
    """Whether to use a new connection, since an earlier attempt is still unanswered."""
    purpose: Purpose
    useful_for: float
    """The seconds from now after which the answer comes too late."""
    route: Route | None = None


@attrs.frozen(kw_only=True)
class Read(Request):
    """Read the Lease."""

    observations: int
    """`View.observations` when the read was sent. If that has risen since, the reply may be old."""


@attrs.frozen(kw_only=True)
class Write(Request):
    """Write `record`, provided that the Lease still has the uid and version of `record`."""

    record: Record


@attrs.frozen(kw_only=True)
class List(Request):
    """List the Leases that `names` covers."""

    names: NameFilter


@attrs.frozen(kw_only=True)
class ListLeases(List):
    """List the Leases of a set of shards.

    Those are the table, which assigns shards to replicas, and each replica's own Lease, its seat.
    """

    observations: Mapping[str, int]
    """The sender's `View.observations` for each Lease, by name, when this request was sent."""
    after_claim: int
    """The version at which the sender's own Lease last reserved an additional shard, as of when
    this request was sent."""


@attrs.frozen
class Rewatch:
    """The watch missed a change. Reconnect it, unless it got data in the last `silent_for` s."""

    silent_for: float


@attrs.frozen
class Begin:
    """A term has begun, by the write that made `record`. Start the work."""

    token: int
    deadline: float
    expiry: float
    record: Record
    by_proof: bool = False
    """Whether proof of the last holder's death let the term begin before that holder's expiry."""


@attrs.frozen
class Extend:
    """A renewal was confirmed, `latency` seconds after its first send."""

    deadline: float
    expiry: float
    latency: float
    note: Note | None
    """The extra data that this renewal carried, such as the shards that the replica reserves."""
    version: int
    """The Lease's version when we first saw this renewal in it."""


@attrs.frozen
class End:
    """Cancel the work, and report `WorkEnded`. Unless `lost` is set, the term stays valid.

    A term gets at most two of these: one when we end it ourselves, as for a shutdown or a
    resignation, and one if the Lease is then lost while the work cleans up.
    """

    reason: LossReason
    lost: bool


@attrs.frozen
class BeginUnits:
    """Begin a term for each of these shards. None outlasts the term of the replica's own Lease."""

    units: tuple[int, ...]
    token: int


@attrs.frozen
class EndUnits:
    """Cancel the work of these shards, as `End` does for all work, and report `UnitsEnded`."""

    units: tuple[int | str, ...]
    reason: LossReason
    lost: bool


@attrs.frozen
class UnitsStuck:
    """The work of these shards has outlasted the shutdown grace. Keep cancelling it."""

    units: tuple[int | str, ...]


@attrs.frozen
class RenewalFailed:
    """A request that was to renew the Lease failed. It is retried."""

    error: BackendError


@attrs.frozen
class Refused:
    """The store has refused this candidate for a whole renew deadline. It is still retried."""

    error: BackendError


@attrs.frozen
class SavesLost:
    """The sequence number of `section` in the Lease fell from `had` to `has`. 0 means no data."""

    section: Section
    had: int
    has: int
    kept: bool
    """Whether this candidate still has the data and will write it back. If not, it is gone."""


@attrs.frozen
class SavesRestored:
    """This candidate has written the saved data of `section` back to a Lease that had lost it."""

    section: Section
    sequence: int
    was_holder: bool
    """Whether this candidate held the Lease when the data was lost. If not, its data may lack the
    latest saves."""


@attrs.frozen
class SaveAnswered:
    """`save` is confirmed, or refused with `error`. A save whose term is over gets no answer."""

    save: "Save | Load"
    error: AioleaderError | None


@attrs.frozen
class InviteAnswered:
    """`resign(to=)` has its answer: the term is ending as requested, or `error` says why not."""

    invite: "Invite"
    error: Exception | None


class ShardNotice:
    """The base of the notices in `shards/messages.py`."""


Notice = RenewalFailed | Refused | SavesLost | SavesRestored | InviteAnswered | ShardNotice
UnitAction = BeginUnits | EndUnits | UnitsStuck
Action = Request | Rewatch | Begin | Extend | End | UnitAction | SaveAnswered | Notice


@attrs.frozen
class Tick:
    """Time has passed."""


@attrs.frozen
class Answered:
    """A request came back, or failed. `None` is a read that found no Lease."""

    request: Request
    result: Record | Listing | Conflict | BackendError | None


@attrs.frozen
class Queued:
    """`request` started (`waits`) or stopped waiting in this process's own request queue."""

    request: Request
    waits: bool


@attrs.frozen
class Leaving:
    """`request` is leaving this process's own queue. No byte of it has been sent before now."""

    request: Request


@attrs.frozen
class Watched:
    """The watch delivered a new version of a Lease, or its deletion (`record` is `None`)."""

    record: Record | None
    version: int
    name: str = ""
    """The name of the Lease. A machine that has only one Lease ignores it."""
    deleted: Record | None = None
    """For a deletion, the Lease as it was at that moment, if the backend knows."""
    versions: Mapping[str, int] | None = None
    """Each watched Lease's version just after this change, if known; see `OpenWatch.versions`."""


@attrs.frozen
class WatchOpened:
    """The watch was opened after the first read, and may have missed a change. Read once more."""


@attrs.frozen
class Watching:
    """The watch broke, or works again."""

    live: bool


@attrs.frozen
class StepDown:
    """End the term, if there is one. `STOPPED` ends the whole campaign."""

    reason: LossReason


@attrs.frozen
class BackOff:
    """Acquire nothing for `seconds`, even if another replica leads in the meantime."""

    seconds: float


@attrs.frozen(eq=False)
class Save:
    """The term's work wants `value`, which is JSON, stored under `key`. `None` removes the key."""

    section: Section
    key: str
    value: object = attrs.field(repr=False)
    unit: Unit = None


@attrs.frozen(eq=False)
class Invite:
    """Resign if the replica `to`, an identity or a pod's name, agrees to take over.

    Do not send another `Invite` until this one has its `InviteAnswered`.
    """

    to: str


@attrs.frozen
class Checked:
    """The user's `eligible` check has answered."""

    eligible: bool


@attrs.frozen
class Terminating:
    """This candidate's pod is being deleted."""


@attrs.frozen
class Draining:
    """The web server takes no more connections, and is finishing its requests. So hand over, as for
    `Terminating`, but keep following the Leases. The term ends with the reason `STOPPED`."""

    has_successor: bool
    """If true, end the term now and never acquire again. Otherwise wait for a replica to accept."""


@attrs.frozen(eq=False)
class Load:
    """The work of the shard or key `unit` wants its saved data. `SaveAnswered` says when it can be
    read."""

    unit: Unit = None


@attrs.frozen
class SetNote:
    """Add the extra data `note` to each further write of this term. Renew at once if it is new."""

    note: Note


@attrs.frozen
class UnitsEnded:
    """The last work of these shards has ended, after an `EndUnits` or the Lease's `End`.

    Keys are reported too, so that the memory of their checkpoints is freed.
    """

    units: tuple[int | str, ...]
    lease_token: int
    """The fencing token of the term of the replica's own Lease, under which the work ran. This
    event may come after that term has ended."""


@attrs.frozen
class UnitsFailing:
    """Publish in the replica's own Lease on which keys or shards a job fails. Only for reports."""

    failing: FailingUnits | None


@attrs.frozen
class OwnProcess:
    """Name our own process in our writes, so others can prove its death. `None` stops that."""

    process: ProcessId | None


@attrs.frozen
class Died:
    """There is proof that `process` has ended. It may come late, or more than once."""

    process: ProcessId


@attrs.frozen
class WorkEnded:
    """The last work of the term has ended, after an `End`."""


Event = (
    Tick
    | Answered
    | Queued
    | Leaving
    | Watched
    | WatchOpened
    | Watching
    | StepDown
    | BackOff
    | Save
    | Load
    | Invite
    | Checked
    | Terminating
    | Draining
    | SetNote
    | UnitsEnded
    | UnitsFailing
    | OwnProcess
    | Died
    | WorkEnded
)
