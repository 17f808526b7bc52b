"""Kubeconfig files, read and merged by kubectl's rules. Errors never quote a secret."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs

from aioleader._core.errors import ConfigurationError, Option, OptionMessage
from aioleader._kube.auth.document import parse
from aioleader._kube.auth.files import decode_text
from aioleader._kube.auth.tls import Pem

T = TypeVar("T")

_KINDS = {str: "a string in quotes", bool: "true or false", list: "a list", dict: "a mapping"}
_MOST_NAMES_LISTED = 20


@attrs.frozen
class Section:
    """A mapping in a kubeconfig. Relative paths in it start from the folder of its `file`."""

    label: str
    file: Path
    fields: dict[str, Any] = attrs.field(repr=False)

    def __str__(self) -> str:
        return f"{self.label} in {self.file}"

    def get(self, key: str, kind: type[T]) -> T:
        """Return a field that must be of type `kind`. A missing one gives "", False, [] or {}."""
        value = self.fields.get(key)
        if value is None:
            return kind()
        if kind is bool and value in ("y", "Y", "n", "N"):  # kubectl reads these as booleans.
            value = value in ("y", "Y")
        if not isinstance(value, kind):
            raise ConfigurationError(f"{key} of {self} must be {_KINDS[kind]}")
        return value

    def items(self, key: str, kind: type[T]) -> list[T]:
        """Return a field that is a list. As in kubectl, a null in it is an empty value."""
        values = [kind() if value is None else value for value in self.get(key, list)]
        if not all(isinstance(value, kind) for value in values):
            raise ConfigurationError(f"each item in {key} of {self} must be {_KINDS[kind]}")
        return values

    def children(self, key: str) -> list["Section"]:
        return [Section(f"an item in {key}", self.file, item) for item in self.items(key, dict)]

    def pem(self, key: str) -> Pem | None:
        """Return a certificate or a private key, from the field `<key>-data` if that is set, or
        else from the file that the field `<key>` names."""
        data, name = self.get(f"{key}-data", str), self.get(key, str)
        if not data:
            return Pem.at(self.file.parent / name) if name else None
        origin = f"{key}-data of {self}"
        with suppress(ValueError):
            content = base64.b64decode("".join(data.split()), validate=True)
            return Pem(origin, decode_text(content, origin))
        raise ConfigurationError(f"{origin} must be PEM text, encoded as base64")


@attrs.frozen
class Context:
    """The chosen context, with the cluster and the user that it names."""

    section: Section
    cluster: Section
    user: Section
    """The user's entry. It is empty if the context names no user, or one that no file defines."""
    name: str
    user_is_absent: bool


def load(contents: Mapping[Path, bytes], name: str | None) -> Context:
    """Merge the files and pick a context. If several files define the same name, or set
    `current-context`, the first one wins. Unlike in kubectl, the fields of an entry that the
    context does not use are never checked."""
    files = [Section("the top level", path, parse(data, path)) for path, data in contents.items()]
    contexts, clusters, users = (_merge(files, kind) for kind in ("context", "cluster", "user"))
    where = ", ".join(map(str, contents))

    def pick(kind: str, entries: dict[str, Section], wanted: str, *remedy: str) -> Section:
        if wanted in entries:
            return entries[wanted]
        problem = f"there is no {kind} {wanted!r}" if wanted else f"no {kind} is chosen"
        known = ", ".join(map(repr, sorted(entries)[:_MOST_NAMES_LISTED])) or "none"
        if len(entries) > _MOST_NAMES_LISTED:
            known += f" and {len(entries) - _MOST_NAMES_LISTED} more"
        raise ConfigurationError(OptionMessage(f"{problem} in {where} (known: {known}); ", *remedy))

    name = name or next(filter(None, (file.get("current-context", str) for file in files)), "")
    remedy = ("pass ", Option("context="), " or run `kubectl config use-context`")
    context = pick("context", contexts, name, *remedy)
    cluster = pick("cluster", clusters, context.get("cluster", str), f"fix {context}")
    user_name = context.get("user", str)
    user = users.get(user_name) if user_name else None
    return Context(
        section=context,
        cluster=cluster,
        user=user or Section("no user", context.file, {}),
        name=name,
        user_is_absent=bool(user_name) and user is None,
    )


def _merge(files: Sequence[Section], kind: str) -> dict[str, Section]:
    merged: dict[str, Section] = {}
    for file in files:
        entries = {}
        for item in file.children(f"{kind}s"):
            name = item.get("name", str)
            if name in entries:
                raise ConfigurationError(f"{file.file} has two {kind}s named {name!r}; remove one")
            entries[name] = Section(f"{kind} {name!r}", file.file, item.get(kind, dict))
        merged = entries | merged
    return merged
