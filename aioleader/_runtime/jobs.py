"""Users' jobs: started in each term, as part of its work."""

import contextvars
from collections.abc import Awaitable, Callable
from functools import partial

from aioleader._aio import log
from aioleader._core.errors import LeadershipLost
from aioleader._runtime.observers import Observer
from aioleader._runtime.term import Term
from aioleader._runtime.term_state import TermState

Job = Callable[[Term], Awaitable[object]]


class Jobs(Observer):
    def __init__(self, name: str, on_failure: Callable[[], None]) -> None:
        self.context = contextvars.Context()
        """What jobs see of context variables: those of the code that entered the election."""
        self._name, self._on_failure = name, on_failure
        self._jobs: list[Job] = []

    def add(self, job: Job, term: TermState | None) -> None:
        """Run `job` in each term from now on, and at once in `term`."""
        self._jobs.append(job)
        if term:
            self.start(job, term)

    def began(self, term: TermState) -> None:
        for job in self._jobs:
            self.start(job, term)

    def start(self, job: Job, term: TermState) -> None:
        term.work.spawn(partial(job, term.public), partial(self._failed, job, term), self.context)

    def _failed(self, job: Job, term: TermState, error: BaseException) -> None:
        # Anything but an Exception is the process or the loop shutting down.
        if isinstance(error, Exception) and (term.valid or not isinstance(error, LeadershipLost)):
            name = getattr(job, "__qualname__", "")
            log.error("%s: the job %s raised", self._name, name, exc_info=error)
        self._on_failure()
