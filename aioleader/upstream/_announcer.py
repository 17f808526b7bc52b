"""The announcements to one upstream, and the state that follows from them."""

import asyncio
from datetime import UTC, datetime

import attrs

from aioleader._aio import move_on_after
from aioleader._component import cancel_requested
from aioleader._core.errors import AioleaderError, BackendError
from aioleader._log import LogLimiter, log
from aioleader.upstream._types import Upstream, UpstreamState


@attrs.define
class Announcer:
    _upstream: Upstream
    _member: str
    _timeout: float
    _failure_threshold: int
    state: UpstreamState = attrs.Factory(UpstreamState)
    _failures: LogLimiter = attrs.Factory(LogLimiter)

    def reset(self) -> None:
        self.state = UpstreamState()
        self._failures.reset()

    async def send(self, elected: str | None) -> None:
        """Tell this upstream that we are alive, and which upstream is `elected`. A failure is
        logged and recorded in `state`, and never raised."""
        try:
            with move_on_after(self._timeout) as bound:
                await self._call_upstream(elected)
        except Exception as error:
            # The text of a custom upstream's error may hold its URL, and so its credentials.
            is_ours = isinstance(error, AioleaderError)
            self._failed(error, str(error) if is_ours else type(error).__name__)
            return
        if bound.cancel_called:
            why = f"the announcement took more than {self._timeout:g} s"
            self._failed(TimeoutError(why), why)
        else:
            self._succeeded()

    async def _call_upstream(self, elected: str | None) -> None:
        try:
            await self._upstream.announce(self._member, elected)
        except asyncio.CancelledError:
            if cancel_requested():
                raise
            raise BackendError("the announcement awaited something that was cancelled") from None

    def _succeeded(self) -> None:
        if not self.state.connected:
            log.info("upstream %s is connected", self._upstream.name)
        self.state = UpstreamState(connected=True, last_success=datetime.now(UTC))
        self._failures.reset()

    def _failed(self, error: Exception, why: str) -> None:
        failures = self.state.failures + 1
        connected = self.state.connected and failures < self._failure_threshold
        if connected != self.state.connected:
            self._failures.reset()  # Warn of the disconnection even if its cause is not new.
        self.state = attrs.evolve(
            self.state, connected=connected, failures=failures, last_error=error
        )
        verdict = "still connected" if connected else "not connected"
        self._failures.warn(
            error,
            "an announcement to upstream %s failed, and it is %s: %s",
            self._upstream.name,
            verdict,
            why,
        )
