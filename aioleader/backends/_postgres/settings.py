"""From a user's URL to libpq's parameters. No error quotes the URL, which may hold a password."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import attrs
import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import printable
from aioleader._environment import raw_variable, variable
from aioleader.backends._postgres import URL_SCHEME

_DEFAULTS = {
    "application_name": "aioleader",
    "connect_timeout": "3",  # For each host. The time after which the next one is tried.
    "target_session_attrs": "primary",  # Of several hosts, skip the standbys.
}

# SQLAlchemy's URLs pass these on to asyncpg, and libpq would refuse them.
_ASYNCPG_OPTIONS = {"async_fallback", "prepared_statement_cache_size", "statement_cache_size"}

_INVALID = (
    "the PostgreSQL URL is not valid: write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with only libpq's parameters after a '?'. In a password, write @ as %40, / as %2F, % as %25 "
    "and a space as %20"
)


@attrs.frozen
class Settings:
    parameters: Mapping[str, str] = attrs.field(repr=False)
    """What to pass to libpq."""
    server: str
    """The hosts and ports, for messages."""
    database: str
    user: str

    @property
    def place(self) -> str:
        return printable(f"the PostgreSQL database {self.database} at {self.server}")


def read_settings(dsn: str) -> Settings:
    """Raises `ConfigurationError` if `dsn` is no connection string."""
    parameters = _parse(dsn)
    effective = {}
    for option in pq.Conninfo.get_defaults():
        key, name = option.keyword.decode(), (option.envvar or b"").decode()
        if name and variable(name) != raw_variable(name):
            parameters.setdefault(key, variable(name))  # libpq would keep the white space.
        elif key in _DEFAULTS and option.val in (None, option.compiled) and not variable(name):
            parameters.setdefault(key, _DEFAULTS[key])
        effective[key] = parameters.get(key) or (option.val or b"").decode(errors="replace")
        if _has_stray_password(key, effective[key]):
            if name and effective[key] == variable(name):
                raise ConfigurationError(
                    f"{name} holds more than the {key}: give a URL in AIOLEADER_BACKEND, and a "
                    "password in PGPASSWORD"
                )
            raise ConfigurationError(_INVALID)
    service = effective["service"] and f"the service {effective['service']}"
    host = effective["host"] or effective["hostaddr"] or service or "the default socket"
    user = effective["user"]
    return Settings(parameters, f"{host}:{effective['port']}", effective["dbname"] or user, user)


def _has_stray_password(key: str, value: str) -> bool:
    """Whether a typing error may have put a password into a value that messages show.

    libpq reads `user= password=x` as the user "password=x", and `/shop&password=x` as a database.
    """
    if re.search(r"(password|pwd)\s*=", value, re.IGNORECASE):
        return True
    return key in ("host", "dbname") and bool(re.search(r":.*@", value))


def _parse(dsn: str) -> dict[str, str]:
    scheme = URL_SCHEME.match(dsn)
    try:
        found = conninfo_to_dict(_libpq_url(dsn[scheme.end() :]) if scheme else dsn)
        parameters = {key: str(value) for key, value in found.items()}
    except (psycopg.Error, UnicodeError):
        parameters = None
    # With a raw @ or / in the password, libpq takes part of it for the host, the port or the
    # database, which the error for the failed connection would then show.
    if (
        parameters is None
        or "\0" in dsn
        or not re.fullmatch(r"[0-9,]*", parameters.get("port", ""))
        or (scheme and "@" in parameters.get("host", "") + parameters.get("dbname", ""))
    ):
        raise ConfigurationError(_INVALID)
    return parameters


def _libpq_url(after_scheme: str) -> str:
    """Translate what SQLAlchemy allows in a URL's query, and libpq does not."""
    # The query starts at the first ? after the password, which may contain one too.
    start = re.match(r"([^@/]*@)?[^?]*", after_scheme)
    address = start[0] if start else ""
    query, hosts, ports = [], [], []
    for pair in filter(None, after_scheme[len(address) + 1 :].split("&")):
        key, _, value = pair.partition("=")
        if key == "host" and (both := re.fullmatch(r"([^:/]+):([0-9]+)", unquote(value))):
            hosts.append(both[1])
            ports.append(both[2])
        elif key == "ssl":
            mode = {"true": "require", "false": "disable"}.get(value.lower(), value)
            query.append(f"sslmode={mode}")
        elif key not in _ASYNCPG_OPTIONS:
            query.append(pair)
    if hosts:
        query += [f"host={','.join(hosts)}", f"port={','.join(ports)}"]
    return f"postgresql://{address}?{'&'.join(query)}"
