"""The part of fast failover that all backends share: who waits for the death of which process.

One process may lead hundreds of elections, and its followers should not each watch it. So a backend
keeps one `DeathWatch` for each pod or lock file, for as long as any election follows it.
"""

import asyncio
from collections.abc import Callable, Collection

import attrs


class DeathWatch:
    """Watches one pod or lock file for proof that a process has ended. Backends subclass it.

    The base class never finds proof, and is used where the Lease names nothing that can be watched.
    """

    def __init__(self, doubt: str = "") -> None:
        self.doubt = doubt
        self.followers: set[Follower] = set()
        self.dead: Collection[str] = ()

    def report_dead(self, fingerprints: Collection[str]) -> None:
        """Notify the followers of these processes. Call it on the loop, and only with proof."""
        self.dead = fingerprints
        for follower in list(self.followers):
            if follower.fingerprint in fingerprints:
                follower.on_death()

    def why_no_proof(self, fingerprint: str) -> str:
        """Why there is no proof that the process `fingerprint` died, as a clause for the log."""
        return self.doubt

    def refresh(self, silent_for: float) -> None:
        """Replace the watch's connection, unless it sent something in the last `silent_for` s."""

    def close(self) -> None:
        """Stop watching. Called when no election waits for this pod or lock file any more."""


@attrs.frozen(eq=False)
class Follower:
    """One election's wait for one process. It implements `Following` of `_core/proofs.py`."""

    fingerprint: str
    on_death: Callable[[], None]
    _watch: DeathWatch
    _forget_watch: Callable[[], object]

    def refresh(self, silent_for: float) -> None:
        self._watch.refresh(silent_for)

    def why_no_proof(self) -> str:
        return self._watch.why_no_proof(self.fingerprint)

    def close(self) -> None:
        if self in self._watch.followers:
            self._watch.followers.remove(self)
            if not self._watch.followers:
                self._forget_watch()
                self._watch.close()


class DeathWatches:
    """The open watches of one backend on one event loop. `start` opens the watch for a key."""

    def __init__(self, start: Callable[[str], DeathWatch]) -> None:
        self._start = start
        self._watches: dict[str, DeathWatch] = {}

    def follow(self, key: str, fingerprint: str, on_death: Callable[[], None]) -> Follower:
        if key not in self._watches:
            self._watches[key] = self._start(key)
        watch = self._watches[key]
        follower = Follower(fingerprint, on_death, watch, lambda: self._watches.pop(key))
        watch.followers.add(follower)
        if fingerprint in watch.dead:
            asyncio.get_running_loop().call_soon(on_death)
        return follower
