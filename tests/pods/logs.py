"""What the node's containers printed, also after their pods are gone."""

import datetime
import threading
import time

from tests.support.processes import Line

_SCAN_PERIOD = 0.1  # A container's log lasts longer, even when its pod is deleted at once.


class Logs:
    """Keeps each log under `folder` open from when it appears, since the kubelet deletes them."""

    def __init__(self, folder):
        self._folder = folder
        self._logs = {}
        self._closing = threading.Event()
        self._scanner = threading.Thread(target=self._scan, daemon=True)
        self._scanner.start()

    def close(self):
        self._closing.set()
        self._scanner.join()
        for log in self._logs.values():
            log.file.close()

    def read(self, uid, container):
        """Return a list of `Line`s for each run of a pod's container, the earliest first."""
        runs = sorted(key for key in list(self._logs) if key[:2] == (uid, container))
        return [self._logs[key].read() for key in runs]

    def _scan(self):
        while not self._closing.wait(_SCAN_PERIOD):
            try:
                # NAMESPACE_POD_UID/CONTAINER/RESTARTS.log
                for path in self._folder.glob("*/*/*.log"):
                    key = (path.parts[-3].rpartition("_")[2], path.parts[-2], int(path.stem))
                    if key not in self._logs:
                        self._logs[key] = _Log(path.open("rb"))
            except (FileNotFoundError, ProcessLookupError):
                continue  # Deleted while we looked.


class _Log:
    def __init__(self, file):
        self.file = file
        self._unfinished = b""
        self._lines = []

    def read(self):
        *rows, self._unfinished = (self._unfinished + self.file.read()).split(b"\n")
        to_monotonic = time.monotonic() - time.time()
        for row in rows:
            stamp, stream, _, text = row.decode(errors="replace").split(" ", 3)
            printed = datetime.datetime.fromisoformat(stamp).timestamp() + to_monotonic
            self._lines.append(Line(printed, stream, text))
        return list(self._lines)
