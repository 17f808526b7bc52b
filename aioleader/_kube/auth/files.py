"""Reading the files that hold credentials. No error raised here carries their content."""

import codecs
from contextlib import suppress
from pathlib import Path

from aioleader._core.errors import ConfigurationError

MAX_BYTES = 16 * 2**20


def decode(data: bytes, what: str) -> str:
    """Return the text in `data`, whichever editor saved it."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Raised after the block, here and elsewhere: the first error holds the secret.
    with suppress(UnicodeDecodeError):
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    raise ConfigurationError(f"{what} is not text; save it as UTF-8")


def read_text(path: Path) -> str:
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
    return decode(data, str(path))
