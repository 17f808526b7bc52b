"""The steps of the demo of shards."""

import asyncio
import time

import click

from aioleader._cli.demo.script import COLOURS, SHARDS, WORK_TIME, DemoScript, ReplicaArguments
from aioleader._cli.output import Table, format_seconds, styled
from aioleader._core.shards.masks import describe, mask_of, shards_in

ALL_SHARDS = (1 << SHARDS) - 1


class ShardsScript(DemoScript):
    def __init__(self) -> None:
        super().__init__()
        self._owned: dict[str, int] = {}
        """For each replica that the demo has not ended, a bit mask of the shards that it runs."""
        self._started: dict[int, float] = {}  # When each shard's work last started.
        self._ended: dict[int, float] = {}  # When each shard's work last ended.
        # Whether to print a line when a shard starts or stops. It is off until the first three
        # replicas have shared the shards evenly.
        self._shows_moves = False

    async def run(self, arguments: ReplicaArguments) -> None:
        alpha, bravo, charlie, delta = COLOURS
        for identity in (alpha, bravo, charlie):
            await self._join(identity, arguments)
        await self._until(self._is_even, "the shards were spread")
        self._show_split()
        self._shows_moves = True

        began = await self._next_step()
        await self._join(delta, arguments)
        join = await self._moves_since(began)

        began = await self._next_step()
        del self._owned[alpha]
        self._end(alpha, "gets SIGTERM, as in a rolling update", b"stop")
        await self._until(lambda: self._processes[alpha].returncode is not None, f"{alpha} ended")
        stop = await self._moves_since(began)

        began = await self._next_step()
        self._ended |= dict.fromkeys(shards_in(self._owned.pop(bravo)), began)
        self._end(bravo, "gets SIGKILL, as in a crash", None)
        kill = await self._moves_since(began)

        no_proof = "with no proof of death, its seat had to expire"
        click.echo()
        Table().show(
            ["A join", *join, "the others kept the rest"],
            ["A SIGTERM", *stop, "each moved once its cleanup had ended"],
            ["A SIGKILL", *kill, "the kernel proved the death" if self._have_proof else no_proof],
        )

    async def _join(self, identity: str, arguments: ReplicaArguments) -> None:
        self._owned[identity] = 0
        await self._start(identity, arguments)

    async def _next_step(self) -> float:
        await asyncio.sleep(WORK_TIME)
        click.echo()
        return time.monotonic()

    async def _moves_since(self, began: float) -> list[str]:
        """Wait until the shards are spread evenly over the replicas. Return two table cells: how
        many shards have moved since the time `began`, and the longest pause in a shard's work."""

        def pauses() -> list[float]:
            moved = [shard for shard, at in self._started.items() if at > began]
            return [self._started[shard] - self._ended[shard] for shard in moved]

        await self._until(self._is_even, "the split was even again")
        self._show_split()
        longest = styled(format_seconds(max(pauses(), default=0)), bold=True)
        return [f"moved {len(pauses())} of {SHARDS}", f"longest pause {longest}"]

    def _is_even(self) -> bool:
        masks = self._owned.values()
        loads = [mask.bit_count() for mask in masks]
        each_once = sum(loads) == SHARDS and sum(masks) == ALL_SHARDS
        return each_once and max(loads) - min(loads) <= 1

    def _show_split(self) -> None:
        for identity, mask in self._owned.items():
            owns = styled(f"owns {mask.bit_count()}", "green", bold=True)
            self._show(time.monotonic(), identity, f"{owns}: {describe(mask)}")

    def _on_event(self, identity: str, when: float, event: str, detail: str) -> None:
        if event not in ("starts", "has stopped"):
            super()._on_event(identity, when, event, detail)
            return
        shards = [int(shard) for shard in detail.split()]
        times = self._started if event == "starts" else self._ended
        times |= dict.fromkeys(shards, when)
        if identity in self._owned:
            self._owned[identity] ^= mask_of(shards)
        if self._shows_moves:
            noun = "shard" if len(shards) == 1 else "shards"
            self._show(when, identity, f"{event} {noun} {describe(mask_of(shards))}")
