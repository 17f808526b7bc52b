"""The released commit, from the git history."""

import subprocess
import sys
import venv

from tests.support.binaries import cached_folder
from tests.support.paths import CHECKOUT

COMMIT = "1837843"


def released_python():
    """Return the interpreter of an environment that has the released commit, and not today's."""
    name = f"released-{COMMIT}-{sys.implementation.cache_tag}"
    return cached_folder(name, _install) / "bin" / "python"


def released_file(path):
    """Return the text that a file of the repository had in the released commit."""
    return _git("show", f"{COMMIT}:{path}")


def _install(folder, lock):
    venv.create(folder, symlinks=True)
    sources = folder / "sources.tar"
    _git("archive", "--prefix=aioleader/", f"--output={sources}", COMMIT)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", sources], check=True, pass_fds=[lock.fileno()])


def _git(*arguments):
    result = subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(
            f"Could not read commit {COMMIT}: {result.stderr.strip()}\n"
            "This needs a clone with its history. In a shallow one, run `git fetch --unshallow`."
        )
    return result.stdout
