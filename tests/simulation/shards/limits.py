"""What the judge of shards may let pass, beyond what that of elections may."""

from enum import Enum


class ShardLimit(Enum):
    """As a `Limit`: the name in bold in docs/guarantees.md, and the exact case."""

    OWNER_GONE = "Lost shard copy: the last owner died or was cut off before its write-back"
    BETWEEN_OWNERS = "Lost shard copy: the Lease was deleted or edited between two owners"
    OTHER_COUNT_DELETED = "Lost shard copy: the other count's Lease was deleted or edited"
    CLEAR_DELETED = "Lost shard copy: a removal was deleted before the replicas had seen it"
    STAMP_GONE = "Edited stamp: a deletion or an edit may have removed the owner's stamp"
    STAMP_EDITED = "Edited stamp: an edit made old values look like a later owner's"
    HELD_COUNT = "Slow cleanup: work that outlasted the grace kept its count active"
    IDLE_SEAT = "Unseen seat: a dead member's seat claims nothing, and no watch showed it"
    SLOW_SEAT = "Clock drift: a seat whose clock is slow may look silent, and the others then list"

    def __str__(self):
        return self.value
