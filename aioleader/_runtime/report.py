"""What one replica knows of its election."""

import attrs

from aioleader._core.errors import BackendError


@attrs.frozen(kw_only=True)
class Report:
    """What this replica knows of its election at one moment. Unknown is `None`.

    Attributes:
        name: The Lease's name.
        identity: This replica's identity.
        is_leader: Whether this replica leads.
        holder: Who holds the Lease. `None` if nobody does, or if the backend cannot tell.
        address: The holder's `address`, if it gave one.
        error: The latest failure, for as long as the backend fails.
        healthy: False when a restart would help: work runs on past the Lease's expiry, or the
            election has crashed. An outage of the backend leaves it true.
    """

    name: str
    identity: str
    is_leader: bool = False
    holder: str | None = None
    address: str | None = None
    error: BackendError | None = attrs.field(default=None, eq=str)
    healthy: bool = True
