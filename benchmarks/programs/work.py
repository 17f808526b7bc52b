"""The leader's work, the same for every Python elector."""

import asyncio
import time


def say(*words: object) -> None:
    print(*words, flush=True)


async def work(on_step=lambda: None) -> None:
    """Step every 50 ms until cancelled. Print the times of the first step and the last."""
    last = time.monotonic()
    say("leads", last)
    try:
        while True:
            on_step()
            await asyncio.sleep(0.05)
            last = time.monotonic()
    finally:
        say("stops", last)
