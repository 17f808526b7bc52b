"""Lets a plain process use fast failover on a `Cluster` that has no kubelet."""

import os
import runpy
import sys
from pathlib import Path


class StandInPod:
    """A recorded pod on the API server, and the termination log that a kubelet would mount.

    Attributes:
        launcher: Arguments for Python, before the path of a program that is to run "in" the pod.
        log: The path of the termination log.
    """

    def __init__(self, replay, folder):
        self._replay = replay
        self.log, mounts = folder / f"{replay.name}.log", folder / f"{replay.name}.mounts"
        self.log.touch()
        source = f"/var/lib/kubelet/pods/{replay.uid}/containers/main/1a2b3c4d"
        target = str(self.log).replace(" ", r"\040")
        mounts.write_text(f"99 22 8:1 {source} {target} rw - ext4 /dev/sda1 rw\n")
        self.launcher = [__file__, replay.name, mounts]

    def report_death(self):
        """Play the kubelet's reports, with what the program wrote to its termination log."""
        self._replay.play(self.log.read_text())


if __name__ == "__main__":
    from aioleader._kube import termination_log

    os.environ["POD_NAME"], termination_log.MOUNTS = sys.argv[1], Path(sys.argv[2])
    del sys.argv[:3]
    runpy.run_path(sys.argv[0], run_name="__main__")
