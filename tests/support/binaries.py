"""Finds the servers that tests run and other Pythons, and installs missing ones from conda-forge.

A program comes from KUBEBUILDER_ASSETS, else PATH, else a cache of the user's.
AIOLEADER_TEST_KUBERNETES=1.29 takes every Kubernetes program from the cache, at that version.
"""

import asyncio
import fcntl
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

DEFAULT_VERSION = "1.34"

# Read on import, because tests move HOME.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aioleader-tests"

_PACKAGES = {
    "etcd": "etcd",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
    "kube-scheduler": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "kubelet": "kubernetes-server",
}
_NO_BUILD = 3  # The installer's exit status.


class UnavailableError(Exception):
    """The program is not on this machine, and conda-forge has no build of it for this platform."""


def find(program):
    """Return the path of etcd, kubectl or a control plane program."""
    package = _PACKAGES[program]
    if package == "etcd":
        return _on_this_machine(program) or _cached(program, package, "3")
    if forced := os.environ.get("AIOLEADER_TEST_KUBERNETES"):
        return _cached(program, package, forced)
    return _on_this_machine(program) or _cached(program, package, DEFAULT_VERSION)


@functools.cache
def kubernetes_version():
    """Return the API server's version, such as (1, 34)."""
    printed = subprocess.check_output([find("kube-apiserver"), "--version"], text=True)
    return tuple(map(int, re.search(r"v(\d+)\.(\d+)", printed).groups()))


def python(version):
    """Return the path of a Python such as "3.14", or "3.14t" for its free-threaded build."""
    program = f"python{version}"
    found = shutil.which(program)
    # pyenv puts a name on PATH for each version that it has, and only the chosen ones run.
    if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
        return Path(found)
    package = "python-freethreading" if version.endswith("t") else "python"
    return _cached(program, package, version.removesuffix("t"))


def postgres():
    """Return the folder of PostgreSQL's programs. PATH serves only where conda-forge has none."""
    # The server refuses to run as root. No other user can reach root's own cache, and the
    # programs cannot be moved once they are installed.
    cache = Path("/var/cache", CACHE.name) if os.geteuid() == 0 else CACHE
    try:
        return _cached("postgres", "postgresql", "17", cache).parent
    except UnavailableError:
        if found := shutil.which("postgres"):
            return Path(found).resolve().parent
        raise


def install_all():
    """Fill the cache for a Python on which the installer cannot run."""
    for program in _PACKAGES:
        find(program)
    postgres()


def from_debian(name, packages):
    """Return the paths of some files of Debian's packages, which are unpacked into the cache's
    folder `name`, and not installed. `packages` maps each package to the names of its files."""
    folder = cached_folder(name, functools.partial(_unpack, packages))
    return [folder / file for files in packages.values() for file in files]


def _unpack(packages, folder, lock):
    if not shutil.which("apt-get"):
        raise UnavailableError(
            f"{list(packages)} come from `apt-get download`. Use Debian or a system based on it."
        )
    downloads = folder / "packages"
    downloads.mkdir(parents=True)
    command = ["apt-get", "download", *packages]
    result = subprocess.run(command, cwd=downloads, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"Could not download a package. Try `apt-get update`.\n{result.stderr}")
    for package, names in packages.items():
        (archive,) = downloads.glob(f"{package}_*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, downloads / package], check=True)
        files = [path for path in (downloads / package).rglob("*") if path.is_file()]
        found = {path.name: path for path in files if "share" not in path.relative_to(folder).parts}
        for name in names:
            shutil.copy(found[name], folder / name)
    shutil.rmtree(downloads)


def cached_folder(name, fill, cache=None):
    """Return a folder in the cache. `fill(folder, lock)` makes it, once for all processes."""
    folder = (cache or CACHE) / f"{name}-{platform.machine()}"
    complete = folder / ".complete"
    if complete.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder, lock)
            complete.touch()
    return folder


def _on_this_machine(program):
    assets = os.environ.get("KUBEBUILDER_ASSETS", "")
    found = shutil.which(program, path=assets) or shutil.which(program)
    return Path(found).absolute() if found else None


def _cached(program, package, version, cache=None):
    install = functools.partial(_run_installer, f"{package} {version}.*")
    prefix = cached_folder(f"{package}-{version}", install, cache)
    return prefix / "bin" / program


def _run_installer(spec, prefix, lock):
    # Another process, so that rattler's loop and native threads stay out of the tests. It
    # inherits the lock, which therefore holds even if we are killed while it writes.
    result = subprocess.run(
        [sys.executable, "-P", __file__, spec, prefix],
        env={**os.environ, "RATTLER_CACHE_DIR": str(CACHE / "downloads")},
        pass_fds=[lock.fileno()],
        capture_output=True,
        text=True,
    )
    remedy = "Put it on PATH. etcd and the Kubernetes programs may also be in KUBEBUILDER_ASSETS."
    if result.returncode == _NO_BUILD:
        machine = f"{platform.system()} {platform.machine()}"
        raise UnavailableError(f"conda-forge has no {spec} for {machine}. {remedy}")
    if result.returncode:
        raise RuntimeError(f"Could not install {spec}. {remedy}\n{result.stderr}")


async def _install(spec, prefix):
    import rattler
    from rattler.exceptions import SolverError

    try:
        records = await rattler.solve(
            ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
        )
    except SolverError:
        return _NO_BUILD
    await rattler.install(records, prefix, show_progress=False)
    return 0


if __name__ == "__main__":
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(asyncio.run(_install(*sys.argv[1:])))
