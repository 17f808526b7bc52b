"""Runs a command as the root of new namespaces, who has no privilege on the machine."""

import os
import pwd
import shutil
import subprocess
from pathlib import Path

from tests.support.binaries import UnavailableError
from tests.support.processes import Process

_ID_COUNT = 65536  # So that a container may run as any ordinary user.

# The kernel lets the machine's root change its settings from inside any namespace, and a kubelet
# tries to. So root hands the node to ids from here on, which lie above those that systems assign.
_UNUSED_ID = 0x7000_0000

# A process gains its rights in a user namespace at the first exec after its ids are mapped.
_AWAIT_IDS = 'echo unshared; until grep -q . /proc/self/gid_map; do sleep 0.05; done; exec "$@"'
_OTHERS = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]


def require():
    """Raise `UnavailableError` unless this machine lets us make the namespaces."""
    if not (shutil.which("unshare") and shutil.which("setpriv")):
        raise UnavailableError("A kubelet needs Linux, with unshare and setpriv from util-linux.")
    probe = [*_without_privilege(), "unshare", "--map-root-user", *_OTHERS, "true"]
    result = subprocess.run(probe, cwd="/", capture_output=True, text=True)
    if result.returncode:
        raise UnavailableError(
            f"This machine does not allow user namespaces ({result.stderr.strip()}). "
            "Run the tests on one that does, such as a virtual machine."
        )
    if os.geteuid() != 0:
        _subordinate_ids("uid"), _subordinate_ids("gid")


def start(command, folder, env):
    """Give `folder` to the namespaces' root, and return the `Process` that runs `command` there.

    Its only child is `command`, as process 1. Closing it ends everything in the namespaces.
    """
    if os.geteuid() == 0:
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, _UNUSED_ID, _UNUSED_ID)
    only_env = ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
    outer = [*_without_privilege(), *only_env, "unshare", "--user", "sh", "-c", _AWAIT_IDS, "sh"]
    process = Process([*outer, "unshare", *_OTHERS, *command], cwd="/")
    try:
        process.wait_for("^unshared$")
        _map_ids(process.pid, "uid", os.geteuid())
        _map_ids(process.pid, "gid", os.getegid())
    except BaseException:
        process.close()
        raise
    return process


def _without_privilege():
    if os.geteuid() != 0:
        return []
    return ["setpriv", f"--reuid={_UNUSED_ID}", f"--regid={_UNUSED_ID}", "--clear-groups"]


def _map_ids(pid, kind, own_id):
    if os.geteuid() == 0:
        Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {_UNUSED_ID} {_ID_COUNT}")
    else:
        ranges = [0, own_id, 1, 1, _subordinate_ids(kind), _ID_COUNT - 1]
        subprocess.run([f"new{kind}map", str(pid), *map(str, ranges)], check=True)


def _subordinate_ids(kind):
    """Return the first of the further uids or gids that the machine grants to this user."""
    table, user = Path(f"/etc/sub{kind}"), pwd.getpwuid(os.geteuid())
    if shutil.which(f"new{kind}map") and table.exists():
        for row in table.read_text().splitlines():
            owner, *ids = row.split(":")
            if owner in (user.pw_name, str(user.pw_uid)) and int(ids[1]) >= _ID_COUNT - 1:
                return int(ids[0])
    raise UnavailableError(
        f"A container's users need new{kind}map, from the package uidmap, "
        f"and {_ID_COUNT} ids for {user.pw_name} in {table}."
    )
