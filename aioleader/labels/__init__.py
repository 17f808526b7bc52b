"""Label the leader's pod, so that a Service can select it."""

from aioleader.labels._label import LeaderLabel

__all__ = ["LeaderLabel"]
