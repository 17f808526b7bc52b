"""What one replica knows at one moment. The status routes and the metrics show the same."""

from collections.abc import Mapping
from datetime import datetime

import attrs

from aioleader._core.errors import BackendError


@attrs.frozen(kw_only=True)
class JobReport:
    """One job or schedule, as this replica knows it. Unknown is `None`.

    For `Shards` it sums up the shards that this replica owns. It has the most urgent `state`, the
    most `failures` with their `error`, the latest times of the past and the earliest of the future.

    Attributes:
        state: `"idle"` while this replica does not lead, `"running"`, `"waiting"` for the next
            slot, `"restarting"` after a failure, `"done"` for this term, `"failed"` if it raised
            and does not start again before the next term, or `"stalled"` if a schedule's record
            a wrong clock has put into the future. Later releases may add states.
        failures: How often in a row it has raised on this replica. A job's count starts afresh
            once it has returned or has run for a minute, and a schedule's once a run succeeds.
        error: What it last raised on this replica. For a stalled schedule, on every replica, the
            cause and the remedy.
        last_run: For a schedule, the `due` of the last run that any replica started.
        last_success: For a schedule, when a run on any replica last finished without an error.
        next_run: For a schedule, the first slot that is not started yet, or the end of a pause
            between tries if that is later. If it is long past, the schedule is overdue.
        next_retry: For a schedule whose run has raised, when that is to be tried again.
    """

    state: str = "idle"
    failures: int = 0
    error: Exception | None = None
    last_run: datetime | None = None
    last_success: datetime | None = None
    next_run: datetime | None = None
    next_retry: datetime | None = None


@attrs.frozen(kw_only=True)
class ReplicaReport:
    """The fields that the report of an election and the report of some shards have in common."""

    name: str
    identity: str
    error: BackendError | None = attrs.field(default=None, eq=str)
    healthy: bool = True
    jobs: Mapping[str, JobReport] = attrs.field(factory=dict, eq=False, repr=False)
    eligible: bool | None = True


@attrs.frozen(kw_only=True)
class Report(ReplicaReport):
    """What this replica knows of its election at one moment. Unknown is `None`.

    Attributes:
        name: The Lease's name.
        identity: This replica's identity.
        is_leader: Whether this replica leads.
        holder: Who holds the Lease. `None` if nobody does, or if the backend cannot tell.
        address: The holder's `address`, if it gave one and its renewals are arriving. A dead pod's
            address passes to another pod, so look it up for each use.
        holder_rank: The holder's `rank`, if it gave one.
        eligible: The last answer of this replica's `eligible` check. True if it has none.
        error: The latest failure, for as long as the backend fails.
        healthy: False when a restart would help: work runs on past the Lease's expiry, or the
            election has crashed. An outage of the backend leaves it true.
        jobs: Each job and schedule, by name. It is left out of equality, so a change in it alone
            is no change for `Election.changes()`.
    """

    is_leader: bool = False
    holder: str | None = None
    address: str | None = None
    holder_rank: int | None = None
