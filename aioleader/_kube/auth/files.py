"""Reading the files that hold credentials. No error raised here carries their content."""

import json
from contextlib import suppress
from pathlib import Path

from aioleader._core.errors import ConfigurationError

MAX_BYTES = 16 * 2**20


def decode_text(data: bytes, origin: str) -> str:
    """Return the text of a token or a PEM file, also as Windows tools save it: with a byte-order
    mark, or in UTF-16. No one codec reads both, so the encoding is found as `json.loads` finds it.
    """
    # Throughout this package, an error is raised after the block that caught the original one.
    # Raised inside, it would keep the original as its context, and that holds the secret.
    with suppress(UnicodeDecodeError):
        return data.decode(json.detect_encoding(data))
    raise ConfigurationError(f"{origin} is not text; save it as UTF-8")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigurationError(
            f"cannot read {path}: {reason}; check the path and who may read it"
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigurationError(f"{path} is over {MAX_BYTES // 2**20} MiB; check the path")
    return data


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def is_absent(path: Path) -> bool:
    """Whether there is no such file. One that we may not look at counts as present, because
    skipping it could lead to another cluster or namespace."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
