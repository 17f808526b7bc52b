"""Virtual time, the one source of randomness, and the trace of a history."""

from heapq import heappop, heappush
from itertools import count
from random import Random

from aioleader._core import messages as m
from aioleader._core.record import Record
from tests.simulation.judge import Judge
from tests.simulation.save_checker import SaveChecker
from tests.simulation.store import Store


class World:
    def __init__(self, seed=0):
        self.now = 0.0
        self.random = Random(seed)
        self.calm_at = 0.0  # When the last fault so far is over.
        self.over = False
        self.trace = []
        self.judge = Judge(self)
        self.save_checker = SaveChecker(self)
        self.store = Store(self)
        self.replicas = []  # Living or not.
        self.pods = {}  # By name.
        self._agenda = []
        self._order = count()
        self._waiting = {}

    def at(self, time, function, *arguments):
        heappush(self._agenda, (time, next(self._order), function, arguments))

    def after(self, delay, function, *arguments):
        self.at(self.now + delay, function, *arguments)

    def on_next(self, moment, function):
        """Call `function` with the process to which `moment` next comes, right after its step."""
        self._waiting.setdefault(moment, []).append(function)

    def reach(self, moment, process):
        for function in self._waiting.pop(moment, ()):
            self.after(0, function, process)

    def run(self, seconds):
        agenda, end = self._agenda, self.now + seconds
        while agenda and agenda[0][0] <= end:
            self.now, _, function, arguments = heappop(agenda)
            function(*arguments)
            if self.over:
                return
        self.now = end

    def disturb(self, seconds=0.0):
        """Note that a fault goes on for this many seconds."""
        self.calm_at = max(self.calm_at, self.now + seconds)

    def note(self, who, *what):
        self.trace.append((self.now, who, what))

    def format_trace(self, lines):
        return "\n".join(
            f"{time:8.3f}  {who:<6} {' '.join(map(describe, what))}"
            for time, who, what in self.trace[-lines:]
        )


def describe(thing):
    match thing:
        case float():
            return f"{thing:.3f}"
        case None:
            return "no Lease"
        case Record(spec, claim, resign, uid, version, saved):
            term = f" term={(claim.term or '?')[-6:]}#{claim.write}" if claim else ""
            term += " resign" if resign else ""
            for each in saved.values():
                term += f" {each.text}" if each.text else ""
            return f"[{uid} v{version} {spec.holder!r} {spec.duration}s{term}]"
        case m.Begin(token, deadline, expiry):
            return f"BEGINS with token {token}, deadline {deadline:.3f}, expiry {expiry:.3f}"
        case m.End(reason, lost):
            return f"{'LOSES' if lost else 'steps down'}: {reason}"
    return str(thing)
