"""Making an election, and entering it rightly and wrongly."""

import asyncio
import inspect
import re
import subprocess
import sys
from datetime import timedelta

import pytest

from aioleader import AioleaderError, ConfigurationError, Election, leader
from aioleader.backends import KubernetesBackend, LocalBackend


@pytest.mark.parametrize("make", [Election, leader])
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"name": "My_App"}, "such as 'my-app'"),
        ({"name": "abc."}, "such as 'abc'"),
        ({"name": ""}, "1 to 253"),
        ({"name": None}, "1 to 253"),
        ({"namespace": "a.b"}, "such as 'a-b'"),
        ({"lease_duration": 2.5}, "use 3"),
        ({"lease_duration": "15s"}, "seconds or a timedelta"),
        ({"lease_duration": 10, "renew_deadline": 9.5}, "raise lease_duration to 11"),
        ({"retry_period": timedelta(seconds=9)}, "try retry_period=2"),
        ({"shutdown_grace": -1}, "from 0"),
        ({"identity": ""}, "leave it out"),
        ({"address": "10.0.0.7:8000"}, "http://10.0.0.7:8000"),
        ({"backend": "k8s"}, "use 'kubernetes'"),
        ({"backend": LocalBackend}, "an instance"),
        ({"exit_on": True}, "'overrun' or 'loss'"),
        ({"on_started_leading": lambda: None}, "f(term)"),
        ({"on_new_leader": "print"}, "f(identity)"),
    ],
)
def test_a_bad_option_is_refused_at_once_with_its_remedy(make, options, remedy):
    with pytest.raises(ConfigurationError, match=re.escape(remedy)):
        make(**{"name": "work", **options})


def test_a_password_in_an_address_is_refused_and_not_repeated():
    with pytest.raises(ValueError, match="without credentials") as refusal:
        Election("work", address="http://me:hunter2@host")
    assert "hunter2" not in str(refusal.value)


def test_a_generator_is_refused_as_a_job():
    def sweep(term):
        yield

    async def async_sweep(term):
        yield

    for job in (sweep, async_sweep):
        with pytest.raises(ConfigurationError, match="remove its 'yield'"):
            Election("work").job(job)


def test_the_leader_function_takes_every_option_of_election():
    options = dict(inspect.signature(leader).parameters)
    del options["key"], options["acquire_timeout"]
    assert options == dict(inspect.signature(Election).parameters)


def test_the_default_identity_is_the_pods_name_and_differs_after_a_fork(monkeypatch):
    monkeypatch.setenv("POD_NAME", "web-0")
    election = Election("work")
    parent = election.identity
    assert re.fullmatch(r"web-0_\w{8}", parent)
    assert election.identity == parent != Election("work").identity
    monkeypatch.setattr("os.getpid", lambda: 1_000_000_000)
    assert election.identity != parent


async def test_a_missing_kubeconfig_is_refused_on_entry(tmp_path):
    election = Election("work", backend=KubernetesBackend(kubeconfig=tmp_path / "nowhere"))
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="nowhere"):
            async with election.running():
                pytest.fail("entered")


async def test_lead_needs_a_running_election_and_running_needs_an_idle_one(candidate):
    election = candidate("a")
    with pytest.raises(AioleaderError, match="not running"):
        async with election.lead():
            pytest.fail("entered")
    async with election.running():
        with pytest.raises(RuntimeError, match="already running"):
            await election.run()
        await election.leading.wait()


async def test_the_running_block_can_be_left_from_another_task(fake, candidate):
    running = candidate("a").running()
    election = await asyncio.create_task(running.__aenter__())
    await election.leading.wait()
    await asyncio.create_task(running.__aexit__(None, None, None))
    assert fake.holder("work") is None


def test_an_election_runs_again_on_another_loop():
    election = Election("work", backend=LocalBackend())
    leading = election.leading

    async def token():
        async with election.running():
            await leading.wait()
            return election.term.token

    assert isinstance(leading, asyncio.Event)
    assert asyncio.run(token()) < asyncio.run(token())


def test_importing_and_making_an_election_loads_no_client_no_extra_and_no_state_machine():
    heavy = {"kubernetes_asyncio", "aiohttp", "yaml", "sqlite3", "click", "importlib.resources"}
    heavy |= {"fastapi", "starlette", "httpx", "prometheus_client"}
    # The classes of these two are slow to make.
    heavy |= {"aioleader._core.record", "aioleader._core.messages"}
    program = (
        "import sys; before = set(sys.modules); import aioleader;"
        "aioleader.Election('work', backend='kubernetes');"
        f"print(sorted({heavy} & set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_importing_aioleader_loads_none_of_the_modules_that_anyio_imports_lazily():
    program = (
        "import sys, anyio; before = set(sys.modules); import aioleader;"
        "print([name for name in set(sys.modules) - before if name.startswith('anyio')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
