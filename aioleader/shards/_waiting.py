"""Why a replica can start no shard, in words for its log and its report."""

from math import inf

from aioleader._core.shards.member import Member
from aioleader._core.shards.names import MOST_SEATS
from aioleader._core.shards.table import Unreadable

UNTIL_MAJORITY = "more replicas are configured for"


def why_waiting(member: Member, now: float) -> str | None:
    """Why this replica can start no shard. Returns `None` if it can start one, and also while it
    only waits for a few replies from the backend, as on joining."""
    overview, options = member.overview, member.options
    seats, table = overview.seats, overview.table
    if overview.unreadable is Unreadable.NEWER:
        return (
            f"the Lease {options.names.table} is from a newer aioleader: upgrade it here, or stop "
            "the newer replicas, after which this one replaces that Lease"
        )
    if now < seats.reset_ends_at:
        return (
            "a replica's own Lease (seat) was deleted or emptied, so its last holder may go on "
            "working for up to a lease duration. If this repeats, look for a tool that prunes or "
            "replaces Leases"
        )
    if unknown := seats.held.keys() - seats.claims.keys():
        return (
            f"the Lease {options.names.seat(min(unknown))} is held, and does not say which shards "
            "its holder owns: stop whatever else writes to it, or removes its annotations"
        )
    if member.seat is None and overview.listed_at > -inf and len(seats.held) >= MOST_SEATS:
        return f"all {MOST_SEATS} Leases for replicas (seats) are taken: run fewer replicas"
    if table and table.count != options.count and member.seat in table.members:
        until = f"{UNTIL_MAJORITY} {options.count} than for {table.count}"
        if held_up := [at for at, each in table.members.items() if each.keeps_count]:
            until = (
                "the replica whose work would not stop has left (it holds the Lease "
                f"{options.names.seat(held_up[0])})"
            )
        return (
            f"the other replicas use {table.count} shards, and this one is configured for "
            f"{options.count}: it stands by until {until}"
        )
    return None
