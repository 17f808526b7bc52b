"""A real PostgreSQL server, on a Unix socket in a folder of its own."""

import contextlib
import os
import pwd
import signal
import sys
import tempfile
from pathlib import Path

from tests.support import binaries
from tests.support.processes import Process

_AS_USER = """
import os, sys
uid, gid = map(int, sys.argv[1:3])
os.setgroups([]); os.setgid(gid); os.setuid(uid)
os.execv(sys.argv[3], sys.argv[3:])
"""


@contextlib.contextmanager
def postgres_server():
    """Yield the folder of the socket. The user `postgres` may do anything, with no password."""
    with tempfile.TemporaryDirectory(prefix="postgres-") as name:
        folder, programs, as_user = Path(name), binaries.postgres(), []
        if os.geteuid() == 0:  # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            as_user = [sys.executable, "-c", _AS_USER, nobody.pw_uid, nobody.pw_gid]

        def start(program, *options):
            command = [*as_user, programs / program, "-D", folder / "data", *options]
            return Process(command, cwd=folder, env={"LC_ALL": "C", "TZ": "GMT"})

        with start("initdb", "-U", "postgres", "-E", "UTF8", "--auth=trust", "--no-sync") as initdb:
            assert initdb.wait(120) == 0
        with start("postgres", "-k", folder, "-p", 5432, "-F", "--listen_addresses=") as server:
            server.wait_for("ready to accept connections", 60)
            try:
                yield folder
            finally:
                server.signal(signal.SIGQUIT)  # A kill would leave its shared memory behind.
                server.wait()
