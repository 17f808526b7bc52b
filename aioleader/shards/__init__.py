"""Spread work over all replicas, with at most one owner for each shard."""

from aioleader.shards._report import Owner, ShardsReport
from aioleader.shards._schedules import ShardScheduleControl
from aioleader.shards._shards import Shards

__all__ = ["Owner", "ShardScheduleControl", "Shards", "ShardsReport"]
