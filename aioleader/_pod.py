"""What this process knows of the pod that it runs in."""

import socket

from aioleader._environment import variable


def pod_name() -> str:
    """This pod's name, or else this machine's."""
    return variable("POD_NAME") or socket.gethostname()
