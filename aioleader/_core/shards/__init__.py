"""Shards, as a pure state machine. Start with `member.py`."""
