"""Parses a kubeconfig or a kuberc into plain Python values, with the types that kubectl sees."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from aioleader._core.errors import ConfigurationError

MAX_EXPANDED_BYTES = 32 * 2**20
BYTES_PER_VALUE = 160
"""What each key and value counts for besides its text. That is about the memory that it takes."""


class _TooLargeError(Exception):
    pass


_Parser: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Parser, Composer):  # type: ignore[misc]
    """Reads YAML with libyaml, if PyYAML was built with it, and builds the nodes in Python.

    libyaml is far faster, and accepts tabs where kubectl does. But deep nesting crashes the C code
    that builds the nodes, where the Python code raises `RecursionError`.

    Some rare YAML that kubectl takes is refused: an anchor that is defined twice, a custom tag on a
    list or a mapping, `!!binary` in a field that we use, and an unquoted `0b_`.
    """

    check_node, get_node = Composer.check_node, Composer.get_node

    def __init__(self, data: bytes) -> None:
        _Parser.__init__(self, data)
        Composer.__init__(self)
        self._size = 0
        self._anchor_sizes: dict[str | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Build one node, and refuse the file as soon as it is too large with its aliases expanded.

        Ten lines of aliases that refer to each other can expand to a billion values. So an alias
        counts as a copy of its anchor. An alias inside its own anchor raises `KeyError`.
        """
        event, size_before = self.peek_event(), self._size
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._size += self._anchor_sizes[event.anchor]
        else:
            self._size += BYTES_PER_VALUE + len(getattr(event, "value", ""))
            self._anchor_sizes[event.anchor] = self._size - size_before
        if self._size > MAX_EXPANDED_BYTES:
            raise _TooLargeError
        return node

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: object) -> object:
        """Choose the type of an unquoted value. To kubectl `1:30` is a string, and to PyYAML it is
        the number 90. PyYAML's patterns would also take seconds to try on a huge value."""
        if value and (":" in value or len(value) > 100):
            return "tag:yaml.org,2002:str"
        return super().resolve(kind, value, implicit)


# To kubectl, `2024-01-15` and `=` are strings. PyYAML would make a date of one and fail on the
# other. `None` stands for every tag that has no constructor.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)
_Loader.add_constructor(None, _Loader.construct_scalar)


def parse(data: bytes, path: Path) -> dict[str, Any]:
    """Return the top-level mapping of a kubeconfig. Like kubectl, read only its first document."""
    return next(iter(parse_all(data, path, "kubeconfig", limit=1)), {})


def parse_all(data: bytes, path: Path, kind: str, limit: int | None = None) -> list[dict[str, Any]]:
    """Return the mappings of the first `limit` documents in a YAML or JSON file.

    The errors never quote the file, because it may hold a token.
    """
    problem = f"is not a {kind} in valid YAML or JSON{{line}}; fix it or fetch it again"
    line = ""
    try:
        documents = _load(data, limit)
        if all(isinstance(document, dict | None) for document in documents):
            return [document or {} for document in documents]
    except _TooLargeError:
        problem = (
            f"is over {MAX_EXPANDED_BYTES >> 20} MiB in memory, with its aliases expanded; "
            "keep only the entries that you need"
        )
    except RecursionError:
        problem = f"is nested too deeply to be a {kind}; check the path"
    except yaml.reader.ReaderError:
        problem = "is not text; save it as UTF-8"
    except Exception as error:  # PyYAML raises many types, and most of them quote the file.
        if position := getattr(error, "problem_mark", None):
            line = f" (line {position.line + 1})"
    raise ConfigurationError(f"{path} {problem.format(line=line)}")


def _load(data: bytes, limit: int | None) -> list[Any]:
    try:
        return list(islice(yaml.load_all(data, _Loader), limit))
    except yaml.YAMLError:
        # Some JSON is not YAML, such as an emoji that is written as two escapes. The commas and
        # brackets show about how many values the file would build.
        if sum(map(data.count, b",[{")) * BYTES_PER_VALUE <= MAX_EXPANDED_BYTES:
            with suppress(ValueError):
                return [json.loads(data)]
        raise
