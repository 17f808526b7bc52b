"""Real PostgreSQL servers on loopback, their standbys, and PgBouncer. This is a pytest plugin."""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import attrs
import pytest

from tests.support import binaries
from tests.support.ports import HOST, free_port
from tests.support.processes import Process

PASSWORD = "s3cret-pw"

_AS_USER = """
import os, sys
uid, gid = map(int, sys.argv[1:3])
os.setgroups([]); os.setgid(gid); os.setuid(uid)
os.execv(sys.argv[3], sys.argv[3:])
"""


def _run_unprivileged(folder, program, *arguments):
    """PostgreSQL and PgBouncer refuse to run as root, so root runs them as `nobody`."""
    as_user = []
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        for path in (folder, *folder.rglob("*")):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        as_user = [sys.executable, "-S", "-c", _AS_USER, nobody.pw_uid, nobody.pw_gid]
    env = {"LC_ALL": "C", "TZ": "GMT"} | dict.fromkeys(_libpq_variables())
    return Process([*as_user, program, *arguments], cwd=folder, env=env)


def _libpq_variables():
    return [name for name in os.environ if name.startswith("PG")]


class Server:
    """A server with its data in a temporary folder. With `standby_of`, it streams from that one.

    The user `postgres` may do anything over the socket in `folder`. TCP needs a password.
    """

    def __init__(self, *, standby_of=None, **settings):
        self.port = free_port()
        self._primary, self._settings = standby_of, {"fsync": "off", **settings}
        self._programs, self._process = binaries.postgres(), None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
            if primary := self._primary:
                source = ["-h", primary.folder, "-p", primary.port, "-U", "postgres"]
                self.run("pg_basebackup", *source, "-D", "data", "-R", "-c", "fast", "--no-sync")
            else:
                version = self.run("postgres", "--version").split()[2]
                empty = binaries.cached_folder(f"postgresql-data-{version}", self._initdb)
                shutil.copytree(empty, self.folder / "data")
            stack.callback(self.stop, signal.SIGQUIT)  # A kill would leave shared memory behind.
            self.start()
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *exc_info):
        self._close()

    def _initdb(self, cache, lock):
        """Put an empty data folder in the cache, as copying one takes a fraction of the time."""
        auth = ["--auth-local=trust", "--auth-host=scram-sha-256"]
        self.run("initdb", "-D", "empty", "-U", "postgres", "-E", "UTF8", *auth, "--no-sync")
        shutil.move(self.folder / "empty", cache)

    def run(self, program, *arguments):
        """Run one of PostgreSQL's programs in `folder`, and return what it printed."""
        with _run_unprivileged(self.folder, self._programs / program, *arguments) as process:
            assert process.wait(120) == 0
        return process.stdout

    def start(self):
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        options += ["-D", "data", "-k", self.folder, "-p", self.port, "-h", HOST]
        self._process = _run_unprivileged(self.folder, self._programs / "postgres", *options)
        self._process.wait_for("ready to accept (read-only )?connections", 60)

    def stop(self, how=signal.SIGINT):
        """SIGINT ends the sessions and shuts down cleanly. SIGQUIT is a crash."""
        if process := self._process:
            self._process = None
            with process:
                process.signal(how)
                process.wait(60)

    def connect(self, database="postgres"):
        """A connection of the superuser's, in autocommit mode."""
        import psycopg

        return psycopg.connect(
            host=str(self.folder), port=self.port, user="postgres", dbname=database, autocommit=True
        )

    def sql(self, statement, parameters=None, *, database="postgres"):
        """Run a statement as the superuser, and return its rows."""
        with self.connect(database) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def database(self):
        """A new database, whose owner has the same name and no other right."""
        name = f"shop_{secrets.token_hex(4)}"
        with self.connect() as admin:
            admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
            admin.execute(f"CREATE DATABASE {name} OWNER {name}")
        return Database(self, name)


@attrs.frozen
class Database:
    server: Server
    name: str

    def url(self, *ports, user=None):
        """The owner's URL. `ports` are those of proxies or of several servers."""
        hosts = ",".join(f"{HOST}:{port}" for port in ports or [self.server.port])
        return f"postgresql://{user or self.name}:{PASSWORD}@{hosts}/{self.name}"

    def sql(self, statement, parameters=None):
        return self.server.sql(statement, parameters, database=self.name)

    def new_role(self):
        """The name of a new role, which may only log in."""
        role = f"guest_{secrets.token_hex(4)}"
        self.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        return role

    def kill_sessions(self):
        self.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [self.name]
        )

    def count_sessions(self):
        return self.sql("SELECT count(*) FROM pg_stat_activity WHERE usename = %s", [self.name])[0][
            0
        ]


@contextlib.contextmanager
def pgbouncer(database, mode="transaction", sessions=2):
    """Yield the port of a PgBouncer in front of `database`. `sessions` is for transaction mode."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not program:
        raise binaries.UnavailableError("PgBouncer is missing: apt-get install pgbouncer")
    port, size = free_port(), sessions if mode == "transaction" else 20
    with tempfile.TemporaryDirectory(prefix="pgbouncer-") as name:
        folder = Path(name)
        (folder / "users").write_text(f'"{database.name}" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n{database.name} = host={HOST} port={database.server.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = users\npool_mode = {mode}\n"
            f"default_pool_size = {size}\nserver_login_retry = 1\n"
        )
        with _run_unprivileged(folder, program, "pgbouncer.ini") as process:
            process.wait_for("process up")
            yield port


@pytest.fixture(scope="session")
def postgres_server():
    """The server that this worker's tests share. Keep to a database, and leave it running."""
    with Server() as server:
        yield server


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """A new `Database`. libpq's variables name it, so `backend="postgres"` leads there."""
    database = postgres_server.database()
    owner = dict.fromkeys(["PGUSER", "PGDATABASE"], database.name) | {"PGPASSWORD": PASSWORD}
    for name, value in {"PGHOST": HOST, "PGPORT": postgres_server.port, **owner}.items():
        monkeypatch.setenv(name, str(value))
    yield database
    postgres_server.sql(f"DROP DATABASE {database.name} WITH (FORCE)")


@pytest.fixture(autouse=True)
def postgres_where_named(request, monkeypatch):
    """Hide the machine's own PostgreSQL. A test with the parameter "postgres" gets a database."""
    for name in _libpq_variables():
        monkeypatch.delenv(name)
    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    if any(isinstance(each, str) and each == "postgres" for each in parameters):
        request.getfixturevalue("postgres")


@pytest.fixture(params=["local", "postgres"])
def local_or_postgres(request, monkeypatch):
    """Run the test on each of the two as the default backend, and give it that backend's name."""
    monkeypatch.setenv("AIOLEADER_BACKEND", request.param)
    return request.param
