"""The state machine of an election: one `Campaign`, for one Lease, whose holder runs the work."""

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.lease.campaign import Campaign, Role
from aioleader._core.lease.view import View
from aioleader._core.record import ProcessId
from aioleader._core.saved import Saved, Section
from aioleader._core.store import NameFilter
from aioleader._core.timing import Instant


class ElectionMachine:
    """Adapts a `Campaign` to `Machine`, the interface by which the runtime also runs `Shards`.

    An election has no shards or keys with terms of their own, so the campaign's `Begin` and `End`
    are all that it takes to start and stop the work.
    """

    def __init__(self, name: str, campaign: Campaign) -> None:
        self.lease_name, self.campaign = name, campaign
        self.watched: NameFilter | None = NameFilter(name=name)

    @property
    def wake_at(self) -> float:
        return self.campaign.wake_at

    @property
    def finished(self) -> bool:
        return self.campaign.finished

    @property
    def role(self) -> Role:
        return self.campaign.role

    @property
    def holding(self) -> bool:
        return self.campaign.holding

    @property
    def error(self) -> BackendError | None:
        return self.campaign.error

    def saved(self, unit: m.Unit, section: Section) -> Saved:
        return self.campaign.saved(section)

    def step(self, event: m.Event, now: Instant) -> list[m.Action]:
        return self.campaign.step(event, now)

    def processes_to_follow(self, now: float) -> list[ProcessId]:
        return self.campaign.processes_to_follow(now)

    def silent_views(self, now: float) -> list[View]:
        return self.campaign.silent_views(now)
