"""A stand-in for the mount through which a container finds its termination log."""

import pytest

from aioleader._kube import termination_log

KATA_SOURCE = f"/{'c' * 64}-175b29da4eda0e77-termination-log"


@pytest.fixture(autouse=True)
def mounts(tmp_path_factory, monkeypatch):
    """`mounts(uid)` gives this process, which has none at first, a termination log."""
    folder = tmp_path_factory.mktemp("mounts")
    table = folder / "mountinfo"
    table.write_text("22 1 0:21 / /proc rw - proc proc rw\n")
    monkeypatch.setattr(termination_log, "MOUNTS", table)

    def mount(uid, name="termination log", source=None):
        path = folder / name
        path.write_text("the application's own words")
        source = source or f"/var/lib/kubelet/pods/{uid}/containers/main/1a2b3c4d"
        target = str(path).replace(" ", r"\040")
        with table.open("a") as file:
            file.write(f"99 22 8:1 {source} {target} rw - ext4 /dev/sda1 rw\n")
        return path

    return mount
