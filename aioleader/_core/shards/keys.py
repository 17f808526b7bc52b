"""Which shard a key belongs to, and the limits on keys."""

import hashlib
from typing import ClassVar

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted

LONGEST_KEY = 1024
MOST_KEYS = 100_000
MOST_KEYS_WITH_DATA = 5000
"""Each key with a checkpoint or a schedule's record has a Lease, and every member lists them all
once a minute. A member learns of the others' new keys only from those lists, so members that add
keys at the same time can pass this limit together."""
DIGEST_LENGTH = 32


def shard_of(key: str | bytes | int, count: int) -> int:
    """The first 8 bytes of the key's SHA-256, as a big-endian number, modulo `count`.

    Replicas of different versions have to agree on this, so it must never change.
    """
    if isinstance(key, str):
        key = _encoded(key)
    elif isinstance(key, int) and not isinstance(key, bool):
        try:
            key = b"%d" % key
        except ValueError:
            raise ConfigurationError(
                "the key is an integer too long to print: pass bytes"
            ) from None
    elif not isinstance(key, bytes):
        raise ConfigurationError(
            f"a shard's key is a str, bytes or an int, not a {type(key).__name__}: "
            "pass str(key), if that is the same in every process"
        )
    return int.from_bytes(hashlib.sha256(key).digest()[:8]) % count


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


@attrs.frozen(cache_hash=True)
class Key:
    """A key, identified by the hash that names its checkpoint Lease."""

    digest: str
    """The first hex digits of the key's SHA-256."""
    text: str | None = attrs.field(default=None, eq=False)
    """The key itself. It is unknown if we have only seen a Lease that does not name it."""
    count: ClassVar[int] = 0
    """Always 0, since a key's data does not depend on the number of shards. Where data saved under
    different numbers of shards is compared (rule 'shard 13' in docs/protocol.md), data saved by key
    is treated as if saved with 0 shards."""

    @classmethod
    def of(cls, text: str) -> "Key":
        return cls(hashlib.sha256(_encoded(text)).hexdigest()[:DIGEST_LENGTH], text)

    def number_under(self, count: int) -> int:
        """The key's shard if there are `count` shards.

        This equals `shard_of`, whose 8 bytes are the first 16 digits of the digest.
        """
        return int(self.digest[:16], 16) % count

    def __str__(self) -> str:
        if self.text is None:
            return f"the key whose hash is {self.digest}"
        return f"the key {quoted(self.text)}"
