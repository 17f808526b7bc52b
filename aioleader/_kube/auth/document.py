"""A kubeconfig or a kuberc as plain Python values: typed as kubectl types them, within limits."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, cast

import yaml

from aioleader._core.errors import ConfigurationError
from aioleader._kube.auth.files import MAX_BYTES

MAX_VALUES = 100_000  # A cluster with its user and context has about 30 keys and values.
MAX_DEPTH = 100

_TOO_LARGE = (
    f"holds over {MAX_VALUES:,} keys and values, or over {MAX_BYTES // 2**20} MiB with its aliases "
    "expanded; keep only the entries that you need"
)
_TOO_DEEP = (
    f"is nested over {MAX_DEPTH} levels deep, which no file of kubectl's needs; check the path"
)


class _OverLimitError(Exception):
    """Its text says which limit a file is over."""


# The C parser is far faster, and takes tabs where kubectl does. PyYAML can be built without it.
class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Sees strings where kubectl does. To PyYAML, `2024-01-15` is a date, `1:30` is the number
    90, and `=` is an error."""

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: object) -> object:
        """Return the tag, and so the type, of a node that has none."""
        # Trying PyYAML's patterns on a huge value would hold up every thread for seconds.
        if value and (":" in value or len(value) > 100):
            return "tag:yaml.org,2002:str"
        return super().resolve(kind, value, implicit)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)
_Loader.add_constructor(None, _Loader.construct_scalar)  # Every tag without a constructor.


def parse(data: bytes, path: Path) -> dict[str, Any]:
    """Return the top-level mapping of a kubeconfig. Like kubectl, read only its first document."""
    return next(iter(parse_all(data, path, "kubeconfig", first_only=True)), {})


def parse_all(
    data: bytes, path: Path, kind: str, *, first_only: bool = False
) -> list[dict[str, Any]]:
    """Return the mapping of each document in YAML or JSON. Errors never quote the file."""
    invalid = f"is not a {kind} in valid YAML or JSON{{}}; mend it or fetch it again"
    try:
        documents = _load(data, first_only)
    except _OverLimitError as error:
        problem = str(error)
    except RecursionError:
        problem = _TOO_DEEP
    except yaml.reader.ReaderError:
        problem = "is not text; save it as UTF-8"
    except Exception as error:  # PyYAML raises many kinds, and most quote the text.
        mark = getattr(error, "problem_mark", None)
        problem = invalid.format(f" (line {mark.line + 1})" if mark else "")
    else:
        if all(isinstance(document, dict | None) for document in documents):
            return [document or {} for document in documents]
        problem = invalid.format("")
    raise ConfigurationError(f"{path} {problem}")


def _load(data: bytes, first_only: bool) -> list[Any]:
    try:
        _check_limits(data, first_only)
        return list(islice(yaml.load_all(data, _Loader), 1 if first_only else None))
    except yaml.YAMLError as error:
        if "nesting depth" in str(getattr(error, "problem", "")):  # libyaml's own limit came first.
            raise _OverLimitError(_TOO_DEEP) from None
        # Nearly all JSON is YAML, but not an emoji written as two escapes, for one.
        if sum(map(data.count, b",[{")) <= MAX_VALUES:
            with suppress(ValueError):
                return [json.loads(data)]
        raise


def _check_limits(data: bytes, first_only: bool) -> None:
    """Measure the documents without building them.

    PyYAML has no limits of its own, and deep nesting crashes its C code. An alias counts as a
    copy of what it refers to, since that is what merging, comparing or printing it costs.
    """
    values = characters = 0
    unfinished: list[tuple[str | None, int, int]] = []  # Each node's anchor, and the counts before.
    sizes: dict[str | None, tuple[int, int]] = {}  # The values and characters under each anchor.
    for event in yaml.parse(data, _Loader):
        if first_only and isinstance(event, yaml.DocumentEndEvent):
            return
        if isinstance(event, yaml.AliasEvent):
            if not (size := sizes.get(event.anchor)):  # It is unknown, or contains itself.
                raise yaml.MarkedYAMLError(problem_mark=cast(yaml.Mark, event.start_mark))
            values, characters = values + size[0], characters + size[1]
        elif isinstance(event, yaml.NodeEvent):
            unfinished.append((event.anchor, values, characters))
            values, characters = values + 1, characters + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unfinished.pop()
            sizes[anchor] = (values - values_before, characters - characters_before)
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise _OverLimitError(_TOO_LARGE)
        if len(unfinished) > MAX_DEPTH:
            raise _OverLimitError(_TOO_DEEP)
