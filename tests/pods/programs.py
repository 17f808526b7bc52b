"""The programs of a node. All but the kubelet are unpacked from Debian's packages."""

import shutil
import subprocess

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
    folder = binaries.cached_folder("node-programs", _unpack)
    names = [name for names in _PACKAGES.values() for name in names]
    return [binaries.find("kubelet"), *(folder / name for name in names)]


def _unpack(folder, lock):
    if not shutil.which("apt-get"):
        raise binaries.UnavailableError(
            "The node's programs come from `apt-get download`. Use Debian or a system based on it."
        )
    packages = folder / "packages"
    packages.mkdir(parents=True)
    download = ["apt-get", "download", *_PACKAGES]
    result = subprocess.run(download, cwd=packages, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(
            f"Could not download the node's programs. Try `apt-get update`.\n{result.stderr}"
        )
    for package, names in _PACKAGES.items():
        (archive,) = packages.glob(f"{package}_*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, packages / package], check=True)
        files = [path for path in (packages / package).rglob("*") if path.is_file()]
        found = {path.name: path for path in files if "share" not in path.relative_to(folder).parts}
        for name in names:
            shutil.copy(found[name], folder / name)
    shutil.rmtree(packages)
