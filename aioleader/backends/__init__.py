"""Where Leases are kept."""

from aioleader.backends._base import Backend
from aioleader.backends._kubernetes import KubernetesBackend
from aioleader.backends._local import LocalBackend
from aioleader.backends._postgres import PostgresBackend
from aioleader.backends._postgres.fence import fence_sql
from aioleader.backends._standalone import StandaloneBackend

__all__ = [
    "Backend",
    "KubernetesBackend",
    "LocalBackend",
    "PostgresBackend",
    "StandaloneBackend",
    "fence_sql",
]
