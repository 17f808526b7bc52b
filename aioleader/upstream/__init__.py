"""Report to several hubs, and work with one of them at a time."""

from aioleader.upstream._cluster import ClusterUpstream
from aioleader.upstream._selector import UpstreamSelector
from aioleader.upstream._types import Upstream, UpstreamLost, UpstreamState

__all__ = ["ClusterUpstream", "Upstream", "UpstreamLost", "UpstreamSelector", "UpstreamState"]
