"""Test code that uses aioleader, without a cluster."""

from aioleader.testing._fake import FakeCluster

__all__ = ["FakeCluster"]
