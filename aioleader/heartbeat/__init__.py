"""Keep a Node alive by renewing its Lease, as the kubelet does."""

from aioleader.heartbeat._heartbeat import NodeHeartbeat

__all__ = ["NodeHeartbeat"]
