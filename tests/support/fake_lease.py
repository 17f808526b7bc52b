"""What a hand, or a server, does to the fake's Lease "work"."""

import json

import attrs

from aioleader._core.saved import Saved, Section
from aioleader.backends._base import provider_of
from aioleader.backends._memory import MemoryStore


def lease(fake):
    return provider_of(fake).lease("work", None)


def text(fake, section=Section.STATE):
    return lease(fake).record.saved[section].text


def values(fake, section=Section.STATE):
    return json.loads(text(fake, section))["values"]


def annotate(fake, text, section=Section.STATE):
    record = lease(fake).record
    lease(fake).write(attrs.evolve(record, saved=record.saved | {section: Saved(text)}))


def intercept_writes(monkeypatch, before):
    """Await `before(record)` ahead of each write, and return the list of all that were sent."""

    async def write(store, record, **options):
        sent.append(record)
        await before(record)
        return await real_write(store, record, **options)

    sent, real_write = [], MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)
    return sent
