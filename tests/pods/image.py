"""The node's one image: this Python, aioleader with what it needs, and busybox.

Nothing is downloaded. aioleader is the one that the tests import, which under nox is the installed
wheel. /app holds the guide's app.py, the example's main.py, service.py and tests/support/worker.py.
"""

import hashlib
import importlib.metadata
import importlib.util
import io
import json
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

import aioleader
from tests.support.manual import deployed_application
from tests.support.paths import CHECKOUT

NAME = "localhost/aioleader-tests:1"

_CONFIG = {
    "User": "1000",
    "WorkingDir": "/app",
    "Env": [
        "PATH=/usr/local/bin:/bin",
        "LD_LIBRARY_PATH=/usr/local/lib",
        "PYTHONHOME=/usr/local",
        "PYTHONPATH=/packages",
        "PYTHONUNBUFFERED=1",
    ],
    # It is the sandbox image too, whose command holds a pod's namespaces open.
    "Cmd": ["sleep", "infinity"],
}


def build(path, busybox, extras):
    """Write the image to `path`, in the format of `docker save`."""
    with tempfile.NamedTemporaryFile() as layer:
        with tarfile.open(layer.name, "w", dereference=True) as files:
            _add_busybox(files, busybox)
            _add_python(files, extras)
            _add_application(files)
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
        config = {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "config": _CONFIG,
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [NAME], "Layers": ["layer.tar"]}]
        with tarfile.open(path, "w") as image:
            image.add(layer.name, "layer.tar")
            _add_text(image, "config.json", json.dumps(config))
            _add_text(image, "manifest.json", json.dumps(manifest))


def _add_busybox(files, busybox):
    _add(files, busybox, "bin/busybox")
    for name in subprocess.check_output([busybox, "--list"], text=True).split():
        if name != "busybox":
            files.addfile(_entry(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox"))
    files.addfile(_entry("tmp", type=tarfile.DIRTYPE, mode=0o1777))


def _add_python(files, extras):
    library = Path(sysconfig.get_path("stdlib"))
    _add(files, sys.executable, "usr/local/bin/python")
    for entry in library.iterdir():
        if not re.fullmatch(r"site-packages|test|idlelib|ensurepip|config-.*", entry.name):
            _add(files, entry, f"usr/local/lib/{library.name}/{entry.name}")
    packaged = _packaged_files(["fastapi", *extras])
    for name, path in packaged.items():
        _add(files, path, f"packages/{name}")
    extensions = [*library.glob("lib-dynload/*.so"), *packaged.values()]
    _add_shared_libraries(files, [path for path in extensions if path.suffix == ".so"])


def _add_shared_libraries(files, extensions):
    needs = subprocess.check_output(["ldd", Path(sys.executable).resolve(), *extensions], text=True)
    for name, path in dict(re.findall(r"(?m)^\t([^/\s]+) => (/\S+)", needs)).items():
        _add(files, path, f"usr/local/lib/{name}")
    for loader in set(re.findall(r"(?m)^\t(/\S+)", needs)):
        _add(files, loader, loader)


def _packaged_files(our_extras):
    """Return this environment's files for `pip install "aioleader[EXTRAS]" uvicorn`, by name."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    optional = [text for extra in our_extras for text in project["optional-dependencies"][extra]]
    direct = [*project["dependencies"], *optional, "uvicorn"]
    direct += ["psycopg-pool"] if "postgres" in our_extras else []  # The example uses it.
    wanted, seen, files = [Requirement(text) for text in direct], set(), {}
    while wanted:
        requirement = wanted.pop()
        if (key := (requirement.name, frozenset(requirement.extras))) in seen:
            continue
        seen.add(key)
        distribution = importlib.metadata.distribution(requirement.name)
        for name in distribution.files:
            if ".." not in name.parts:
                files[str(name)] = Path(name.locate())
                # Installers other than pip do not list the bytecode, which starts a pod sooner.
                if name.suffix == ".py":
                    compiled = importlib.util.cache_from_source(name)
                    files[compiled] = Path(distribution.locate_file(compiled))
        for further in map(Requirement, distribution.requires or ()):
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            if not further.marker or any(map(further.marker.evaluate, extras)):
                wanted.append(further)
    return {name: path for name, path in files.items() if path.exists()}


def _add_application(files):
    _add(files, Path(aioleader.__file__).parent, "packages/aioleader")
    for path in importlib.metadata.files("aioleader"):
        if path.name == "METADATA":
            _add(files, path.locate(), f"packages/{path}")
    for name in ("aioleader", "uvicorn"):
        _add_text(files, f"usr/local/bin/{name}", f'#!/bin/sh\nexec python -m {name} "$@"\n')
    _add(files, CHECKOUT / "tests" / "support" / "worker.py", "app/worker.py")
    _add(files, Path(__file__).with_name("service.py"), "app/service.py")
    _add(files, CHECKOUT / "examples" / "tenants" / "main.py", "app/main.py")
    _add_text(files, "app/app.py", deployed_application())


def _add(files, path, name):
    def for_everyone(entry):
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mode = 0, 0, "", "", 0o755
        entry.mtime = int(entry.mtime)  # A fraction would cost each file a further header.
        return None if ".opt-" in entry.name else entry

    files.add(path, name, filter=for_everyone)


def _add_text(files, name, text):
    content = text.encode()
    files.addfile(_entry(name, size=len(content)), io.BytesIO(content))


def _entry(name, mode=0o755, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in {"mode": mode, **fields}.items():
        setattr(entry, field, value)
    return entry
