"""The network between one process and the store."""

from math import inf

from aioleader._core.errors import BackendError

LOST = inf
TIMEOUT = BackendError("timed out")
GATEWAY_TIMEOUT = BackendError("504", status=504)


class Link:
    """`out`, `back` and `events` hold up each request, reply and watch event by so many seconds.

    Beyond that, each message is lost, late or repeated with the chance `noise`.
    """

    def __init__(self, world, timeout):
        self._world, self.timeout = world, timeout
        self._chance = world.random.random
        self.heal()
        self.noise = 0.0

    def heal(self):
        self.out = self.back = self.events = 0.0
        self.error = None  # What the server answers instead of doing anything.
        self.stale = False  # Whether only fresh connections work.

    def cut(self):
        self.out = self.back = self.events = LOST

    def call(self, operation, answer, fresh=False):
        """Run `operation` at the store, and `answer` with its result or an error."""
        world = self._world
        give_up_at = world.now + self.timeout
        delay = self._delay(LOST if self.stale and not fresh else self.out)
        if delay < self.timeout:
            world.after(delay, self._serve, operation, answer, give_up_at)
        else:
            world.at(give_up_at, answer, TIMEOUT)
        if self.timeout <= delay < LOST:  # A write commits after its client gave up.
            world.after(delay, operation)
        if self._mishap():
            world.after(self._late(), operation)

    def push(self, receive, *event):
        delay = self._delay(self.events)
        if delay < LOST:
            self._world.after(delay, receive, *event)
        if self._mishap():
            self._world.after(self._late(), receive, *event)

    def _serve(self, operation, answer, give_up_at):
        world, result = self._world, self.error or operation()
        if self._mishap():  # It took effect, but the client sends it again or a proxy gives up.
            result = operation() if self._chance() < 0.5 else GATEWAY_TIMEOUT
        arrival = world.now + self._delay(self.back)
        if arrival >= give_up_at or result is TIMEOUT:
            arrival, result = give_up_at, TIMEOUT
        world.at(arrival, answer, result)
        if self._mishap():
            world.at(min(world.now + self._late(), give_up_at), answer, result)

    def _mishap(self):
        return self.noise and self._chance() < self.noise / 3

    def _delay(self, held_up):
        if self.noise and self._chance() < self.noise:
            return LOST if self._chance() < 0.4 else held_up + self._late()
        if 0 < held_up < LOST:
            self._world.disturb(held_up)
        return held_up + 0.001 + 0.004 * self._chance()

    def _late(self):
        delay = 2.5 * self.timeout * self._chance() ** 3
        self._world.disturb(delay)
        return delay
