"""What every backend is."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager

from aioleader._core.store import Store


class Backend(ABC):
    """The type of all backends, for annotations. Its protocol is private, so do not subclass it.

    One backend serves many elections and components. It opens with its first user, closes with
    its last, and can open again.
    """

    _sole_holder: str | None = None
    """Set where there is no election: the name under which every candidate leads."""

    _may_exit = True
    """Whether `exit_on` applies. It does not where no second process could lead."""

    @abstractmethod
    def _open(
        self, name: str, namespace: str | None, identity: str = ""
    ) -> AbstractAsyncContextManager[Store]:
        """Open one Lease for a candidate. This sends no request, and may raise
        `ConfigurationError`."""
