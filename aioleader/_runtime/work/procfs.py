"""What Linux's /proc says about other processes. On other systems, it finds no process."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def is_usable() -> bool:
    """Whether there is a /proc with our process ids. One of an outer PID namespace has others."""
    with suppress(OSError):
        return Path("/proc/self").readlink().name == str(os.getpid())
    return False


def start_time(pid: int) -> bytes | None:
    """When a process started, which tells it from a later one with the same id.

    It is `None` if the process has exited, even if it remains as a zombie.
    """
    fields = _status(pid)
    return fields[19] if fields and fields[0] not in (b"Z", b"X") else None


def environment(pid: int) -> bytes:
    """A process's variables, each ending in a null byte. An `exec` can cut the result short."""
    return _read(pid, "environ")


def children(pid: int) -> list[int]:
    with suppress(OSError):
        threads = [int(each.name) for each in Path(f"/proc/{pid}/task").iterdir()]
        return [child for thread in threads for child in _children_of_thread(pid, thread)]
    return []


def possible_orphans() -> set[int]:
    """Some processes, which include each descendant of this process whose parent has exited.

    The kernel gives such an orphan to the main thread of process 1, or of a nearer ancestor that
    has asked for orphans. Reading their children costs far less than reading all of /proc.
    """
    return {child for pid in _lineage(os.getpid()) for child in _children_of_thread(pid, pid)}


@cache
def _lineage(pid: int) -> set[int]:
    """A process, its ancestors, and process 1, which is not an ancestor under `kubectl exec`."""
    found = {1}
    while pid not in found and (fields := _status(pid)):
        found.add(pid)
        pid = int(fields[1])
    return found


def _status(pid: int) -> list[bytes]:
    """The fields that follow the program's name, which may itself have spaces and brackets."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _children_of_thread(pid: int, thread: int) -> list[int]:
    return [int(each) for each in _read(pid, f"task/{thread}/children").split()]


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes() if is_usable() else b""
    except OSError:  # The process has exited, or belongs to another user.
        return b""
