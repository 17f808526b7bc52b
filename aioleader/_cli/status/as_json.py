"""What `aioleader status -o json` prints for Leases and sets of shards."""

from collections.abc import Sequence

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.monitor import Update
from aioleader._cli.shard_status import ShardsStatus
from aioleader._core.record import Json, Record
from aioleader._core.shards.masks import shards_in


def all_as_json(leases: Sequence[Update], shards: Sequence[ShardsStatus]) -> Json:
    items = {"items": [_lease_fields(*lease) for lease in leases]}
    return items | {"shards": [_shards_fields(each) for each in shards]} if shards else items


def one_as_json(name: str, leases: Sequence[Update], shards: Sequence[ShardsStatus]) -> Json:
    """The JSON for one name, which has at most one Lease and one set of shards.

    A Lease's JSON fields are there, as null, even if the name is only a set of shards, so that
    scripts can rely on them.
    """
    no_lease = dict.fromkeys(_lease_fields(name, None, LeaseStatus(LeaseState.DELETED)))
    fields = _lease_fields(*leases[0]) if leases else no_lease | {"name": name}
    return fields | {"shards": _shards_fields(shards[0])} if shards else fields


def _lease_fields(name: str, record: Record | None, status: LeaseStatus) -> Json:
    lease = record or Record()
    return {
        "name": name,
        "state": status.state,
        **_holder_fields(lease),
        "transitions": lease.spec.transitions,
        "holderRank": lease.holders_rank,
    }


def _holder_fields(lease: Record) -> Json:
    return {
        "holder": lease.spec.holder or None,
        "address": lease.address,
        "acquireTime": lease.spec.acquired,
        "renewTime": lease.spec.renewed,
        "leaseDurationSeconds": lease.spec.duration,
    }


def _shards_fields(shards: ShardsStatus) -> Json:
    members = [
        {
            "seat": member.seat,
            "state": member.state,
            **_holder_fields(member.record),
            "count": member.count,
            "owned": shards_in(member.mask),
            "failing": member.failing.count if member.failing else 0,
            "firstFailing": member.failing.first if member.failing else [],
        }
        for member in shards.members
    ]
    return {
        "name": shards.name,
        "tableState": shards.table,
        "activeCount": shards.count,
        "members": members,
        "unowned": None if shards.unowned is None else shards_in(shards.unowned),
    }
