"""What an outside edit, or a server, does to the fake's Lease "work"."""

import json

import attrs

from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from aioleader.backends._base import provider_of
from aioleader.backends._memory import MemoryStore, next_version


class FakeLease:
    """One Lease of a `FakeCluster`, as someone with every right sees and edits it."""

    def __init__(self, fake, name):
        self._leases, self._name = provider_of(fake).leases(), name

    @property
    def record(self):
        return self._leases.records.get(self._name)

    @record.setter
    def record(self, record):
        """Put a recorded Lease in place, with its own uid and version."""
        self._leases.records[self._name] = record
        self._leases.version = next_version(self._leases.version)

    def write(self, record):
        return self._leases.write(self._name, record)

    def delete(self):
        self._leases.delete(self._name, self.record or Record())


def lease(fake):
    return FakeLease(fake, "work")


def text(fake, section=Section.STATE):
    return lease(fake).record.saved[section].text


def values(fake, section=Section.STATE):
    return json.loads(text(fake, section))["values"]


def annotate(fake, text, section=Section.STATE):
    record = lease(fake).record
    lease(fake).write(attrs.evolve(record, saved=record.saved | {section: Saved(text)}))


def intercept_writes(monkeypatch, before):
    """Await `before(record)` ahead of each write, and return the list of all that were sent."""

    async def write(store, name, record, **options):
        sent.append(record)
        await before(record)
        return await real_write(store, name, record, **options)

    sent, real_write = [], MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)
    return sent
