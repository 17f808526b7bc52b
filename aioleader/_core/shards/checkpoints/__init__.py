"""The checkpoints and schedule records of shards and of keys.

The rules are 'shard 11' to 'shard 15' in docs/protocol.md.

Each shard or key that has any keeps them in a *checkpoint Lease* of its own. Start with
`manager.py`, which uses the other files:

    lease.py          one Lease's loads, saves and write-backs
    metadata.py       the label and the annotations that each such Lease has
    requests.py       which Leases may send a request to the backend now
    copies.py         what each Lease was last seen to hold, and whether to write that back
    lists.py          when to list all the Leases
    first_calls.py    the loads and saves that wait for a list
    other_counts.py   whether later checkpoints were saved under another number of shards
    carry_over.py     where a shard's schedules go on after the number of shards has changed

One Lease for all the keys of a shard would make a handover faster, but not a save. For 1,000 keys
in 64 shards, on two heavily loaded cores, the requests of a handover took 0.3 s instead of 7.6 s,
and one save of each key took 6.2 s instead of 5.6 s. But a Lease holds 256 KiB of annotations,
which is less than 16 full keys, and a new number of shards would have to move values between
Leases. So each key has its own.
"""
