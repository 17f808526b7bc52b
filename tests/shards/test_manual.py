"""The manual's routing example does what the page says."""

import asyncio

import httpx
import pytest

from tests.support.manual import examples


@pytest.mark.looptime
async def test_a_request_reaches_its_keys_owner_or_gets_an_answer_to_retry(fake, monkeypatch):
    replicas = {}
    for address in ("10.0.0.1", "10.0.0.2"):
        monkeypatch.setenv("POD_IP", address)
        exec(examples("docs/shards.md")[-1].code, replicas.setdefault(f"http://{address}:8000", {}))
    mounts = {url: httpx.ASGITransport(each["app"]) for url, each in replicas.items()}
    a, b = (each["shards"] for each in replicas.values())
    client = httpx.AsyncClient(
        base_url="http://10.0.0.1:8000", mounts=mounts, follow_redirects=True, trust_env=False
    )
    with fake.as_default():
        async with client, a.lifespan(), b.lifespan():
            await asyncio.sleep(20)
            served = {key: (await client.post(f"/carts/{key}")).json() for key in "abcdefgh"}
            assert {each["served_by"] for each in served.values()} == {a.identity, b.identity}
            for key, reply in served.items():
                assert reply["served_by"] == b.owner(b.shard_for(key)).identity
            fake.cut_off(a)
            await asyncio.sleep(11)
            assert (await client.post("/carts/a")).status_code == 503
