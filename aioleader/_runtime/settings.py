"""What one run of an election is set up with."""

import os
import socket

import attrs

from aioleader._core.timing import Timing


@attrs.frozen
class Settings:
    name: str
    identity: str
    address: str | None
    timing: Timing
    exit_on: str | None


def pod_name() -> str:
    """This pod's name, or else this machine's."""
    return os.environ.get("POD_NAME") or socket.gethostname()
