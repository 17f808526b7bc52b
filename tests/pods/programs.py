"""The programs of a node. All but the kubelet are unpacked from Debian's packages."""

from tests.support import binaries

# Each package, and the files that the node needs of it.
_PACKAGES = {
    "busybox-static": ["busybox"],
    "containerd": ["containerd", "containerd-shim-runc-v2", "ctr"],
    "containernetworking-plugins": ["bridge", "host-local", "loopback"],
    "libwrap0": ["libwrap.so.0"],  # For socat.
    "runc": ["runc"],
    "socat": ["socat"],
}


def fetch():
    """Return the paths of the node's programs, and download those that are not in the cache."""
    return [binaries.find("kubelet"), *binaries.from_debian("node-programs", _PACKAGES)]
