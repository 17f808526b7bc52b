"""Proof of death on one machine: a lock file for each process. These functions block.

Protocol rule 'proof 6': a process locks its file and never unlocks it, so only the kernel does,
when the process has ended. The file is empty, except while `aioleader run` runs a command. Then it
names that command's process group, which can outlive every holder of the lock.
"""

import hashlib
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from aioleader._core.errors import BackendError

if TYPE_CHECKING:  # `aioleader run` imports this module, also on a Python without sqlite3.
    from aioleader.backends._local.file import LeaseFile

SWEEP_AGE = 60.0
"""A lock file younger than this many seconds is never removed: its process may be about to lock
it."""

NO_LOCK_FILE = "it names no valid lock file"

_INFIX = "-process-"
_NAME = "[0-9a-f]{32}"
_FINGERPRINT = re.compile(rf"(?P<name>{_NAME})-(?P<inode_hash>[0-9a-f]{{16}})")
_COMMAND = re.compile(r"(?P<group>[1-9][0-9]{0,8}) (?P<namespace>\S+)\n")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@attrs.frozen
class ProcessLock:
    path: Path
    descriptor: int
    """Never closed, so the lock lasts until the process ends. A forked child inherits it, and
    followers then cannot see that we died until the child has ended too."""
    fingerprint: str
    """The random part of the file's name, and a hash of its inode."""

    def is_intact(self) -> bool:
        """Whether we still hold the lock: the file may be removed, or our descriptor closed."""
        try:
            is_ours = os.path.samestat(os.fstat(self.descriptor), self.path.lstat())
            with _opened_if_unlocked(self.path) as unlocked:
                return is_ours and unlocked is None
        except OSError:
            return False


_locks: dict[tuple[int, Path], ProcessLock] = {}  # By process id, so that a fork makes its own.


def lock_own_file(lease_path: Path) -> ProcessLock:
    """This process's lock, made on first use. Raises `BackendError` if it cannot be made."""
    key = (os.getpid(), lease_path)
    if key not in _locks or not _locks[key].is_intact():
        _locks[key] = create_lock(lease_path)
    return _locks[key]


def create_lock(lease_path: Path) -> ProcessLock:
    try:
        import fcntl
    except ImportError:
        raise BackendError("this system has no flock: use Linux, macOS or WSL") from None
    name, descriptor = secrets.token_hex(16), None
    path = _lock_path(lease_path, name)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        os.fchmod(descriptor, 0o644)  # Whatever the umask: a follower may be another user's.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock = ProcessLock(path, descriptor, f"{name}-{_inode_hash(os.fstat(descriptor))}")
        if lock.is_intact():
            return lock
        problem = "its file system does not enforce flock"
    except OSError as error:
        problem = str(error.strerror)
    if descriptor is not None:
        os.close(descriptor)
        with suppress(OSError):
            path.unlink()
    raise BackendError(
        f"cannot lock a file beside {lease_path} ({problem}): keep that in a writable directory "
        "on a local disk"
    )


def is_fingerprint(text: str) -> bool:
    return bool(_FINGERPRINT.fullmatch(text))


def doubt_of_death(lease_path: Path, fingerprint: str) -> str | None:
    """Why the process with this fingerprint may be alive, or `None` if it is provably dead.

    `fingerprint` comes from a Lease, so it may be anything.
    """
    parts = _FINGERPRINT.fullmatch(fingerprint)
    if not parts:
        return NO_LOCK_FILE
    path = _lock_path(lease_path, parts["name"])
    try:
        with _opened_if_unlocked(path) as file:
            if file is None:
                return f"{path} is still locked, by the holder or by a child that it forked"
            status = os.fstat(file)
            # A copy of the file was never locked, so its free lock proves nothing. Nor does a file
            # that was just removed: `aioleader run` removes it if it cannot write its command's
            # process group there.
            if not status.st_nlink or _inode_hash(status) != parts["inode_hash"]:
                return f"its lock file {path} was replaced, or was locked under another kernel"
            return _doubt_about_command(os.read(file, 256).decode("latin-1"))
    except OSError as error:
        return f"its lock file {path} cannot be read ({error.strerror})"


def sweep(lease_path: Path, leases: "LeaseFile") -> None:
    """Remove the lock files of ended processes. Keep any that a Lease still names, as followers
    need it to see that the holder is dead."""
    pattern = re.compile(rf"{re.escape(lease_path.name + _INFIX)}({_NAME})")
    with suppress(OSError, BackendError):
        unused = [
            found[1]
            for path in lease_path.parent.iterdir()
            if (found := pattern.fullmatch(path.name)) and _is_old_and_unlocked(path)
        ]
        for name in leases.words_in_no_lease(unused, timeout=0.1) if unused else ():
            with suppress(OSError):  # It may be another user's.
                _lock_path(lease_path, name).unlink()


def pid_namespace() -> str | None:
    """The id of this process's PID namespace, or `None` if that is unknown."""
    with suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink())
    return "darwin" if sys.platform == "darwin" else None


def _lock_path(lease_path: Path, name: str) -> Path:
    return lease_path.with_name(lease_path.name + _INFIX + name)


@contextmanager
def _opened_if_unlocked(path: Path) -> Iterator[int | None]:
    """A descriptor of `path`, or `None` while that is locked. This creates nothing."""
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            # A shared lock, so that two followers that check at once do not block each other, and
            # take that for the holder's lock.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            yield descriptor
    finally:
        os.close(descriptor)


def _is_old_and_unlocked(path: Path) -> bool:
    with suppress(OSError):
        # Check the age first: our test lock on a new file could keep its owner from locking it.
        if time.time() - path.lstat().st_mtime > SWEEP_AGE:
            with _opened_if_unlocked(path) as file:
                return file is not None
    return False


def _inode_hash(status: os.stat_result) -> str:
    """Identify a file. While a process has it open, no other file can get its inode."""
    return hashlib.sha256(f"{_boot_id()} {status.st_dev} {status.st_ino}".encode()).hexdigest()[:16]


@cache
def _boot_id() -> str:
    """Identify the kernel. Two that share a disk, as a VM and its host, may not share locks."""
    with suppress(OSError):
        return _BOOT_ID.read_text().strip()
    return os.uname().nodename


def _doubt_about_command(content: str) -> str | None:
    if not content:
        return None
    command = _COMMAND.fullmatch(content)
    if not command:
        return "its lock file is garbled"
    if command["namespace"] != pid_namespace():  # We would not see a group that is alive.
        return "its command ran in another container, whose processes cannot be seen from here"
    # The command's pid equals its group's id. Check both, as the command may have left the group.
    group = int(command["group"])
    if _exists(-group) or _exists(group):
        return f"its command's process group {group} still has members, if only unreaped ones"
    return None


def _exists(target: int) -> bool:
    try:
        os.kill(target, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
