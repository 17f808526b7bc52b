"""What every backend is: a public object that holds a provider, which does the work.

The two are apart so that the rest of aioleader has plain names to call, and users see none of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from aioleader.backends._wall_clock import WallClock

if TYPE_CHECKING:
    from aioleader._core.proofs import Proofs
    from aioleader._core.store import Store


class Provider(ABC):
    """What elections, components and commands ask of a backend.

    Opening sends no request, and may raise `ConfigurationError`. A namespace of `None` is the
    backend's default.
    """

    sole_holder: str | None = None
    """Set where there is no election: the name under which every candidate leads."""

    may_exit = True
    """Whether `exit_on` applies. It does not where no second process could lead."""

    wall_clock = WallClock()
    """What schedules go by, and where the timestamps in Leases come from."""

    driver_factory: Callable[..., Any] | None = None
    """Makes the runtime's `Driver`, for a backend that needs a subclass of it."""

    @abstractmethod
    def open(self, namespace: str | None, identity: str = "") -> AbstractAsyncContextManager[Store]:
        """Open the Leases of a namespace, which creates nothing.

        `FakeCluster` uses `identity` to know whether it has cut this user off.
        """

    def open_proofs(
        self, namespace: str | None, identity: str
    ) -> AbstractAsyncContextManager[Proofs | None]:
        """Set up fast failover for this process. Yields `None` if the backend cannot do it."""
        return nullcontext()


class Backend(ABC):
    """The type of all backends, for annotations. Its protocol is private, so do not subclass it.

    One backend serves many elections and components. It opens with its first user, closes with
    its last, and can open again.
    """

    @property
    @abstractmethod
    def _provider(self) -> Provider: ...


P_co = TypeVar("P_co", bound=Provider, covariant=True)


class _HasProvider(Protocol[P_co]):
    """Lets a type checker see that a `KubernetesBackend` has a `KubernetesProvider`."""

    @property
    def _provider(self) -> P_co: ...


def provider_of(backend: _HasProvider[P_co]) -> P_co:
    """Return a backend's provider. Nothing else may touch that private attribute."""
    return backend._provider  # noqa: SLF001  This function is the interface.
