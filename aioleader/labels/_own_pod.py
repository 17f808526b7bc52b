"""Whether the pod that this process runs in is being deleted."""

from collections.abc import Callable

from aioleader._log import log
from aioleader.labels._pods import Pod


class OwnPod:
    """Calls `on_terminating` when this process's pod is being deleted, or has been replaced.

    A name alone does not say which pod is ours. After a forced deletion, a StatefulSet creates
    another pod of that name while this process still runs. So the first pod that we see under that
    name counts as ours.
    """

    def __init__(self, name: str, on_terminating: Callable[[], None]) -> None:
        self.name = name
        self.terminating = False
        """Once true it stays true, because the deletion of a pod cannot be undone."""
        self._on_terminating = on_terminating
        self._uid: str | None = None

    def see(self, pod: Pod) -> None:
        if pod.is_mirror:
            return
        replaced = self._uid not in (None, pod.uid)
        self._uid = pod.uid
        if replaced:
            log.warning(
                "pod %s was replaced by another of that name, which this process will never "
                "label: end this process, or see that pod= or POD_NAME names the pod it runs in",
                self.name,
            )
        if replaced or pod.terminating:
            self.terminating = True
            self._on_terminating()
