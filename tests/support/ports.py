"""Loopback ports for servers that go away and come back."""

import errno
import secrets
import socket

HOST = "127.0.0.1"

# Below the kernel's ephemeral range, so no outgoing connection takes a stopped server's port.
_PORTS = range(15000, 32000)


def free_port():
    """Return a port that nothing is bound to now."""
    while True:
        port = secrets.choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return port
