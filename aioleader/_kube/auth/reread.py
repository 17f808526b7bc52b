"""Reads a kubeconfig again while a backend is open, to pick up new credentials and nothing else.

An election that moved to another server or namespace would lead there, beside the replicas that
stayed behind. So the context that was chosen at first stays chosen, whatever `current-context`
says later, and credentials are taken from it only while it names the same server.
"""

from collections.abc import Sequence
from pathlib import Path

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._kube.auth.files import is_absent, read_bytes
from aioleader._kube.auth.kubeconfig import Context, load
from aioleader._kube.auth.login import Login
from aioleader._kube.auth.user import login_of
from aioleader._log import log

# The fields of a cluster that decide which server a request reaches.
_ROUTE = ("server", "tls-server-name", "proxy-url")


def read_present(paths: Sequence[Path]) -> dict[Path, bytes]:
    """Read the files. Like kubectl, skip those that are absent, unless all are."""
    present = [path for path in paths if not is_absent(path)]
    return {path: read_bytes(path) for path in present or paths}


class KubeconfigRereader:
    """Tracks the credentials of one context. Its methods block, and must run one at a time."""

    def __init__(self, paths: Sequence[Path], contents: dict[Path, bytes], first: Context) -> None:
        self.login = login_of(first)
        self._paths, self._first = paths, first
        self._contents = contents
        self._parsed = first  # Parsing is slow, so it is repeated only if `_contents` change.
        self._in_use = first  # The context from which `login` was made.
        # A pipe, as from the shell's <(...), can be read only once.
        self._rereadable = all(path.is_file() for path in contents)

    def reread(self) -> Login:
        """Read the kubeconfig again, and return its login: the same object unless it changed.

        Raises `ConfigurationError` if the files offer none that is safe to use.
        """
        if not self._rereadable:
            return self.login
        if (contents := read_present(self._paths)) != self._contents:
            context = load(contents, self._first.name)
            self._warn_of_new_namespace(context)
            self._contents, self._parsed = contents, context
        context = self._parsed
        if (context.cluster, context.user) != (self._in_use.cluster, self._in_use.user):
            self.login, self._in_use = self._checked_login(context), context
        return self.login

    def _checked_login(self, context: Context) -> Login:
        for key in _ROUTE:
            if context.cluster.get(key, str) != self._first.cluster.get(key, str):
                raise ConfigurationError(
                    f"{key} of {context.cluster} has changed. A running election never moves, so "
                    "it keeps its server and its old credentials; restart all replicas to move"
                )
        login = login_of(context)
        if login.anonymous and not self.login.anonymous:  # The file may be half written.
            raise ConfigurationError(f"{context.section} has lost its credentials; put them back")
        tls = login.tls.read()
        tls.context()  # Raises if a certificate or a key is unusable.
        return attrs.evolve(login, tls=tls)

    def _warn_of_new_namespace(self, context: Context) -> None:
        old, new = (each.section.fields.get("namespace") for each in (self._parsed, context))
        if new != old:
            log.warning(
                "the namespace of %s has changed from %r to %r. Running elections stay where they "
                "are, but replicas that start later with this context's namespace would use "
                "another Lease",
                context.section,
                old or "default",
                new or "default",
            )
