"""Loopback ports for servers that go away and come back.

A port is unbound while its server starts or is stopped, so probing cannot tell that it is in use.
Each process therefore claims a block of ports for itself, and hands them out in turn.
"""

import errno
import functools
import itertools
import secrets
import socket

HOST = "127.0.0.1"

_BLOCK = 250
# Below the kernel's ephemeral range, so no outgoing connection takes a stopped server's port.
_BLOCK_STARTS = range(15000, 32000, _BLOCK)


def free_port():
    """Return a port that nothing is bound to now, and that no other process will be given."""
    for port in itertools.islice(_own_ports(), _BLOCK):
        with socket.socket() as probe:
            if _binds(probe, port):
                return port
    raise RuntimeError(f"All {_BLOCK} ports of this process are in use.")


@functools.cache
def _own_ports():
    """Claim a block by binding its first port for UDP, which the tests' servers do not use."""
    for start in secrets.SystemRandom().sample(_BLOCK_STARTS, len(_BLOCK_STARTS)):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            if _binds(claim, start):
                claim.detach()  # It stays bound until this process exits.
                return itertools.cycle(range(start, start + _BLOCK))
    raise RuntimeError("Other processes have claimed every block of ports.")


def _binds(sock, port):
    try:
        sock.bind((HOST, port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
