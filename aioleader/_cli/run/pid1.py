"""The duties of a container's first process: to reap every orphan, and to pass signals on."""

import os
import signal
import sys
from contextlib import suppress

from aioleader._cli.run.guard import PASSED_ON, exit_status

_FROM_KERNEL = 0x80  # SI_KERNEL, which marks a signal that a terminal sent.
# The terminal sends these to our whole group, so the child has them already.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)


def fork_off_init() -> None:
    """If this is PID 1, fork. The child returns from here, and the parent stays on as its init.

    Call this before any thread starts.

    PID 1 must reap orphans, and the process that holds the Lease cannot do that: waiting for any
    child would also collect its kubeconfig credential plugins, whose exit status would be lost.
    """
    if sys.platform != "linux" or os.getpid() != 1:
        return
    awaited = {*PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.fork()
    if not child:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD:
            _reap(child)
        elif not (received.si_signo in _FROM_TERMINAL and received.si_code == _FROM_KERNEL):
            os.kill(child, received.si_signo)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] == child:
                os._exit(exit_status(found[1]))
