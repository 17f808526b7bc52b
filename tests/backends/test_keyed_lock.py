"""A keyed lock works on each backend that processes can share."""

import asyncio

import pytest

from aioleader import leader
from aioleader._core.store import NameFilter
from aioleader._election import lock_store
from aioleader.backends._base import provider_of
from tests.backends.conftest import SHARED


@pytest.mark.usefixtures("postgres")
@pytest.mark.parametrize("backend", SHARED, indirect=True)
async def test_contenders_for_a_key_lead_one_at_a_time_and_leave_no_lease(backend, monkeypatch):
    async def take(identity):
        async with leader("export", key="ACME", backend=backend, identity=identity) as term:
            tokens.append(term.token)
            await asyncio.sleep(0.02)
            assert tokens[-1] == term.token

    monkeypatch.setattr(lock_store, "DELETE_AFTER", 0.5)
    tokens = []
    async with provider_of(backend).open(None) as store, asyncio.timeout(60):
        for _ in range(2):
            await asyncio.gather(*map(take, "aab"))
            while (await store.list(NameFilter(prefix="export"), timeout=30)).records:
                await asyncio.sleep(0.1)
    assert tokens == sorted(set(tokens))
