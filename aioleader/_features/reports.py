"""What one replica knows at one moment. The status routes and the metrics show the same."""

from collections.abc import Mapping
from datetime import datetime

import attrs

from aioleader._core.errors import BackendError


@attrs.frozen(kw_only=True)
class JobReport:
    """One job or schedule, as this replica knows it. What it does not know is `None`.

    The attributes from `last_run` on are only for schedules. All replicas of an election report the
    same about a schedule, except for `state` and `error`. For `Shards`, one report combines the
    shards or keys that this replica owns: it has the most urgent `state`, the most `failures` with
    their `error`, the latest run and failure, the earliest `running_since`, and the earliest
    `next_run` and `next_retry`.

    Attributes:
        state: `"idle"` while this replica does not lead, `"running"`, `"waiting"` for the next
            slot, `"paused"`, `"restarting"` after a failure, `"done"` for this term, `"failed"` if
            it raised and does not start again before the next term, or `"stalled"` if a wrong clock
            has put a schedule's progress into the future. Later versions may add states.
        failures: How often in a row it has failed. A job counts on this replica, and starts afresh
            once it has returned or has run for a minute. A schedule counts the tries that raised or
            timed out on any replica, since a run last succeeded.
        error: What it last raised on this replica. For a stalled schedule, every replica has an
            error here that names the cause and the remedy.
        last_run: The `due` of the last run that any replica started.
        last_success: When a run on any replica last finished without an error.
        next_run: Unless the schedule is paused, the first slot that is not started yet, or the time
            of a retry if that is later. If it is long past, the schedule is overdue.
        next_retry: When a run that has failed is to be tried again.
        paused: Whether the schedule is paused.
        paused_since: When it was paused.
        running_since: When the try in progress started. After a crash of its replica, this stays
            until the next leader has taken over.
        last_duration: The seconds that the last try took.
        last_outcome: How the last try ended: `"succeeded"`, `"failed"`, `"timed_out"`,
            `"cancelled"`, or `"interrupted"` by the end of its term.
        last_failure: When the last try that raised or timed out ended. A success does not clear it.
        last_failure_type: The name of that exception's type. Its text is never stored.
    """

    state: str = "idle"
    failures: int = 0
    error: Exception | None = None
    last_run: datetime | None = None
    last_success: datetime | None = None
    next_run: datetime | None = None
    next_retry: datetime | None = None
    paused: bool = False
    paused_since: datetime | None = None
    running_since: datetime | None = None
    last_duration: float | None = None
    last_outcome: str | None = None
    last_failure: datetime | None = None
    last_failure_type: str | None = None


@attrs.frozen(kw_only=True)
class ReplicaReport:
    """The fields that the reports of `Election` and `Shards` have in common."""

    name: str
    identity: str
    error: BackendError | None = attrs.field(default=None, eq=str)
    healthy: bool = True
    jobs: Mapping[str, JobReport] = attrs.field(factory=dict, eq=False, repr=False)
    eligible: bool | None = True


@attrs.frozen(kw_only=True)
class Report(ReplicaReport):
    """What this replica knows of its election at one moment. What it does not know is `None`.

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
        jobs: Each job and schedule, by name. Comparing two reports ignores it, so
            `Election.changes()` does not yield for a change in it alone.
    """

    is_leader: bool = False
    holder: str | None = None
    address: str | None = None
    holder_rank: int | None = None
