"""An election in an application's lifespan."""

import asyncio
import contextlib

import pytest
from fastapi import FastAPI

from aioleader import Election
from aioleader.fastapi import router
from tests.fastapi.serving import Server, call
from tests.support.waiting import eventually


def app_of(election, lifespan=None):
    app = FastAPI(lifespan=lifespan or election.lifespan)
    app.include_router(router(election))
    return app


async def test_start_up_completes_and_probes_answer_while_another_leads(on_cluster, stack):
    """plugin-barman-cloud#419"""
    a = await stack.enter_async_context(on_cluster("a").running())
    await eventually(lambda: a.is_leader)
    b = on_cluster("b")
    async with Server().serving(app_of(b), lifespan="on") as client:
        await eventually(lambda: b.report().holder == "a")
        assert (await client.get("/leader/healthz")).status_code == 200
        assert (await client.get("/leader/active")).status_code == 503


async def test_start_up_does_not_wait_for_the_api_server(
    cluster, namespace, on_cluster, proxy, tmp_path
):
    link = proxy()
    link.black_hole()
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, port=link.port)
    election = on_cluster("a", kubeconfig=config)
    async with Server().serving(app_of(election), lifespan="on") as client:
        assert (await client.get("/leader/healthz")).status_code == 200
        assert not election.is_leader
        link.heal()
        await eventually(lambda: election.is_leader)


async def test_a_refusal_shows_without_the_account_or_the_server(
    cluster, namespace, on_cluster, tmp_path
):
    token = cluster.service_account(namespace, "no-rights")
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    election = on_cluster("a", kubeconfig=config)
    async with Server().serving(app_of(election), lifespan="on") as client:
        await eventually(lambda: election.report().error)
        response = await client.get("/leader/healthz")
    assert (response.status_code, response.json()["error"]) == (200, "refused")
    assert not [word for word in (token, namespace, "no-rights") if word in response.text]


@pytest.mark.parametrize("own_lifespan", [False, True])
async def test_shutdown_finishes_the_jobs_cleanup_and_then_releases(
    cluster, namespace, on_cluster, own_lifespan
):
    election, holders = on_cluster("a"), []

    @election.job
    async def job(term):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.2)
            holders.append(cluster.holder(namespace, "web"))

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with election.running():
            yield

    async with Server().serving(app_of(election, own_lifespan and lifespan), lifespan="on"):
        await eventually(lambda: election.is_leader)
    assert [*holders, cluster.holder(namespace, "web")] == ["a", None]


@pytest.mark.looptime
async def test_neither_a_failing_job_nor_a_loss_takes_the_application_down(fake, caplog):
    election, terms = Election("web", backend=fake), []
    app = app_of(election)

    @election.job
    async def job(term):
        terms.append(term)
        if len(terms) == 1:
            raise RuntimeError("the first run fails")

    async with app.router.lifespan_context(app):
        await eventually(lambda: len(terms) == 2, 100)
        fake.hand_over("web")
        await eventually(lambda: not election.is_leader)
        assert (await call(app, "/leader/healthz")).status_code == 200
        fake.release("web")
        await eventually(lambda: len(terms) == 3, 100)
        assert (await call(app, "/leader/active")).status_code == 200
    assert "the first run fails" in caplog.text
