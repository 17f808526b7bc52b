"""Reads the files that hold credentials. No error that is raised here quotes their content."""

from contextlib import suppress
from pathlib import Path

from aioleader._core.errors import ConfigurationError

MAX_BYTES = 16 * 2**20


def decode_text(data: bytes, origin: str) -> str:
    """Return the text of a token or a PEM file, without the byte-order mark that Notepad adds."""
    # The error is raised outside the block that catches the original one. Raised inside, it would
    # keep the original as its `__context__`, and a UnicodeDecodeError holds the secret bytes.
    with suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    raise ConfigurationError(f"{origin} is not text in UTF-8; save it as UTF-8")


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
    """Return whether there is no such file. A file that we have no permission to see counts as
    present, because skipping a kubeconfig could send us to another cluster or namespace."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
