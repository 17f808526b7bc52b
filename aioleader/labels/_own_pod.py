"""Whether the pod that this process runs in is on its way out."""

from collections.abc import Callable

from aioleader._log import log
from aioleader.labels._pods import Pod


class OwnPod:
    """A name alone does not say which pod is ours. After a forced deletion, a StatefulSet makes
    another of that name while this process still runs. So ours is the first one that is seen."""

    def __init__(self, name: str, on_terminating: Callable[[], None]) -> None:
        self.name = name
        self.terminating = False
        """It stays true, as a deletion cannot be undone."""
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
