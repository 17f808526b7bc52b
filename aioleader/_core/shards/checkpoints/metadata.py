"""What a checkpoint Lease holds besides its values: a label, its owner's token, and any key."""

from collections.abc import Mapping

import attrs

from aioleader._core.record import Record
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import (
    CHECKPOINT_LABEL,
    LeaseNames,
    ShardOrKey,
    split_checkpoint_name,
)
from aioleader._core.wire import stored_key, with_key


def stamp_of(record: Record) -> int:
    """The token of the last owner that used this Lease, or 0.

    A token is the version of an earlier write. So a token above the Lease's own version comes from
    another store, as when the Lease was copied to a new cluster, and counts as none.
    """
    stamp = record.owner_token or 0
    return stamp if stamp <= record.version else 0


def has_label(record: Record) -> bool:
    return CHECKPOINT_LABEL in (record.source.get("metadata", {}).get("labels") or {})


def with_metadata(record: Record, unit: ShardOrKey) -> Record:
    """Add the label by which checkpoint Leases are listed, and the key for `aioleader state`.

    Every write does this, since a Lease that was replaced from a manifest may lack them.
    """
    if isinstance(unit, Key) and unit.text is not None and stored_key(record) != unit.text:
        record = with_key(record, unit.text)
    metadata = dict(record.source.get("metadata", {}))
    metadata["labels"] = (metadata.get("labels") or {}) | {CHECKPOINT_LABEL: "true"}
    return attrs.evolve(record, source={**record.source, "metadata": metadata})


def checkpoints_among(names: LeaseNames, records: Mapping[str, Record]) -> dict[ShardOrKey, Record]:
    """The checkpoint Leases of this set of shards among `records`, by their shard or key."""
    found: dict[ShardOrKey, Record] = {}
    for lease, record in records.items():
        split = split_checkpoint_name(lease)
        if split and split[0] == names.name:
            unit = split[1]
            # An annotation that someone has edited must not make this Lease pass for another key's.
            if (text := stored_key(record)) is not None and (key := Key.of(text)) == unit:
                unit = key
            found[unit] = record
    return found
