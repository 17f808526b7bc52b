"""What every backend is: a public object that holds a provider, which does the work.

They are separate so that the rest of aioleader can call the provider's methods without those
becoming public API.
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
    """Set only by a backend with no election (standalone): the holder's name, which every candidate
    reports as it leads."""

    may_exit = True
    """Whether the option `exit_on` may end the process. False for a backend on which no second
    process could take over."""

    wall_clock = WallClock()
    """The clock for schedules, and for the timestamps in Leases."""

    driver_factory: Callable[..., Any] | None = None
    """Set if the backend needs a subclass of `Driver`, which does an election's I/O and timers."""

    @abstractmethod
    def open(self, namespace: str | None, identity: str = "") -> AbstractAsyncContextManager[Store]:
        """Open the Leases of a namespace, which creates nothing.

        `FakeCluster` uses `identity` to know whether a test has cut this replica off from the
        cluster.
        """

    def open_proofs(
        self, namespace: str | None, identity: str
    ) -> AbstractAsyncContextManager[Proofs | None]:
        """Set up fast failover for this process. Yields `None` if the backend cannot do it."""
        return nullcontext()


class Backend(ABC):
    """The type of all backends, for annotations. Its methods are private, so do not subclass it.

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
