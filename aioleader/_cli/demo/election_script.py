"""The steps of the demo of an election."""

import asyncio
import time

import attrs
import click

from aioleader._cli.demo.script import COLOURS, WORK_TIME, DemoScript, ReplicaArguments
from aioleader._cli.output import Table, format_seconds, styled
from aioleader._core.names import printable


@attrs.frozen
class _Term:
    holder: str
    token: str
    began: float


class ElectionScript(DemoScript):
    def __init__(self) -> None:
        super().__init__()
        self._joined: set[str] = set()
        self._terms: list[_Term] = []
        self._work_ended: dict[str, float] = {}

    async def run(self, arguments: ReplicaArguments) -> None:
        for identity in COLOURS:
            await self._start(identity, arguments)
        await self._until(lambda: self._terms and len(self._joined) == len(COLOURS), "all joined")
        handover = await self._hand_over("gets SIGTERM, as in a rolling update", b"stop")
        kill = await self._hand_over("gets SIGKILL, as in a crash", None)
        proven = self._terms[-1].holder in self._have_proof
        freeze = await self._hand_over("freezes, as in a deadlock", b"freeze")
        last = await self._end_leader("gets SIGTERM, as the demo is over", b"stop")
        await self._until(lambda: self._processes[last].returncode is not None, f"{last} ended")
        no_proof = "with no proof of death, the Lease had to expire"
        rows = [
            ("Handover after SIGTERM", handover, "the Lease was released"),
            ("Takeover after SIGKILL", kill, "the kernel proved the death" if proven else no_proof),
            ("Takeover after a freeze", freeze, "it might wake, so the Lease had to expire"),
        ]
        click.echo()
        Table().show(
            *([what, styled(format_seconds(gap), bold=True), why] for what, gap, why in rows)
        )

    async def _hand_over(self, text: str, order: bytes | None) -> float:
        """Stop, freeze or kill the leader, and return the seconds for which nobody worked."""
        old = await self._end_leader(text, order)
        await self._until(
            lambda: old in self._work_ended and self._terms[-1].holder != old, "another led"
        )
        return self._terms[-1].began - self._work_ended[old]

    async def _end_leader(self, text: str, order: bytes | None) -> str:
        await asyncio.sleep(WORK_TIME)
        holder = self._terms[-1].holder
        if order is None:
            self._work_ended[holder] = time.monotonic()
        self._end(holder, text, order)
        return holder

    def _on_event(self, identity: str, when: float, event: str, detail: str) -> None:
        match event:
            case "sees" if identity not in self._joined:
                self._joined.add(identity)
                if detail != identity:
                    self._show(when, identity, styled(f"waits for {printable(detail)}", dim=True))
            case "leads":
                self._show(when, identity, self._begin(_Term(identity, detail, when)))
            case "cleaned up":
                self._work_ended[identity] = when
                self._show(when, identity, "finishes its cleanup, then releases the Lease")
            case "frozen":
                self._work_ended[identity] = when
            case _:
                super()._on_event(identity, when, event, detail)

    def _begin(self, term: _Term) -> str:
        text = f"{styled('leads', 'green', bold=True)} with token {term.token}"
        if self._terms and (ended := self._work_ended.get(self._terms[-1].holder)):
            text += f", after a gap of {format_seconds(term.began - ended)}"
        self._terms.append(term)
        self._work_ended.pop(term.holder, None)  # Under heavy load a replica may lead twice.
        return text
