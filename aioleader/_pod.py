"""What this process knows of the pod that it runs in."""

import os
import socket


def pod_name() -> str:
    """This pod's name, or else this machine's."""
    return os.environ.get("POD_NAME") or socket.gethostname()
