"""What PID 1 owes a container: reaping every orphan, and acting on signals."""

import os
import signal
import sys
from contextlib import suppress

from aioleader._cli.run.guard import PASSED_ON, exit_status

_FROM_KERNEL = 0x80
# The terminal sends these to our whole group, so the child has them already.
_KEYS = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)


def fork_off_init() -> None:
    """As PID 1, return in a child, and stay behind as its init. Call it before any thread starts.

    Reaping in the supervisor itself would steal the status of its credential plugins.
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
        elif not (received.si_signo in _KEYS and received.si_code == _FROM_KERNEL):
            os.kill(child, received.si_signo)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] == child:
                os._exit(exit_status(found[1]))
